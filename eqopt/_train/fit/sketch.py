"""A few numbers by which arrays are recognised, also on another machine.

A hash would change with the last bit, and random weights or data differ in that from
one platform to the next. So each row of an array is reduced to one number, by a fixed
random projection. Of those numbers a sketch keeps sums that rounding barely changes.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._numerics.memory import fetched
from ..._typing import promoting
from .processes import to_host

# The columns of a sketch. Only the first depends on the order of the rows.
_ORDERED, _SUM, _SQUARES, _ROWS = range(4)
_SMALL = 2**12  # elements, up to which an array waits on the host for others
_MAX_ROWS = 2**12  # of one array, beyond which they are sampled
_WAITING_BATCHES, _WAITING_ELEMENTS = 128, 2**18
_HUGE = 1e30  # beyond it are masks and NaN, which would drown all else


def noise(positions: np.ndarray) -> np.ndarray:
    """A number in [-1, 1) for each, which is the same everywhere."""
    x = (positions.astype(np.uint32) + np.uint32(1)) * np.uint32(0x9E3779B1)
    x = (x ^ x >> np.uint32(15)) * np.uint32(0x85EBCA6B)
    return x.view(np.int32) / 2.0**31


@functools.lru_cache(maxsize=256)
def _projection(row: tuple[int, ...]) -> list[tuple[int, np.ndarray]]:
    """For each axis of a row, a stride and the factors. Large rows are sampled."""
    strides = [1 if math.prod(row) <= _SMALL else n // 32 | 1 for n in row]
    return [
        (stride, noise(np.arange(0, n, stride) + (axis + 1) * 2**24))
        for axis, (n, stride) in enumerate(zip(row, strides, strict=True))
    ]


def _thinned(x: np.ndarray) -> np.ndarray:
    if x.size <= _MAX_ROWS:
        return x if x.ndim else x[None]
    return x[:: -(-len(x) // _MAX_ROWS)]


def _rows_on_host(x: np.ndarray) -> np.ndarray:
    axes = _projection(x.shape[1:])
    x = x[:, *(slice(None, None, stride) for stride, _ in axes)]
    x = (np.real(x) + np.imag(x) / 2 if np.iscomplexobj(x) else x).astype(np.float64)
    x[~(abs(x) < _HUGE)] = 0
    for _, factors in reversed(axes):
        x = x @ factors
    return x


@jax.jit
@promoting
def _rows_on_device(x: jax.Array) -> jax.Array:
    """The same with no slice or reshape, which a sharded array may not allow."""
    x = fetched(x)
    x = (x.real + x.imag / 2 if jnp.iscomplexobj(x) else x).astype(jnp.float32)
    x = jnp.where(abs(x) < _HUGE, x, 0)
    for stride, factors in reversed(_projection(x.shape[1:])):
        spread = np.zeros(x.shape[-1], np.float32)
        spread[::stride] = factors
        x = (x * spread).sum(-1)
    return x


def _reduced(x: Any) -> Any:
    """What can wait without holding much memory."""
    if isinstance(x, np.ndarray):
        return x if x.size <= _SMALL else _rows_on_host(_thinned(x))
    if not isinstance(x, jax.Array):
        return np.asarray(x)
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    return x if x.size <= _SMALL else _rows_on_device(x)


class Sketch:
    """Of a sequence of batches, each a list of arrays, with a row for each array."""

    def __init__(self, totals: np.ndarray | None = None):
        self._totals = [] if totals is None else list(totals.copy())
        self._waiting: list[list[Any]] = []
        self._size = 0

    def add(self, arrays: list[Any]) -> None:
        """Batches are summed in groups, which is quicker and lets a device run on."""
        self._waiting.append(reduced := [_reduced(x) for x in arrays])
        self._size += sum([x.size for x in reduced])
        if len(self._waiting) == _WAITING_BATCHES or self._size > _WAITING_ELEMENTS:
            self.totals()

    def totals(self) -> np.ndarray:
        columns = itertools.zip_longest(*self._waiting)
        self._waiting, self._size = [], 0
        for i, column in enumerate(columns):
            if i == len(self._totals):
                self._totals.append(np.zeros(4))
            arrays = (_thinned(to_host(x)) for x in column if x is not None)
            for _, alike in itertools.groupby(arrays, lambda x: (x.dtype, x.shape[1:])):
                rows, total = _rows_on_host(np.concatenate([*alike])), self._totals[i]
                order = noise(np.arange(len(rows)) + int(total[_ROWS]))
                total += rows @ order, rows.sum(), rows @ rows, len(rows)
        return np.array(self._totals).reshape(-1, 4)


def sketch_of(arrays: list[Any]) -> np.ndarray:
    (sketch := Sketch()).add(arrays)
    return sketch.totals()


def agreeing(
    old: np.ndarray, new: np.ndarray, rtol: Any = 1e-5, in_order: bool = True
) -> np.ndarray:
    """For each array, whether two sketches are of the same values."""
    if old.shape != new.shape:
        return np.zeros(max(len(old), len(new)), bool)
    gaps, squares = abs(old - new), old[:, _SQUARES]
    sums = gaps[:, [_ORDERED, _SUM] if in_order else [_SUM]].max(1)
    # The rounding of a sum of many rows may all go one way.
    size = np.sqrt(squares) + abs(old[:, _SUM]) / 32
    is_close = (sums <= rtol * size) & (gaps[:, _SQUARES] <= 2 * rtol * squares)
    return is_close & (gaps[:, _ROWS] == 0)
