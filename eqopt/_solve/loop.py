"""The loop of a solve, in which a large batch of fits does not pay for its slowest.

Under `vmap`, a `while_loop` runs every fit as often as the slowest needs. On a CPU that
is paid in full, so there the fits take turns: each pass picks a fixed number of those
that still run, and advances only them. An accelerator runs them all at once.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from .._numerics.devices import mesh_of
from .._typing import PyTree, promoting
from .quasi_newton import QuasiNewton
from .stopping import Code
from .trust_region import TrustRegion

_Advance: TypeAlias = Callable[[PyTree, Any], Any]
_TURNS = 16  # a pass takes one fit in so many
_LEAST_BATCH = 1024  # below it, a pass with fewer fits is hardly quicker


def _goes_on(max_steps: Array, state: Any) -> Array:
    progress = state.progress
    has_steps = (progress.steps < max_steps) | (progress.evaluations == 0)
    return (progress.code == Code.RUNNING) & has_steps


def _loop(advance: _Advance, fixed: PyTree, state: Any, max_steps: Array) -> Any:
    goes_on = functools.partial(_goes_on, max_steps)
    return lax.while_loop(goes_on, functools.partial(advance, fixed), state)


def _in_turns(
    advance: _Advance, size: int, axes: tuple, fixed: PyTree, state: Any, limit: Array
) -> Any:
    """`_loop` for a batch. `axes` are the `in_axes` of the last three arguments."""

    def turn(state: Any) -> Any:
        running = _goes_on(limit, state)
        (rows,) = jnp.nonzero(running, size=size // _TURNS, fill_value=size)

        def pick(x: Array, axis: int | None = 0) -> Array:
            return x if axis is None else x.at[rows].get(mode="clip")

        picked = jax.tree.map(pick, fixed, axes[0]), jax.tree.map(pick, state)
        new = jax.vmap(advance, (axes[0], 0))(*picked)
        return jax.tree.map(lambda x, y: x.at[rows].set(y, mode="drop"), state, new)

    state = jax.vmap(lambda x: x, (axes[1],), axis_size=size)(state)
    return lax.while_loop(lambda state: _goes_on(limit, state).any(), turn, state)


def to_the_end(method: TrustRegion | QuasiNewton, state: Any, max_steps: Array) -> Any:
    """Advance `state` until it has a verdict, or has taken `max_steps`."""
    fixed, static = eqx.partition(method, eqx.is_array)
    advance = jax.jit(lambda fixed, state: eqx.combine(fixed, static).advance(state))
    loop = functools.partial(_loop, advance)
    if method.problem.fn.program.jaxpr.effects:  # it prints, or sums over the batch
        return loop(fixed, state, max_steps)

    @promoting
    def batched(size: int, is_batched: list, *args: PyTree) -> tuple[Any, Any]:
        axes = tuple(jax.tree.map(lambda x: 0 if x else None, is_batched))
        together = jax.vmap(loop, axes)
        if size < _LEAST_BATCH or mesh_of(args) is not None:
            end = together(*args)
        else:
            in_turns = functools.partial(_in_turns, advance, size, axes)
            end = lax.platform_dependent(*args, cpu=in_turns, default=together)
        return end, jax.tree.map(lambda _: True, end)

    batchable = custom_vmap(loop)
    batchable.def_vmap(batched)
    return batchable(fixed, state, max_steps)
