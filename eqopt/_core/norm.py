"""The norm of a tree, at one pass over memory and without overflow."""

import functools
from collections.abc import Iterable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from .._typing import PyTree


def _wide(x: Array) -> Array:
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def _real_arrays(tree: PyTree) -> list[Array]:
    arrays = []
    for x in jax.tree.leaves(tree):
        if eqx.is_inexact_array(x) or isinstance(x, float | complex):
            x = jnp.asarray(x)
            arrays += [x.real, x.imag] if jnp.iscomplexobj(x) else [x]
    return arrays


def _squares(x: Array) -> Array:
    return jnp.sum(x * x)


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, terms, jnp.zeros((), jnp.float32))


def _scaled_squares(arrays: Sequence[Array]) -> tuple[Array, Array]:
    """The sum of `(scale * x)**2`, and a `scale` that keeps it in range.

    Nearly always that is 1. Only a sum at either end of the range costs a second pass.
    """
    sums = [_squares(_wide(x)) for x in arrays]
    total = _total(sums)
    narrowest = min((jnp.finfo(_wide(x).dtype).maxexp for x in arrays), default=128)
    shift = jnp.asarray(2.0 ** (narrowest * 5 // 8), total.dtype)
    is_small = total < 2.0 ** (-narrowest // 2)
    is_fine = ~is_small & jnp.isfinite(total)
    scale = jnp.where(is_fine, 1, jnp.where(is_small, shift, 1 / shift))

    def again() -> Array:
        # XLA would fill an array with a factor that leaves share, so each gets its own.
        factors = (jnp.where(jnp.isnan(s), s, scale) for s in sums)
        pairs = zip(arrays, factors, strict=True)
        scaled = (_wide(x) * factor for x, factor in pairs)
        # For a constant `x` it would square the factor alone, unless this is between.
        return _total(_squares(jnp.maximum(x, -x)) for x in scaled)

    return lax.cond(is_fine, lambda: total, again), scale


@jax.custom_jvp
def _norm(arrays: Sequence[Array]) -> Array:
    total, scale = _scaled_squares(arrays)
    return jnp.sqrt(total) / scale


@_norm.defjvp
def _norm_jvp(
    primals: tuple[Sequence[Array]], tangents: tuple[Sequence[Array]]
) -> tuple[Array, Array]:
    norm = _norm(*primals)
    divisor = jnp.where(norm == 0, 1, norm)
    pairs = zip(*primals, *tangents, strict=True)
    terms = (jnp.sum(_wide(x) / divisor * _wide(dx)) for x, dx in pairs)
    return norm, sum(terms, jnp.zeros_like(norm))


def norm(tree: PyTree) -> Float[Array, ""]:
    """The Euclidean norm of all leaves together, free of overflow and underflow."""
    return _norm(_real_arrays(tree))


def all_finite(tree: PyTree) -> Bool[Array, ""]:
    """Whether no leaf holds inf or NaN. `isfinite(x).all()` would fill a whole tree."""
    arrays = [lax.stop_gradient(x) for x in _real_arrays(tree)]
    return jnp.isfinite(_scaled_squares(arrays)[0])


def clip_to(tree: PyTree, size: Array, max_norm: ArrayLike) -> PyTree:
    """Scale a tree whose norm is `size` down to `max_norm`, in at least float32."""
    is_within = size <= max_norm
    factor = jnp.where(is_within, 1, max_norm / jnp.where(is_within, 1, size))

    def scale(x: Array) -> Array:
        return (_wide(x) * factor).astype(_wide(x).dtype)

    return jax.tree.map(
        lambda x: scale(jnp.asarray(x)) if eqx.is_inexact_array(x) else x, tree
    )
