"""A training loop for people who do not want to write one."""

import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from ..._numerics.memory import copied
from ..._numerics.trees import is_none
from ..._optax.bridge import OptimizerLike, as_optimizer
from ..._typing import PyTree, checked
from ..carry import Carry
from ..flush import flushed
from ..loss import Loss
from ..step import Logs, Trainer
from .feed import Feed
from .reports import Reports, progress_bar
from .resume import RunFile
from .signals import HeldSignals
from .stepper import Stepper

Model = TypeVar("Model")


def _copy(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: copied(x) if eqx.is_array(x) else x, tree)


def _begin(trainer: Trainer, given: Carry, file: RunFile | None) -> Carry:
    """What to start from, in buffers that the steps may donate."""
    fresh = trainer.init(given.model) if given.state is None else _copy(given.state)
    saved, state = (None, fresh) if file is None else file.resume(fresh)
    own = jax.tree.map(
        lambda x, y: _copy(y) if x is None else x, saved, given.joined, is_leaf=is_none
    )
    return Carry.of(own, state)


def _train(
    feed: Feed,
    stepper: Stepper,
    reports: Reports,
    file: RunFile | None,
    signals: HeldSignals,
) -> None:
    for epoch in feed.epochs(stepper.done):
        if reports.between_epochs():
            return
        for args in epoch:
            stepper.add(args)
            ends = reports.after_step()
            if file is not None:
                is_signalled = signals.anywhere()
                if is_signalled or stepper.done % file.every == 0:
                    file.save(stepper)
                if is_signalled:
                    signals.release()
            if ends:
                return


@checked
def fit(
    loss: Callable[..., Any],
    model: Model,
    opt: OptimizerLike,
    batches: Iterable[Any] | Callable[[int], Any] | None = None,
    *,
    steps: int | None = None,
    epochs: int = 1,
    state: Any = None,
    key: PRNGKeyArray | None = None,
    has_aux: bool = False,
    microbatches: int = 1,
    weight: Callable[..., Any] | None = None,
    per_example: bool = False,
    validate: Callable[[Model], Any] | None = None,
    validate_every: int | None = None,
    callback: Callable[[Model, Any, Logs], Any] | None = None,
    log_every: int = 10,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 1000,
    checkpoint_frozen: bool = True,
    patience: int = 50,
    progress: bool = True,
) -> tuple[Model, Any, Logs]:
    """Train `model`, one step for each batch. The arguments stay valid.

    When the data ends, an open `MultiSteps` window is applied.

    Args:
        loss: `loss(model, batch) -> value`. With layer state it is
            `loss(model, batch, state) -> value, state`.
        model: The model, or a pair `(model, eqx.nn.State)` for layers like batch norm.
        opt: An optimizer or an Optax transformation.
        batches: An iterable, such as a PyTorch or Grain loader, or a function from the
            step number, from 0, to a batch. Without it, `loss` gets no batch.
        steps: Where to stop, counting the steps before a resume. By default, when
            the last epoch ends.
        epochs: How many times to go through `batches`.
        state: The optimizer's state to start from, in place of a fresh one.
        key: If given, `loss` also gets `key=`, which depends on it and on the step. It
            seeds a fresh state too.
        has_aux: Whether `loss` returns one more result, a tree of arrays to log.
        microbatches: As for `make_step`.
        weight: As for `make_step`.
        per_example: As for `make_step`.
        validate: Called with the model from `eval_params` after each epoch and after
            the last step. It returns a tree of numbers to log.
        validate_every: How many steps pass between further calls of `validate`.
        callback: Called as `callback(model, state, logs)` every `log_every` steps,
            after the last, and with each result of `validate` in `logs["validation"]`.
            If it returns `True`, training ends. The next step destroys its `model` and
            `state`, so copy what is to be kept.
        log_every: How many steps pass between waits for the device.
        checkpoint: A file to save to, every `checkpoint_every` steps, after the last,
            and on Ctrl-C or SIGTERM. If it exists, training resumes from it.
        checkpoint_every: See `checkpoint`.
        checkpoint_frozen: Whether the file holds the frozen weights too. If not, a
            resumed run takes them from `model`.
        patience: How many steps in a row may be skipped, or have a loss that is not
            finite, before `FloatingPointError` is raised.
        progress: Whether to show a progress bar.

    Returns:
        The model, in the form that was given, the optimizer's state, and the history:
        NumPy arrays with a row for each step of this call, under `step`, `loss`, the
        names in `metrics`, and `aux`. Those under `validation` and `validation_step`
        have a row for each call of `validate`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> w, state, history = eqopt.fit(
        ...     lambda w, target: (w - target) ** 2,
        ...     jnp.zeros(()),
        ...     eqopt.SGD(0.25),
        ...     [jnp.array(4.0)] * 3,
        ...     progress=False,
        ... )
        >>> print(w, history["loss"])
        3.5 [16.  4.  1.]
    """
    spans = dict(
        epochs=epochs,
        validate_every=validate_every,
        log_every=log_every,
        checkpoint_every=checkpoint_every,
        patience=patience,
    )
    for name, value in spans.items():
        if value is not None and value < 1:
            raise ValueError(f"`{name}` must be at least 1, but got {value}.")
    if validate is None and validate_every is not None:
        raise ValueError("`validate_every` is given, but no `validate` to call.")
    feed, opt = Feed(batches, epochs, steps), as_optimizer(opt)
    trainer = Trainer(Loss(loss, has_aux, microbatches, weight, per_example), opt, key)
    (given := Carry.of(model, state)).check_trainable()

    file = None
    if checkpoint is not None:
        file = RunFile(checkpoint, checkpoint_every, checkpoint_frozen, opt, given)
    stepper = Stepper(
        trainer,
        _begin(trainer, given, file),
        first := 0 if file is None else file.step,
        log_every,
    )
    if file is not None and (feed.total is None or first < feed.total):
        file.check_writable()

    with (
        HeldSignals(file is not None) as signals,
        progress_bar(first, feed.total, progress) as show,
    ):
        reports = Reports(
            stepper,
            opt,
            model,
            show,
            callback,
            log_every,
            validate,
            validate_every,
            patience,
        )
        try:
            _train(feed, stepper, reports, file, signals)
        except Exception:
            # The signal also reaches a loader's workers, whose end it reports.
            if file is not None and signals.caught and jax.process_count() == 1:
                file.save(stepper)
            raise
        if file is not None:
            file.save(stepper)
        last = stepper.wait()
        # After the save, so that a run with more data goes on inside the window.
        if feed.has_ended:
            last = flushed(opt, last, stepper.last_extra())
        reports.at_end(last)

    if file is not None and state is not None and 0 < first == stepper.done:
        warnings.warn(
            f"`fit` took no step: it resumed at step {first} from {file.path}, not "
            "from `state`, and no batch was left. For several passes, use `epochs`.",
            stacklevel=4,
        )
    elif shortfall := feed.shortfall(first):
        warnings.warn(shortfall, stacklevel=4)
    return last.joined, last.state, stepper.history.arrays() | reports.validations()
