"""A training loop for people who do not want to write one.

The `Feed` gives batches to the `Stepper`. Between steps, `Reports` validates and calls
back, and enters the results in the `Journal`. The `Saver` writes that with the model,
with a `Bookmark` in the data, and with what `resume` needs to recognise the run.
"""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
from jaxtyping import PRNGKeyArray

from ..._checkpoint.disk import local_path
from ..._optax.bridge import OptimizerLike, as_optimizer
from ..._protocol.optimizer import with_room
from ..._typing import checked
from ..carry import Carry
from ..flush import flushed
from ..loss import Loss
from ..offloading import settled
from ..rows import Rows
from ..step import Logs, Trainer
from . import resume as resuming
from .bookmark import Bookmark
from .ending import descended, has_open_window
from .feed import Feed
from .identity import identity_of
from .journal import Journal
from .orbax_store import CheckpointManager, OrbaxStore
from .plateau import waiting_for_scores
from .progress import progress_bar
from .reports import Reports
from .saver import Saver, frozen_paths
from .signals import HeldSignals
from .stepper import Stepper, copy_of
from .stores import FileStore, Store

Model = TypeVar("Model")


def _owned(carry: Carry, start: Carry) -> Carry:
    """`carry`, with copies of the caller's arrays, so that the steps may donate it."""
    theirs = set(map(id, jax.tree.leaves(start)))
    return jax.tree.map(lambda x: copy_of(x) if id(x) in theirs else x, carry)


def _train(reports: Reports, saver: Saver | None, signals: HeldSignals) -> None:
    feed, stepper, journal = reports.feed, reports.stepper, reports.journal

    def keep() -> None:
        """Save if that is due, and then let a signal act."""
        if saver is None:
            return
        is_signalled, is_due = signals.anywhere(), stepper.done % saver.every == 0
        if is_due:
            saver.offer_loss(stepper, journal)
        if is_signalled or is_due or journal.best != saver.kept:
            saver.save(stepper, journal)
        if is_signalled:
            saver.wait()
            signals.release()

    if first := stepper.done:  # for what a crash left undone
        reports.after_step()
        keep()
    while not reports.is_over:
        for batch in feed.rest_of_epoch():
            stepper.add(batch)
            feed.advance()
            if saver is not None:
                saver.bookmark.note(batch)
                if stepper.done == first + 1:
                    saver.prepare(stepper)
            reports.after_step()
            keep()
            if reports.is_over:
                return
        if not feed.has_more_epochs:
            return
        reports.after_epoch()
        keep()
        if not reports.is_over:
            feed.begin_epoch(feed.epoch + 1)


def _finish(reports: Reports, saver: Saver | None) -> Carry:
    """What to return, once it is checked, validated and saved."""
    stepper, journal = reports.stepper, reports.journal
    opt, final = stepper.trainer.opt, stepper.wait()
    if reports.feed.has_ended and has_open_window(opt, final):
        final = flushed(opt, final, stepper.last_extra())
    final = descended(opt, final)
    if saver and reports.validate and stepper.done not in journal.validations:
        saver.save(stepper, journal, final)  # in case validation kills the process
    final = reports.at_end(final)
    if saver is not None:
        saver.offer_loss(stepper, journal)
        saver.save(stepper, journal, final)

    best = journal.best
    if reports.early_stop is None or not best.is_validated or best.step == stepper.done:
        return final
    return descended(
        opt, resuming.read_best(saver, final) if saver else reports.best or final
    )


@contextlib.contextmanager
def _losing_nothing(
    reports: Reports, saver: Saver | None, signals: HeldSignals
) -> Iterator[None]:
    """Before an error leaves `fit`, save the steps so far, or attach their history."""
    stepper, journal = reports.stepper, reports.journal
    try:
        yield
    except FloatingPointError as error:
        error.history = journal.logs(reports.validate is not None)  # pyright: ignore[reportAttributeAccessIssue]
        raise
    except BaseException as error:
        # Saving takes all processes, and the others may not have met the error.
        if saver is not None and jax.process_count() == 1 and not signals.is_urgent:
            try:
                stepper.catch_up()
                if stepper.done == reports.feed.done:  # unless steps failed in a queue
                    saver.save(stepper, journal)
            except Exception as second:
                error.add_note(f"`fit` could not save its last steps: {second}")
        raise
    finally:
        if saver is not None and not signals.is_urgent:
            saver.wait()


def _store(checkpoint: str | os.PathLike[str] | CheckpointManager) -> Store:
    if isinstance(checkpoint, CheckpointManager):
        return OrbaxStore(checkpoint)
    return FileStore(local_path(checkpoint, "checkpoint"))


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
    in_backward: bool = False,
    rows: Rows | None = None,
    validate: Callable[[Model], Any] | None = None,
    validate_every: int | None = None,
    score: Callable[[Any], Any] | None = None,
    early_stop: int | None = None,
    callback: Callable[[Model, Any, Logs], Any] | None = None,
    log_every: int = 10,
    checkpoint: str | os.PathLike[str] | CheckpointManager | None = None,
    resume: bool | None = None,
    checkpoint_every: int = 1000,
    checkpoint_frozen: bool = True,
    patience: int = 50,
    progress: bool = True,
) -> tuple[Model, Any, Logs]:
    """Train `model`, one step for each batch. The arguments are not donated.

    When the data ends, any gradients that `MultiSteps` has accumulated are applied. An
    ascent that `SAM` has not finished is undone.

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
        key: If given, `loss` also gets `key=`, which is derived from this key and the
            step number. The key seeds a fresh state too.
        has_aux: Whether `loss` returns one more result, a tree of arrays to log.
        microbatches: As for `make_step`.
        weight: As for `make_step`.
        per_example: As for `make_step`.
        in_backward: As for `make_step`.
        rows: As for `make_step`.
        validate: Called with the model from `eval_params` after each epoch and after
            the last step. It returns a tree of numbers to log.
        validate_every: How many steps pass between further calls of `validate`.
        score: A function from a result of `validate` to the number to minimize. By
            default it is that result, if it is one number. The score decides which
            model is the best, and is what `ReduceOnPlateau` reads.
        early_stop: Early stopping: end after this many validations without a new best
            score. `fit` then returns the best model and its state, also if the data
            ends first.
        callback: Called as `callback(model, state, logs)` every `log_every` steps,
            after the last, and with each result of `validate` in `logs["validation"]`.
            If it returns `True`, training ends. The next step donates the callback's
            `model` and `state`, so copy anything that you keep.
        log_every: The number of steps between logs. Each log waits for the device.
        checkpoint: A file or an Orbax `CheckpointManager` to save to, every
            `checkpoint_every` steps, after the last, and on an error, Ctrl-C or
            SIGTERM. The best checkpoint is kept beside it, as `run.best.safetensors`
            beside `run.safetensors`.
        resume: What to do if `checkpoint` exists. `None` resumes from it if it is from
            the same run: the same start, optimizer, loss and data so far. `True`
            resumes even if those differ, through `migrate` if needed. `False` starts
            afresh and overwrites it.
        checkpoint_every: The number of steps between checkpoints.
        checkpoint_frozen: Whether the file holds the frozen weights too. If not, a
            resumed run takes them from `model`.
        patience: How many steps in a row may be skipped, or have a loss that is not
            finite, before `FloatingPointError` is raised.
        progress: Whether to show a progress bar.

    Returns:
        The model, in the form that was given, the optimizer's state, and the history.
        The history holds NumPy arrays with a row for each step, those before a resume
        too, under `step`, `loss`, the names in `metrics`, and `aux`. Those under
        `validation` and `validation_step` have a row for each call of `validate`.

    Raises:
        ValueError: If `checkpoint` is of another run, or an epoch has no batch.
        FloatingPointError: If the run diverges. Its `history` is the history so far.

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
        early_stop=early_stop,
        log_every=log_every,
        checkpoint_every=checkpoint_every,
        patience=patience,
    )
    for name, value in spans.items():
        if value is not None and value < 1:
            raise ValueError(f"`{name}` must be at least 1, but got {value}.")
    uses = dict(validate_every=validate_every, score=score, early_stop=early_stop)
    for name, value in uses.items():
        if value is not None and validate is None:
            raise ValueError(f"`{name}` is given, but no `validate` to call.")
    if resume and checkpoint is None:
        raise ValueError(
            "`resume` is True, but there is no `checkpoint` to go on from."
        )
    feed, opt = Feed(batches, epochs, steps), as_optimizer(opt)
    validates_often = validate is not None and (
        validate_every is not None or epochs > 1
    )
    options = Loss(
        loss,
        has_aux,
        microbatches,
        weight,
        per_example,
        in_backward=in_backward,
        rows=rows,
    )
    given = Trainer(options, opt, key)
    trainer = dataclasses.replace(
        given, opt=waiting_for_scores(opt, feed, validates_often)
    )
    (start := Carry.of(model, state)).check_trainable()
    carry = start._replace(state=trainer.init(start.model) if state is None else state)
    journal, saver = Journal(), None

    with contextlib.ExitStack() as stack:
        if checkpoint is not None:
            saver = Saver(
                store := _store(checkpoint),
                stack.enter_context(store.for_best()),
                checkpoint_every,
                start,
                feed,
                Bookmark(feed),
                identity_of(given, start, feed),
                set() if checkpoint_frozen else frozen_paths(trainer, carry),
            )
            # Signals are not yet held, so they act at once while batches are skipped.
            found = None
            if resume is not False:
                found = resuming.resume(
                    saver,
                    trainer,
                    carry,
                    bool(resume),
                    callback is not None,
                    early_stop,
                )
            (carry, journal), saver.replaces = found or (carry, journal), not found
            if feed.total is None or feed.done < feed.total:
                store.check_writable()

        if state is not None or feed.done:  # it may be from another optimizer's `init`
            carry = carry._replace(state=with_room(opt, carry.state, carry.model))
        first, carry = feed.done, settled(opt, _owned(carry, start))
        stepper = Stepper(trainer, carry, journal.history, first, log_every)
        signals = stack.enter_context(HeldSignals(saver is not None))
        reports = Reports(
            stepper,
            feed,
            journal,
            start,
            stack.enter_context(progress_bar(first, feed.total, progress)),
            callback,
            log_every,
            validate,
            validate_every,
            score,
            early_stop,
            patience,
            copies_best=early_stop is not None and saver is None,
        )
        with _losing_nothing(reports, saver, signals):
            _train(reports, saver, signals)
            carry = _finish(reports, saver)

    if saver is not None and state is not None and 0 < first == stepper.done:
        warnings.warn(
            f"`fit` took no step: it resumed at step {first} from {saver.latest}, not "
            "from `state`, and no batch was left. For several passes, use `epochs`.",
            stacklevel=5,
        )
    elif shortfall := feed.shortfall():
        warnings.warn(shortfall, stacklevel=5)
    return carry.joined, carry.state, journal.logs(validate is not None)
