"""The norm of a tree, at one pass over memory and without overflow."""

import functools
from collections.abc import Iterable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._typing import PyTree, promoting
from .arrays import is_narrow, working_dtype
from .batched import anywhere
from .piece import current_piece


def _wide(x: Array) -> Array:
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def _real_arrays(tree: PyTree) -> list[Array]:
    arrays = []
    for x in jax.tree.leaves(tree):
        if eqx.is_inexact_array(x) or isinstance(x, float | complex):
            x = jnp.asarray(x)
            arrays += [x.real, x.imag] if jnp.iscomplexobj(x) else [x]
    return arrays


def _read(x: Array) -> Array:
    """`x` in at least float32, and infinite where its own dtype overflows.

    XLA may drop a cast to float16 and back, and show one reader the value before it.
    """
    wide, info = _wide(x), jnp.finfo(x.dtype)
    if info.maxexp >= 128:
        return wide
    return jnp.where(jnp.abs(wide) > float(info.max), jnp.inf, wide)


@jax.jit  # here and below, so that it is traced once for each shape
def _squares(x: Array) -> Array:
    x = _read(x)
    return jnp.sum(x * x)


@jax.jit
def _scaled_squares(x: Array, scale: ArrayLike) -> Array:
    x = _read(x) * scale
    # XLA would square a constant factor alone, unless this is between.
    return jnp.sum(jnp.square(jnp.maximum(x, -x)))


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, terms, jnp.zeros((), jnp.float32))


def _range(arrays: Sequence[Array]) -> tuple[float, float]:
    """The least sum of squares to trust, and a factor that brings others in range."""
    top = min((jnp.finfo(working_dtype(x)).maxexp for x in arrays), default=128)
    return 2.0 ** (-top // 2), 2.0 ** (top * 5 // 8)


def _scale(total: Array, least: float, shift: float) -> Array:
    lowered = jnp.where(jnp.isfinite(total), jnp.ones_like(total), 1 / shift)
    return jnp.where(total < least, shift, lowered)


def _look_again(arrays: Sequence[Array]) -> tuple[Array, Array]:
    """On a CPU each sum is a pass, so only a total out of range gets a second."""
    # XLA reads 16 bits in place only if no other reader shares the cast to float32.
    arrays = [lax.optimization_barrier(x) if is_narrow(x) else x for x in arrays]
    sums = [_squares(x) for x in arrays]
    total = _total(sums)
    scale = _scale(total, *_range(arrays))

    def again() -> Array:
        # XLA would fill an array with a factor that leaves share, so each gets its own.
        factors = (jnp.where(jnp.isnan(s), s, scale) for s in sums)
        return _total(map(_scaled_squares, arrays, factors))

    return lax.cond(anywhere(scale != 1), again, lambda: total), scale


def _look_once(arrays: Sequence[Array]) -> tuple[Array, Array]:
    """An accelerator takes the sums at all three scales in one pass, with no branch."""
    least, shift = _range(arrays)
    total = _total(map(_squares, arrays))
    raised, lowered = (
        _total(_scaled_squares(x, factor) for x in arrays)
        for factor in (shift, 1 / shift)
    )
    scale = _scale(total, least, shift)
    # Not `jnp.select`, which stacks the sums and so needs them sharded alike.
    return jnp.where(scale > 1, raised, jnp.where(scale < 1, lowered, total)), scale


@jax.jit
@promoting
def _in_range(arrays: Sequence[Array]) -> tuple[Array, Array]:
    """The sum of `(scale * x)**2`, and a `scale` that keeps it in range."""
    return lax.platform_dependent(arrays, cpu=_look_again, default=_look_once)


@jax.custom_jvp
def _norm(arrays: Sequence[Array]) -> Array:
    total, scale = _in_range(arrays)
    return jnp.sqrt(total) / scale


@_norm.defjvp
@promoting  # a derivative may be traced after the step has been
def _norm_jvp(
    primals: tuple[Sequence[Array]], tangents: tuple[Sequence[Array]]
) -> tuple[Array, Array]:
    norm = _norm(*primals)
    divisor = jnp.where(norm == 0, 1, norm)
    pairs = zip(*primals, *tangents, strict=True)
    terms = (jnp.sum(_wide(x) / divisor * _wide(dx)) for x, dx in pairs)
    return norm, sum(terms, jnp.zeros_like(norm))


def _own_norm(tree: PyTree) -> Array:
    return _norm(_real_arrays(tree))


def _own_finite(tree: PyTree) -> Array:
    arrays = [lax.stop_gradient(x) for x in _real_arrays(tree)]
    return jnp.isfinite(_in_range(arrays)[0])


def norm(tree: PyTree) -> Float[Array, ""]:
    """The Euclidean norm of all leaves together, free of overflow and underflow.

    With `in_backward` a stage sees one layer at a time. For a tree shaped like the
    model, this is still the norm over all layers.
    """
    return current_piece().pool(_own_norm, tree)


def all_finite(tree: PyTree) -> Bool[Array, ""]:
    """Whether no leaf holds inf or NaN. `isfinite(x).all()` would fill a whole tree."""
    return current_piece().pool(_own_finite, tree)


def _own_count(tree: PyTree) -> Array:
    def count() -> Array:
        arrays = (x for x in jax.tree.leaves(tree) if eqx.is_inexact_array(x))
        return sum((jnp.sum(~jnp.isfinite(x), dtype=jnp.int32) for x in arrays), zero())

    def zero() -> Array:
        return jnp.zeros((), jnp.int32)

    # An accelerator counts in the same pass as it checks.
    return lax.platform_dependent(
        cpu=lambda: lax.cond(_own_finite(tree), zero, count), default=count
    )


def count_not_finite(tree: PyTree) -> Int[Array, ""]:
    """How many elements are inf or NaN."""
    return current_piece().pool(_own_count, tree)


def clip_to(tree: PyTree, size: Array, max_norm: ArrayLike) -> PyTree:
    """Scale a tree whose norm is `size` down to `max_norm`, in at least float32."""
    is_within = size <= max_norm
    factor = jnp.where(is_within, 1, max_norm / jnp.where(is_within, 1, size))

    def scale(x: Array) -> Array:
        return (_wide(x) * factor).astype(_wide(x).dtype)

    return jax.tree.map(
        lambda x: scale(jnp.asarray(x)) if eqx.is_inexact_array(x) else x, tree
    )
