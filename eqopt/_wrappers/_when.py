"""The one conditional behind every wrapper that skips steps."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._core.arrays import cast_like, placed
from .._core.call import Call, Want, no_direction
from .._core.trees import each
from .._typing import PyTree
from ..control import maybe_static_cond

State = TypeVar("State")


def when(
    pred: ArrayLike,
    take: Callable[[], tuple[PyTree, State]],
    state: State,
    params: PyTree,
    call: Call,
    otherwise: PyTree = None,
) -> tuple[PyTree, State]:
    """`take()` if `pred`; else keep `state`, with `otherwise` as the updates, or none.

    When weights are wanted their write is inside the branch, so a skipped step touches
    no memory.
    """
    if call.want is Want.STEPS:
        raise no_direction()

    @jax.jit
    def taken() -> tuple[PyTree, State]:
        results, new = take()
        return each(placed, results, params), new

    shapes, _ = taken.eval_shape()  # has holes for the leaves frozen further in

    def idle(shape: jax.ShapeDtypeStruct, weight: Array) -> Array:
        if call.want is Want.WEIGHTS:
            return weight
        return jnp.zeros_like(weight, shape.dtype)

    def skipped() -> tuple[PyTree, State]:
        results = each(idle, shapes, params)
        if otherwise is not None:
            passed = call.emit(otherwise, params)
            results = each(
                lambda x, y: x if y is None else cast_like(y, x), results, passed
            )
        return results, state

    return maybe_static_cond(pred, lambda _: taken(), lambda _: skipped(), None)


def as_predicate(value: ArrayLike, source: str) -> ArrayLike:
    if jnp.shape(value) != ():
        raise ValueError(
            f"`{source}` must give one bool, but gave shape {jnp.shape(value)}."
        )
    return value
