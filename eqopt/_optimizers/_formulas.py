"""Pieces that several per-leaf rules share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._fields.checked import is_zero
from .._typing import PyTree
from ..extend import Leaf, Step, debias, divide, ema, sqrt

NEGLIGIBLE = 2.0**-52
"""A squared norm up to this gives no step, where a step would divide by it."""


def corrected(mu: Array, grad: Array, b1: Any, t: Array, nesterov: bool) -> Array:
    """The average gradient without its bias; with `nesterov`, one step ahead."""
    if nesterov:
        return ema(debias(mu, b1, t + 1), debias(grad, b1, t), b1)
    return debias(mu, b1, t)


def divide_by_root(x: Array, square: Array, eps: Any, eps_root: Any = 0.0) -> Array:
    """`x / (sqrt(square + eps_root) + eps)`, and zero where that divides by zero."""
    size = sqrt(square if is_zero(eps_root) else square + eps_root)
    return divide_with_eps(x, size, eps)


def _is_positive(eps: Any, x: Array) -> bool:
    """Whether adding `eps` surely keeps `x` from zero, so that it needs no guard."""
    return isinstance(eps, float) and eps > float(jnp.finfo(x.dtype).tiny)


def divide_with_eps(x: Array, size: Array, eps: Any) -> Array:
    """`x / (size + eps)`, and zero where that divides by zero."""
    return x / (size + eps) if _is_positive(eps, size) else divide(x, size + eps)


def rsqrt(x: Array, eps: Any = 0.0) -> Array:
    """`1 / sqrt(x + eps)`, and zero where that divides by zero."""
    y = x if is_zero(eps) else x + eps
    return _rsqrt(y if _is_positive(eps, x) else jnp.where(y == 0, jnp.inf, y))


@jax.custom_jvp
def _rsqrt(x: Array) -> Array:
    return lax.rsqrt(x)


@_rsqrt.defjvp
def _rsqrt_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = _rsqrt(*primals)
    return y, -0.5 * tangents[0] * y * y * y  # `y**3` on its own may overflow


def capped_sum(total: Array) -> Array:
    """A running sum of positive terms, held just short of overflow."""
    return jnp.minimum(total, jnp.finfo(total.dtype).max / 4)


def stored(tree: PyTree) -> PyTree:
    """`tree`, which an accelerator writes out before anything reads it.

    A kernel that went on to take a norm would have to copy the state that it updates.
    """
    return lax.platform_dependent(
        tree, cpu=lambda x: x, default=lax.optimization_barrier
    )


def overwriting(old: Array, new: Array, t: Array) -> Array:
    """`new`. An accelerator writes it over `old` only if it seems to depend on that."""
    return lax.platform_dependent(
        cpu=lambda: new, default=lambda: jnp.where(t > 0, new, old)
    )


def componentwise(fn: Callable[..., Any], x: Array, *rest: PyTree) -> Any:
    """`fn(x, *rest)`, taking a complex number as two real ones."""
    if not jnp.iscomplexobj(x):
        return fn(x, *rest)
    parts = (fn(*jax.tree.map(part, (x, *rest))) for part in (jnp.real, jnp.imag))
    return jax.tree.map(lax.complex, *parts)


def coupled(x: Array, leaf: Leaf) -> Array:
    """`x` plus the leaf's decay, for a rule that takes the decay as a gradient."""
    return x if leaf.weight_decay is None else x + leaf.weight_decay * leaf.param


def as_step(update: Array, learning_rate: Any, shrink: Any = None) -> Step:
    """The step that adds `update - shrink * w`, where `update` already has the rate.

    Wrappers such as `ScheduleFree` need the rate apart, so it is divided out again. It
    has a floor, because momentum goes on moving the weights at a rate of zero.
    """
    rate = jnp.maximum(jnp.asarray(learning_rate, update.real.dtype), 2.0**-32)
    return Step(update * (-1 / rate), rate, None if shrink is None else shrink / rate)
