"""Reading and writing the arrays of a state that may be compressed."""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, UInt32

from .._core.arrays import like, placed
from ..tree._quantized import Quantized
from ._rounding import as_bits, from_bits, random_bits, round_randomly, top_half

Stored: TypeAlias = Array | Quantized

_SIGN = np.uint32(1 << 31)
_TINY = np.finfo(np.float32).tiny


def is_quantized(x: Any) -> bool:
    return isinstance(x, Quantized)


def is_compressed(x: Stored) -> bool:
    return isinstance(x, Quantized) or x.dtype == jnp.bfloat16


def compress(x: Array, dtype: str, group_size: int) -> Stored:
    """The first form of `x`, which `store` then keeps to."""
    x = x.astype(jnp.float32)
    if dtype == "bfloat16":
        return x.astype(jnp.bfloat16)
    whole = [axis for axis, size in enumerate(x.shape) if size % group_size == 0]
    axis = whole[-1] if whole else int(np.argmax(x.shape))
    return _quantize(x, np.uint32(0), axis, group_size)


def load(stored: Stored, dtype: Any) -> Array:
    """The values of `stored`, in `dtype` if it is compressed."""
    if isinstance(stored, Quantized):
        return _dequantize(stored).astype(dtype)
    return stored.astype(dtype) if is_compressed(stored) else stored


def store(x: Array, old: Stored, salt: UInt32[Array, ""]) -> Stored:
    """`x` in the form of `old`, rounded without bias."""
    if isinstance(old, Quantized):
        new = _quantize(x.astype(jnp.float32), salt, old.axis, old.group_size)
        return jax.tree.map(placed, new, old)
    if is_compressed(old):
        x = round_randomly(x.astype(jnp.float32), old.dtype, salt)
    return like(x, old)


def _grouped(x: Array, axis: int, size: int) -> Array:
    """`x` with `axis` padded with zeros and split in two: groups and their members."""
    sharding = jax.typeof(x).sharding
    if x.shape[axis] // sharding.shard_shape(x.shape)[axis] > 1 and (
        sharding.shard_shape(x.shape)[axis] % size
    ):  # a group would lie across devices
        spec = (None if i == axis else name for i, name in enumerate(sharding.spec))
        x = jax.sharding.reshard(x, sharding.update(spec=PartitionSpec(*spec)))
    if missing := -x.shape[axis] % size:
        x = jnp.pad(x, [(0, missing * (i == axis)) for i in range(x.ndim)])
    groups = x.shape[axis] // size
    return x.reshape(*x.shape[:axis], groups, size, *x.shape[axis + 1 :])


def _ungrouped(x: Array, axis: int, original: Array) -> Array:
    x = lax.collapse(x, axis, axis + 2)
    if x.shape != original.shape:
        x = lax.slice_in_dim(x, 0, original.shape[axis], axis=axis)
    return placed(x, original)


@jax.jit
def _dequantize(stored: Quantized) -> Array:
    axis = stored.axis
    codes = _grouped(stored.codes, axis, stored.group_size).astype(jnp.int32)
    scales = jnp.expand_dims(stored.scales, axis + 1).astype(jnp.float32)
    level = jnp.where(scales < 0, codes, codes & 255).astype(jnp.float32)
    return _ungrouped(jnp.abs(scales) * (level * jnp.abs(level)), axis, stored.codes)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _quantize(x: Array, salt: UInt32[Array, ""], axis: int, size: int) -> Quantized:
    groups = _grouped(lax.stop_gradient(x), axis, size)
    # As integers, since that maximum is fast and keeps a NaN.
    bits = as_bits(groups)
    peak = from_bits(jnp.max(bits & ~_SIGN, axis + 1, keepdims=True))
    is_signed = jnp.max(bits, axis + 1, keepdims=True) > _SIGN
    top = jnp.where(is_signed, np.float32(127), np.float32(255))
    unit = jnp.maximum(peak / top**2, _TINY) + 0 * peak
    scales = top_half((as_bits(unit) + 0xFFFF) & ~_SIGN | is_signed * _SIGN)

    wide = scales.astype(jnp.float32)
    square = jnp.abs(groups) * (1 / jnp.abs(wide))
    below = jnp.floor(jnp.sqrt(square))
    chance = (random_bits(groups, salt) >> 8).astype(jnp.int32).astype(
        jnp.float32
    ) * 2.0**-24
    level = below + (chance * (2 * below + 1) < square - below**2)
    # A second moment must not reach zero, since it is divided by.
    level = jnp.where((wide > 0) & (groups > 0), jnp.maximum(level, 1), level)
    codes = jnp.copysign(level, groups).astype(jnp.int32).astype(jnp.int8)
    return Quantized(_ungrouped(codes, axis, x), scales.squeeze(axis + 1), axis, size)
