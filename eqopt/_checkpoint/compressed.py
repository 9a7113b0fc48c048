"""Reading compressed state as it was saved, which need not be as `init` lays it out.

A file records how its int8 arrays are grouped. The first release's do not, may group
them along another axis, and may have compressed what is now left wide.
"""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.trees import ancestor, nodes
from .._precision.codec import grouped, is_quantized
from .._precision.compress_state import CompressedState
from .._precision.quantized import Quantized
from .._typing import KeyPath, PyTree

_CODES, _SCALES = map(jax.tree_util.GetAttrKey, ("codes", "scales"))


def _fits(codes: np.ndarray, scales: np.ndarray, axis: int, size: int) -> bool:
    """Whether each group has its peak at the top of the codes, as it was written."""
    signs = np.repeat(scales < 0, size, axis).take(range(codes.shape[axis]), axis)
    levels = np.where(signs, abs(np.int16(codes)), codes.view(np.uint8) // 2)
    peaks = grouped(jnp.asarray(levels), axis, size).max(axis + 1)
    magnitudes = abs(np.float32(scales))
    is_telling = np.isfinite(magnitudes) & (magnitudes > 2.0**-100)
    return bool((np.asarray(peaks)[is_telling] > 120).all())


def _inferred(codes: np.ndarray, scales: np.ndarray, likely: int) -> tuple[int, int]:
    """The axis and the size of the groups, where several sizes give these shapes."""
    axis = int(np.argmax(np.subtract(codes.shape, scales.shape)))
    n, groups = codes.shape[axis], scales.shape[axis]
    sizes = [size for size in (likely, *range(1, n + 1)) if -(-n // size) == groups]
    fitting = (s for s in sizes if _fits(codes, scales, axis, s))
    return axis, next(fitting, sizes[0]) if len(set(sizes)) > 1 else sizes[0]


def as_saved(
    like: PyTree,
    groups: Callable[[KeyPath], list[int] | None] | None,
    tensor: Callable[[KeyPath], Any],
) -> PyTree:
    """`like`, with its compressed arrays in the form that the file has.

    Args:
        like: The tree to load.
        groups: Gives an array's axis and group size, if the file records them.
        tensor: Gives the file's array at a path, if it has one.
    """
    inside = {p for p, x in nodes(like).items() if isinstance(x, CompressedState)}

    def abstract(data: np.ndarray, old: Any) -> Any:
        is_same = old is not None and old.shape == data.shape
        return old if is_same else jax.ShapeDtypeStruct(data.shape, data.dtype)

    def form(path: KeyPath, x: Any) -> Any:
        is_wide = getattr(x, "dtype", None) in (jnp.float32, jnp.float64)
        was_narrow = is_wide and groups is None and ancestor(path, inside) is not None
        if not (is_quantized(x) or was_narrow):
            return x
        scales = tensor((*path, _SCALES))
        if scales is None:
            data = tensor(path) if was_narrow else None
            is_half = data is not None and data.dtype == jnp.bfloat16
            return jax.ShapeDtypeStruct(x.shape, jnp.bfloat16) if is_half else x
        if is_wide:
            codes, old, size = jax.ShapeDtypeStruct(x.shape, jnp.int8), None, 32
        else:
            codes, old, size = x.codes, x.scales, x.group_size
        layout = groups(path) if groups else None
        layout = layout or _inferred(tensor((*path, _CODES)), scales, size)
        return Quantized(cast(Any, codes), abstract(scales, old), *layout)

    return jax.tree.map_with_path(form, like, is_leaf=is_quantized)
