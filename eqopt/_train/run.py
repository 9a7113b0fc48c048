"""The training loop as one pure function."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._numerics.batched import anywhere
from .._numerics.fingerprint import Fingerprint
from .._numerics.norm import norm
from .._numerics.packed import Packed, pack
from .._numerics.trees import leaves, quoted
from .._optax.bridge import OptimizerLike, as_optimizer
from .._protocol.optimizer import with_room
from .._typing import PyTree, checked
from .carry import Carry
from .loss import Loss
from .offloading import settled
from .rows import Rows
from .step import Logs, Trainer

Model = TypeVar("Model")


def _length(batches: PyTree, steps: int | None) -> int:
    if steps is not None and steps < 0:
        raise ValueError(f"`steps` must be at least 0, but got {steps}.")
    if batches is None or callable(batches):
        if steps is None:
            raise ValueError("`steps` must say when to stop, unless `batches` is data.")
        return steps
    rows = {}
    for path, x in leaves(batches).items():
        if not eqx.is_array(x) or x.ndim == 0:
            raise TypeError(
                f"`batches` must be arrays with a row for each step, but has a "
                f"{type(x).__name__} with no rows at {quoted(path)}. For an iterable, "
                "use `fit`."
            )
        rows[len(x)] = quoted(path)
    if len(rows) != 1:
        found = " and ".join(f"{n} at {path}" for n, path in rows.items()) or "none"
        raise ValueError(f"`batches` needs one number of rows, but has {found}.")
    (length,) = rows
    if steps is not None and steps > length:
        raise ValueError(f"`steps` is {steps}, but `batches` has only {length} rows.")
    return length if steps is None else steps


def _blank(x: Any) -> Any:
    return np.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x


def _batch(batches: PyTree, i: Any) -> tuple[Any, ...]:
    """The loss's arguments at step `i`."""
    if batches is None:
        return ()

    def row(x: Array) -> Array:
        # With no rows no step is taken, but one is traced for the history's names.
        return x[i] if len(x) else jnp.zeros(x.shape[1:], x.dtype)

    return (batches(i) if callable(batches) else jax.tree.map(row, batches),)


@eqx.filter_jit
def _step(
    trainer: Trainer, carry: Carry, batches: PyTree, i: Array
) -> tuple[Carry, Logs, Logs]:
    """The next carry, the row of the history, and that row if there is an `until`."""
    repeats = i > 0 if batches is None and trainer.key is None else None
    new = trainer.step(carry, trainer.inputs(_batch(batches, i), i), {}, repeats)
    logs = {"step": i + 1} | trainer.logs(carry.state, new)
    return new.carry, logs, {"grad_norm": norm(new.grad)} | logs


@eqx.filter_jit
def _started(trainer: Trainer, carry: Carry) -> Carry:
    return carry._replace(state=trainer.init(carry.model))


@eqx.filter_jit
def _run(
    trainer: Trainer,
    start: Carry,
    batches: PyTree,
    steps: int,
    until: Callable[[Logs], ArrayLike] | None,
    version: Hashable,
) -> tuple[Carry, Logs]:
    """`version` is the fingerprint of `until`."""

    @jax.jit
    def step(carry: Packed, i: Array) -> tuple[Packed, Packed, Array]:
        new, logs, seen = _step(trainer, carry.unpack(), batches, i)
        ends = False if until is None else until(seen)
        if jnp.shape(ends) != ():
            raise TypeError(
                f"`until` must give one bool, but gave shape {jnp.shape(ends)}."
            )
        return pack(new), pack(logs if until is None else seen), jnp.asarray(ends, bool)

    state = with_room(trainer.opt, start.state, start.model)
    carry = pack(start._replace(state=state))
    indices = jnp.arange(steps, dtype=jnp.int32)
    if until is None:
        carry, rows = lax.scan(lambda c, i: step(c, i)[:2], carry, indices)
        return carry.unpack(), rows.unpack()

    # Not a `while_loop`, which has no reverse derivative.
    def unless_ended(last: Any, i: Array) -> tuple[Any, Packed]:
        def own() -> Any:
            return lax.cond(last[2], lambda: last, lambda: step(last[0], i))

        # Under `vmap` the inner `cond` runs both sides, and only this one skips work.
        new = lax.cond(anywhere(~last[2]), own, lambda: last)
        return new, new[1]

    blank = jax.tree.map(jnp.zeros_like, step.eval_shape(carry, jnp.int32(0))[1:])
    (carry, *_), rows = lax.scan(unless_ended, (carry, *blank), indices)
    return carry.unpack(), rows.unpack()


@checked
def run(
    loss: Callable[..., Any],
    model: Model,
    opt: OptimizerLike,
    batches: Any = None,
    *,
    steps: int | None = None,
    until: Callable[[Logs], Any] | None = None,
    state: Any = None,
    key: PRNGKeyArray | None = None,
    has_aux: bool = False,
    microbatches: int = 1,
    weight: Callable[..., Any] | None = None,
    per_example: bool = False,
    in_backward: bool = False,
    rows: Rows | None = None,
) -> tuple[Model, Any, Logs]:
    """Train `model` in one compiled loop. It works under `jit`, `vmap` and `grad`.

    Args:
        loss: `loss(model, batch)`, or `loss(model)` if there are no `batches`. With
            layer state it also takes and returns that, as for `fit`.
        model: The model, or a pair `(model, eqx.nn.State)`. It is not donated.
        opt: An optimizer or an Optax transformation.
        batches: A tree of arrays with a row for each step, or a traceable function from
            the step number, from 0, to a batch.
        steps: How many steps to take at most. By default, one for each row.
        until: A traceable `until(logs)`, which ends the run after the first step for
            which it is true. `logs` is that step's row of the history, which then has
            a `grad_norm`. Under `vmap` the loop ends with the slowest run.
        state: The optimizer's state to start from, in place of a fresh one.
        key: If given, `loss` also gets `key=`, which is derived from this key and the
            step number. The key seeds a fresh state too.
        has_aux: Whether `loss` returns one more result, a tree of arrays to log.
        microbatches: As for `make_step`.
        weight: As for `make_step`.
        per_example: As for `make_step`.
        in_backward: As for `make_step`.
        rows: As for `make_step`.

    Returns:
        The model, the optimizer's state, and the history. The history holds arrays with
        `steps` rows, under `step`, `loss`, the names in `metrics`, and `aux`. After an
        early end the last row repeats, so `history["step"][-1]` is the number of steps
        taken.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> w, state, history = eqopt.run(
        ...     lambda w: (w - 4) ** 2,
        ...     jnp.zeros(()),
        ...     eqopt.SGD(0.25),
        ...     steps=4,
        ...     until=lambda logs: logs["loss"] < 2,
        ... )
        >>> print(w, history["step"], history["loss"])
        3.5 [1 2 3 3] [16.  4.  1.  1.]
    """
    options = Loss(
        loss,
        has_aux,
        microbatches,
        weight,
        per_example,
        in_backward=in_backward,
        rows=rows,
    )
    trainer = Trainer(options, as_optimizer(opt), key)
    length, carry = _length(batches, steps), Carry.of(model, state)
    carry = _started(trainer, carry) if state is None else settled(trainer.opt, carry)
    trainer = trainer.current(carry, _batch, batches)
    version = None
    if until is not None:
        *_, seen = eqx.filter_eval_shape(_step, trainer, carry, batches, jnp.int32(0))
        version = Fingerprint(until, jax.tree.map(_blank, seen))
    carry, history = _run(trainer, carry, batches, length, until, version)
    return carry.joined, carry.state, history
