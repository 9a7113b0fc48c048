"""A training loop for people who do not want to write one."""

import contextlib
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from .._core.bridge import OptimizerLike, as_optimizer
from .._core.norm import all_finite
from .._core.trees import leaves, quoted, trainable
from .._typing import PyTree, checked
from .checkpoint import load, save
from .make_step import make_step
from .metrics import metrics

Model = TypeVar("Model")
Logs = dict[str, Any]


class _Loss(eqx.Module):
    """The user's loss, always with the result `(value, (layer state, aux))`."""

    loss: Callable[..., Any]
    has_aux: bool = eqx.field(static=True)
    key: PRNGKeyArray | None

    def __call__(
        self, model: PyTree, batch: Any, layers: eqx.nn.State | None, step: Array
    ) -> tuple[Array, tuple[eqx.nn.State | None, Any]]:
        key = {} if self.key is None else {"key": jax.random.fold_in(self.key, step)}
        is_stateful = layers is not None
        old = jax.tree.map(lambda x: x, layers)  # a State is spent once it is set
        result = self.loss(model, batch, *[layers] * is_stateful, **key)
        names = ["value"] + ["state"] * is_stateful + ["aux"] * self.has_aux
        result = result if isinstance(result, tuple) else (result,)
        parts = dict(zip(names, result, strict=False))
        new = parts.get("state")
        if len(result) != len(names) or is_stateful != isinstance(new, eqx.nn.State):
            raise TypeError(
                f"`loss` must return `{', '.join(names)}`. It returns `state` if "
                "`model` is a pair `(model, eqx.nn.State)`, and `aux` if `has_aux`."
            )
        if is_stateful:
            # One bad batch would spoil running statistics for ever.
            is_finite = all_finite(trainable(lax.stop_gradient(new)))
            new = jax.tree.map(lambda x, y: jnp.where(is_finite, x, y), new, old)
        return parts["value"], (new, parts.get("aux"))


def _copy(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.copy(x) if eqx.is_array(x) else x, tree)


def _numbered(
    batches: Iterable[Any] | Callable[[int], Any], start: int, stop: int | None
) -> Iterator[tuple[int, Any]]:
    if isinstance(batches, Iterable):
        return itertools.islice(enumerate(batches), start, stop)
    if stop is None:
        raise ValueError("`batches` is a function, so `steps` must say when to stop.")
    return ((step, batches(step)) for step in range(start, stop))


@contextlib.contextmanager
def _progress_bar(
    start: int, total: int | None, is_shown: bool
) -> Iterator[Callable[[Logs], None]]:
    from rich import progress  # slow to import

    columns = (
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns, disable=not is_shown) as bar:
        task = bar.add_task("", total=total, completed=start)

        def show(logs: Logs) -> None:
            names = (name for name in logs if name not in ("step", "steps", "aux"))
            text = "  ".join(f"{name} {float(logs[name]):.4g}" for name in names)
            bar.update(task, completed=int(logs["step"]), description=text)

        yield show


def _check_progress(rows: list[Logs], patience: int) -> None:
    last, recent = rows[-1], rows[-patience:]
    if last.get("skipped_in_a_row", 0) >= patience:
        problem = "were all skipped, because their gradients were not finite"
    elif sum(not np.isfinite(row["loss"]) for row in recent) >= patience:
        problem = "all had a loss that was not finite"
    else:
        return
    raise FloatingPointError(
        f"Stopped at step {last['step']}: the last {patience} steps {problem}. Look "
        "for inf or NaN in the data and the loss, or lower the learning rate."
    )


def _save(path: Path, run: dict[str, Any], step: int) -> None:
    for leaf, weight in leaves(trainable(run["model"])).items():
        if jnp.isnan(weight).any():
            raise FloatingPointError(
                f"Stopped at step {step}: {quoted(leaf)} holds NaN, so {path} was left "
                "as it was. Wrap the optimizer in `ApplyIfFinite` to skip bad steps."
            )
    save(path, run | {"step": np.array(step, np.int64)})


@checked
def fit(
    loss: Callable[..., Any],
    model: Model,
    opt: OptimizerLike,
    batches: Iterable[Any] | Callable[[int], Any],
    *,
    steps: int | None = None,
    state: Any = None,
    key: PRNGKeyArray | None = None,
    has_aux: bool = False,
    callback: Callable[[Model, Any, Logs], Any] | None = None,
    log_every: int = 10,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 1000,
    patience: int = 50,
    progress: bool = True,
) -> tuple[Model, Any, Logs]:
    """Train `model`, one step for each batch. The arguments stay valid.

    Args:
        loss: `loss(model, batch) -> value`. With layer state it is
            `loss(model, batch, state) -> value, state`.
        model: The model, or a pair `(model, eqx.nn.State)` for layers like batch norm.
        opt: An optimizer or an Optax transformation.
        batches: An iterable, or a function from the step number, from 0, to a batch.
        steps: Where to stop, counting the steps before a resume. By default, when
            `batches` ends.
        state: The optimizer's state to start from, in place of a fresh one.
        key: If given, `loss` also gets `key=`, which depends on it and on the step.
        has_aux: Whether `loss` returns one more result, a tree of arrays to log.
        callback: Called as `callback(model, state, logs)` every `log_every` steps and
            after the last. If it returns `True`, training ends. The next step destroys
            its `model` and `state`, so copy what is to be kept.
        log_every: How many steps pass between waits for the device.
        checkpoint: A file to save to, every `checkpoint_every` steps and after the
            last. If it exists, training resumes from it.
        checkpoint_every: See `checkpoint`.
        patience: How many steps in a row may be skipped, or have a loss that is not
            finite, before `FloatingPointError` is raised.
        progress: Whether to show a progress bar.

    Returns:
        The model, in the form that was given, the optimizer's state, and the history:
        NumPy arrays with a row for each step of this call, under `step`, `loss`, the
        names in `metrics`, and `aux`.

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
        log_every=log_every, checkpoint_every=checkpoint_every, patience=patience
    )
    for name, value in spans.items():
        if value < 1:
            raise ValueError(f"`{name}` must be at least 1, but got {value}.")
    if steps is not None and steps < 0:
        raise ValueError(f"`steps` must be at least 0, but got {steps}.")
    if isinstance(batches, Mapping):
        raise TypeError("`batches` is a dict. For one batch, pass `[batch] * steps`.")

    opt, weights, layers = as_optimizer(opt), model, None
    if type(model) is tuple and len(model) == 2 and isinstance(model[1], eqx.nn.State):
        weights, layers = model
    path, done = None if checkpoint is None else Path(checkpoint), 0

    def whole() -> Any:
        return weights if layers is None else (weights, layers)

    state = opt.init(weights) if state is None else _copy(state)
    if path is not None and path.exists():
        run = load(
            path, {"model": model, "state": state, "step": np.array(0, np.int64)}
        )
        weights, layers = (run["model"], None) if layers is None else run["model"]
        state, done = run["state"], int(run["step"])
    else:
        weights = _copy(weights)  # each step donates them

    train = make_step(_Loss(loss, has_aux, key), opt, has_aux=True)
    total = operator.length_hint(batches) or None if steps is None else steps
    rows: list[Logs] = []
    fetched, saved = 0, done

    with _progress_bar(done, total, progress) as show:

        def report() -> bool:
            """Wait for the steps so far, and say whether to stop."""
            nonlocal fetched
            rows[fetched:] = jax.device_get(rows[fetched:])
            fetched = len(rows)
            show(rows[-1])
            _check_progress(rows, patience)
            if callback is None:
                return False
            answer = callback(whole(), state, dict(rows[-1]))
            return isinstance(answer, bool | np.bool_ | jax.Array) and bool(answer)

        for step, batch in _numbered(batches, done, steps):
            weights, state, (value, (layers, aux)) = train(
                weights, state, batch, layers, np.array(step, np.uint32)
            )
            done = step + 1
            rows.append({"step": done, "loss": value, **metrics(opt, state)})
            if has_aux:
                rows[-1]["aux"] = aux
            should_stop = done % log_every == 0 and report()
            if path is not None and done % checkpoint_every == 0:
                _save(path, {"model": whole(), "state": state}, saved := done)
            if should_stop:
                break
        if fetched < len(rows):
            report()
    if path is not None and saved < done:
        _save(path, {"model": whole(), "state": state}, done)

    if not rows:
        return whole(), state, {"step": np.zeros(0, int), "loss": np.zeros(0)}
    return whole(), state, jax.tree.map(lambda *xs: np.stack(xs), *rows)
