"""Rounding float32 to 16 bits, with random bits that cost no pass over memory."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, BFloat16, Float32, UInt16, UInt32

from .._numerics.piece import current_piece


def _mix(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """A bijection in which every bit of the result depends on every bit of `x`."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def salt_words(key: Array | None, seed: int) -> UInt32[Array, "2"]:
    """What a state keeps of `init`'s `key`, or without one of its own `seed`."""
    if key is None:
        return jnp.asarray(np.array(divmod(seed % 2**64, 2**32), np.uint32))
    return jax.random.bits(key, (2,), jnp.uint32)


def fold(salt: ArrayLike, *parts: ArrayLike | str) -> UInt32[Array, ""]:
    """A salt that differs with each of `parts`, which are integers or names."""
    salt = jnp.asarray(salt).astype(jnp.uint32)
    for part in parts:
        part = np.uint32(zlib.crc32(part.encode())) if isinstance(part, str) else part
        salt = _mix(salt) + jnp.asarray(part).astype(jnp.uint32)
    return salt


def first_index(like: Array) -> Any:
    """The index of `like`'s first element, which is not 0 in one layer of a stack."""
    layer = current_piece().layer
    layer = np.uint32(layer) if isinstance(layer, int) else layer.astype(jnp.uint32)
    return layer * np.uint32(like.size % 2**32)


def random_bits(
    like: Array, salt: UInt32[Array, ""], first: ArrayLike = 0
) -> UInt32[Array, "..."]:
    """A hash of each element's index in the whole array, however that is sharded."""
    index, stride = jnp.full_like(like, first, jnp.uint32), 1
    for axis, size in reversed(list(enumerate(like.shape))):
        shape = [size if i == axis else 1 for i in range(like.ndim)]
        steps = lax.broadcasted_iota(jnp.uint32, shape, axis)
        index, stride = index + steps * np.uint32(stride % 2**32), stride * size
    return _mix(index ^ _mix(salt))


def as_bits(x: Float32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    return lax.bitcast_convert_type(x, jnp.uint32)


def from_bits(bits: UInt32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    return lax.bitcast_convert_type(bits, jnp.float32)


def top_half(bits: UInt32[Array, "*shape"]) -> UInt16[Array, "*shape"]:
    """The bits of the bfloat16 that a float32 is cut down to."""
    return (bits >> 16).astype(jnp.uint16)


def as_bfloat16(bits: UInt16[Array, "*shape"]) -> BFloat16[Array, "*shape"]:
    return lax.bitcast_convert_type(bits, jnp.bfloat16)


def _on_float16_grid(x: Array, shorten: Callable[[Array], Array]) -> Array:
    """Round `x` with `shorten`, which keeps ten bits of a float32's mantissa.

    Subnormals are spaced as the lowest normal numbers are, so they are rounded there.
    """
    tiny = np.float32(jnp.finfo(jnp.float16).tiny)
    lift = jnp.where(jnp.abs(x) < tiny, tiny, np.float32(0))
    return jnp.copysign(shorten(jnp.abs(x) + lift) - lift, x)


def _straight_through(rounding: Callable[..., Array]) -> Callable[..., Array]:
    """Give `rounding(x, dtype, ...)` the derivative of the identity."""
    rounded = jax.custom_jvp(rounding, nondiff_argnums=(1,))

    @rounded.defjvp
    def _(dtype: Any, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        result = rounded(primals[0], dtype, *primals[1:])
        return result, tangents[0].astype(result.dtype)

    return jax.jit(functools.wraps(rounding)(rounded), static_argnums=1)


@_straight_through
def round_nearest(x: Float32[Array, "..."], dtype: Any) -> Float32[Array, "..."]:
    """The nearest value of `dtype`, as float32. XLA may drop a pair of casts."""
    if dtype == jnp.bfloat16:
        return lax.reduce_precision(x, 8, 7)
    return _on_float16_grid(x, lambda size: lax.reduce_precision(size, 5, 10))


def round_randomly(
    x: Float32[Array, "..."], dtype: Any, salt: UInt32[Array, ""]
) -> Array:
    """One of the two values of `dtype` beside `x`, such that the mean is `x`.

    Random bits are added to those that are about to be cut off. A finite value stays
    finite.
    """
    return _round_randomly(x, dtype, salt, first_index(x))


@_straight_through
def _round_randomly(x: Array, dtype: Any, salt: Array, first: Array) -> Array:
    noise, largest = random_bits(x, salt, first), np.float32(jnp.finfo(dtype).max)
    if dtype == jnp.bfloat16:
        # Cutting a NaN's payload could leave an infinity.
        edge = as_bits(jnp.where(jnp.isnan(x), np.float32(np.nan), x))
        bits = jnp.where(jnp.abs(x) < largest, as_bits(x) + (noise >> 16), edge)
        return as_bfloat16(top_half(bits))

    def shorten(size: Array) -> Array:
        bits = as_bits(jnp.minimum(size, largest)) + (noise >> 19)
        return from_bits(bits >> 13 << 13)

    return jnp.where(jnp.isfinite(x), _on_float16_grid(x, shorten), x).astype(dtype)
