"""Ending an open window of `optax.MultiSteps`, wherever in a transformation it is.

Its `k`, and whether it keeps a mean or a sum, are hidden in a closure. Both are found
by calling the transformation with gradients of zero on states that are made for the
purpose, and the call that ends the window is the one that counts.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from .._typing import OptState, Updates


def _is_window(x: Any) -> bool:
    return isinstance(x, optax.MultiStepsState)


def windows_in(state: OptState) -> list[optax.MultiStepsState]:
    """The outermost states of `optax.MultiSteps`."""
    return [x for x in jax.tree.leaves(state, _is_window) if _is_window(x)]


def _with_windows(state: OptState, windows: list[Any]) -> OptState:
    new = iter(windows)
    return jax.tree.map(
        lambda x: next(new) if _is_window(x) else x, state, is_leaf=_is_window
    )


def _keeps_mean(probed: Any) -> Array:
    """At step -2 of a window, a zero doubles a mean of 1024, and leaves a sum."""
    peaks = [abs(x).max(initial=0) for x in jax.tree.leaves(probed.acc_grads)]
    return jnp.array([x > 1536 for x in peaks], bool).any()


def ended(
    update: Callable[[OptState], tuple[Updates, OptState]], state: OptState
) -> tuple[Updates, OptState]:
    """The updates and the state that end each open window. `update` passes zeros."""
    olds: list[Any] = windows_in(state)

    def run(steps: list[Any], accumulators: list[Any]) -> tuple[Updates, OptState]:
        parts = zip(olds, steps, accumulators, strict=True)
        windows = [x._replace(mini_step=n, acc_grads=acc) for x, n, acc in parts]
        return update(_with_windows(state, windows))

    probes = [jax.tree.map(lambda a: jnp.full_like(a, 1024), x.acc_grads) for x in olds]
    probed = run([jnp.full_like(x.mini_step, -2) for x in olds], probes)[1]
    means = [_keeps_mean(x) for x in windows_in(probed)]

    def attempt(steps: list[Array]) -> tuple[Updates, OptState]:
        def weighted(old: Any, n: Array, is_mean: Array) -> Any:
            # The zero that comes as gradient `n + 1` must not thin out the mean.
            factor = jnp.where(is_mean, (n + 1) / jnp.maximum(n, 1), 1)
            return jax.tree.map(lambda a: (a * factor).astype(a.dtype), old.acc_grads)

        return run(steps, list(map(weighted, olds, steps, means)))

    def advance(carry: Any) -> tuple[list[Array], Array]:
        steps = carry[0]
        news: list[Any] = windows_in(attempt(steps)[1])
        parts = zip(olds, news, steps, strict=True)
        waits = [(old.mini_step > 0) & (new.mini_step > n) for old, new, n in parts]
        steps = [n + x.astype(n.dtype) for n, x in zip(steps, waits, strict=True)]
        return steps, jnp.stack(waits).any()

    start = [x.mini_step for x in olds], jnp.array(True)
    updates, new = attempt(lax.while_loop(lambda carry: carry[1], advance, start)[0])
    kept = [
        jax.tree.map(lambda x, y, old=old: jnp.where(old.mini_step > 0, x, y), now, old)
        for now, old in zip(windows_in(new), olds, strict=True)
    ]
    return updates, _with_windows(new, kept)
