"""Reading and writing the arrays of a state that may be compressed.

In int8 and int4, neighbours share a scale, which is their largest magnitude. A value is
`scale * (code / top)**2` with the code's sign, so small values get finer steps. Codes
are rounded at random and without bias. In a group with no negative value, as a second
moment has none, the sign's bit counts too, and a positive value never becomes zero.

Such a group has another code in int4, since a slow average that is rounded afresh to 16
levels whenever its scale moves is mostly noise. Its levels are the floats with one bit
of mantissa (1, 1.5, 2, 3, 4, ...), which do not move. The scale only says which 15 of
them, from the largest down, the codes name.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, BFloat16, UInt16, UInt32

from .._numerics.arrays import cast_like, placed
from .._numerics.derivatives import without_derivative
from .._numerics.rounding import (
    as_bfloat16,
    as_bits,
    first_index,
    from_bits,
    random_bits,
    round_randomly,
    top_half,
)
from .._typing import promoting
from .quantized import Quantized

Stored: TypeAlias = Array | Quantized
_Bits: TypeAlias = UInt16[Array, "..."]

# Bits of bfloat16. Under a scale of 2**-110, a code of 1 would be flushed to zero.
_SIGN, _LARGEST, _LEAST = 0x8000, 0x7F7F, (127 - 110) << 7
_MAGNITUDE = np.uint32(2**31 - 1)  # of a float32
_CUT = 22  # how many of a float32's bits a level of int4 lacks
_LINEAR = 3  # in int4 a code `c` is `c * (|c| + 3)`, since squares lie too far apart
_NO_DERIVATIVE = (
    "CompressState: integer codes cannot carry a derivative from one step to the next, "
    'so a hypergradient would be wrong. Use "bfloat16" in a run that you differentiate.'
)


def is_quantized(x: Any) -> bool:
    return isinstance(x, Quantized)


def is_compressed(x: Stored) -> bool:
    return isinstance(x, Quantized) or x.dtype == jnp.bfloat16


def compress(x: Array, dtype: str, group_size: int) -> Stored:
    """The first form of `x`, which `store` then keeps to."""
    x = x.astype(jnp.float32)
    if dtype == "bfloat16":
        return x.astype(jnp.bfloat16)
    axis, zero = _axis(x.shape), np.uint32(0)
    width = 4 if dtype == "int4" and x.shape[axis] % 2 == 0 else 8
    return _quantize(x, x, zero, zero, axis, group_size, width)


def load(stored: Stored, dtype: Any) -> Array:
    """The values of `stored`, in `dtype` if it is compressed."""
    if isinstance(stored, Quantized):
        return _dequantize(stored).astype(dtype)
    return stored.astype(dtype) if is_compressed(stored) else stored


def store(
    x: Array, old: Stored, salt: UInt32[Array, ""], twin: Array | None = None
) -> Stored:
    """`x` in the form of `old`, rounded without bias.

    An accelerator takes the scales from `twin`, which is `x` computed a second time.
    """
    if isinstance(old, Quantized):
        x, twin = (y.astype(jnp.float32) for y in (x, x if twin is None else twin))
        x = without_derivative(x, ValueError(_NO_DERIVATIVE))
        new = _quantize(
            x, twin, salt, first_index(x), old.axis, old.group_size, old.bits
        )
        return jax.tree.map(placed, new, old)
    if is_compressed(old):
        x = round_randomly(x.astype(jnp.float32), old.dtype, salt)
    return cast_like(x, old)


def _axis(shape: tuple[int, ...]) -> int:
    """The axis along which groups run.

    It is not the first, if there is another: a table's rows differ widely in size, and
    the small ones would be lost under their neighbours' scale.
    """
    axes = [axis for axis, size in enumerate(shape) if size > 1] or [0]
    inner = axes[1:] or axes
    long = [axis for axis in inner if shape[axis] >= 8]  # not across a small kernel
    return (long or inner)[-1]


def grouped(x: Array, axis: int, size: int) -> Array:
    """`x` with `axis` cut in two: the groups, and their members, padded with zeros."""
    sharding = jax.typeof(x).sharding
    share = sharding.shard_shape(x.shape)[axis]
    if share < x.shape[axis] and share % size:  # a group lies across explicit shards
        spec = (None if i == axis else name for i, name in enumerate(sharding.spec))
        x = jax.sharding.reshard(x, sharding.update(spec=PartitionSpec(*spec)))
    if missing := -x.shape[axis] % size:
        x = jnp.pad(x, [(0, missing * (i == axis)) for i in range(x.ndim)])
    return x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :])


def _scales(bits: Array, twin: Array, axis: int, size: int) -> BFloat16[Array, "..."]:
    """Each group's largest magnitude, negative if any member is, from float32 bits."""

    def ceiling(bits: Array) -> Array:
        # Rounded up to bfloat16, as integers, whose maximum is fast and keeps a NaN.
        return jnp.where(bits & _MAGNITUDE < _LARGEST << 16, bits + 0xFFFF, bits)

    def apart() -> _Bits:
        peak, sign = (
            grouped(top_half(x), axis, size).max(axis + 1)
            for x in (ceiling(bits & _MAGNITUDE), bits)
        )
        return jnp.maximum(peak, _LEAST) | (sign & _SIGN)

    def together() -> _Bits:
        def join(a: _Bits, b: _Bits) -> _Bits:
            return jnp.maximum(a | (b & _SIGN), b | (a & _SIGN))

        members = grouped(top_half(ceiling(twin)), axis, size)
        return lax.reduce(members, np.uint16(_LEAST), join, [axis + 1])

    # A CPU is fast only at a plain maximum. Elsewhere one reduction writes less.
    return as_bfloat16(lax.platform_dependent(cpu=apart, default=together))


def _for_members(fn: Callable[[Array], Array], stored: Quantized) -> Array:
    """`fn` of each code's scale. A CPU saves arithmetic, and an accelerator memory."""
    scales, axis, shape = stored.scales, stored.axis, stored.codes.shape

    def spread(x: Array) -> Array:
        # Reshaping the codes into groups instead would stop XLA writing them in place.
        full = (*x.shape[: axis + 1], stored.group_size, *x.shape[axis + 1 :])
        x = jnp.broadcast_to(jnp.expand_dims(x, axis + 1), full)
        x = lax.collapse(x, axis, axis + 2)
        if x.shape != shape:
            x = lax.slice_in_dim(x, 0, shape[axis], axis=axis)
        return placed(x, stored.codes)

    return lax.platform_dependent(
        cpu=lambda: spread(fn(scales.astype(jnp.float32))),
        default=lambda: fn(spread(scales).astype(jnp.float32)),
    )


def _size(level: Any, width: int) -> Any:
    """What a code stands for, in units."""
    return level * (abs(level) + _LINEAR) if width == 4 else level * abs(level)


def _largest(width: int) -> tuple[int, int]:
    """The size of the highest code in a group with signs, and in one without."""
    return _size(2 ** (width - 1) - 1, width), _size(2**width - 1, width)


def _top(scales: Array, width: int) -> Array:
    return jnp.where(scales < 0, *map(np.float32, _largest(width)))


def _highest_level(scales: Array) -> Array:
    """The first level of int4 that is not under the scale, or the last finite one."""
    levels = (as_bits(jnp.abs(scales)) + (2**_CUT - 1)) >> _CUT
    return jnp.minimum(levels, _LARGEST >> _CUT - 16).astype(jnp.int32)


def _kept_on_cpu(codes: Array) -> Array:
    """A CPU cannot vectorise a loop that also packs, and takes seven times as long."""
    return lax.platform_dependent(
        codes, cpu=lax.optimization_barrier, default=lambda codes: codes
    )


def _packed(codes: Array, axis: int) -> Array:
    codes = _kept_on_cpu(codes)
    low, high = (lax.slice_in_dim(codes, i, None, 2, axis) for i in (0, 1))
    return (low & 15) | (high << 4)


def _unpacked(stored: Quantized) -> Quantized:
    """With a byte for each code, sign extended."""
    axis, shape = stored.axis, stored.shape
    pairs = jnp.expand_dims(stored.codes, axis + 1)
    sizes = [2 if i == axis + 1 else 1 for i in range(pairs.ndim)]
    shifts = np.array([4, 0], np.int8).reshape(sizes)
    codes = _kept_on_cpu(((pairs << shifts) >> 4).reshape(shape))
    return Quantized(codes, stored.scales, axis, stored.group_size)


@jax.jit
def _dequantize(stored: Quantized) -> Array:
    width, stored = stored.bits, _unpacked(stored) if stored.bits == 4 else stored

    def units(scales: Array) -> Array:
        signed, unsigned = (np.float32(1 / n) for n in _largest(width))
        return scales * jnp.where(scales < 0, signed, unsigned)

    unit = _for_members(units, stored)
    codes = stored.codes.astype(jnp.int32)
    plain = codes & 2**width - 1
    level = jnp.where(unit < 0, codes, plain).astype(jnp.float32)
    square = jnp.abs(unit) * _size(level, width)
    if width == 8:
        return square
    levels = _for_members(_highest_level, stored) - 15 + plain
    values = from_bits(levels.astype(jnp.uint32) << _CUT)
    return jnp.where((unit > 0) & (plain > 0) & jnp.isfinite(unit), values, square)


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
@promoting
def _quantize(
    x: Array, twin: Array, salt: Array, first: Array, axis: int, size: int, width: int
) -> Quantized:
    # All else reads `x` through this one cast. Given a second use, XLA stores `x` in
    # full instead of computing it again in each pass.
    bits, twin = (as_bits(lax.stop_gradient(y)) for y in (x, twin))
    magnitude, scales = bits & _MAGNITUDE, _scales(bits, twin, axis, size)
    blank = Quantized(jnp.zeros_like(x, jnp.int8), scales, axis, size)
    per_unit = _for_members(lambda scale: _top(scale, width) / scale, blank)
    top, noise = _top(per_unit, width), random_bits(x, salt, first)
    square = jnp.minimum(from_bits(magnitude) * jnp.abs(per_unit), top)
    half = _LINEAR / 2 if width == 4 else 0
    below = jnp.floor(jnp.sqrt(square + half**2) - half)
    chance = (noise >> 8).astype(jnp.int32).astype(jnp.float32) / 2**24
    level = below + (chance * (2 * (below + half) + 1) < square - _size(below, width))
    signed = jnp.where(bits == magnitude, level, -level)
    if width == 4:
        levels = ((magnitude + (noise >> 32 - _CUT)) >> _CUT).astype(jnp.int32)
        level = jnp.clip(levels - _for_members(_highest_level, blank) + 15, 0, 15)
    # A second moment must not reach zero, since it is divided by.
    unsigned = jnp.maximum(level, magnitude > 0)
    codes = jnp.where(per_unit < 0, signed, unsigned).astype(jnp.int32).astype(jnp.int8)
    codes = _packed(codes, axis) if width == 4 else codes
    return Quantized(codes, scales, axis, size, width)
