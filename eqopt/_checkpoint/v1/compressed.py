"""Format version 1 does not always say how its int8 arrays are grouped.

The first release may group them along another axis than `init` does now, and may have
compressed what is now left wide.
"""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from ..._numerics.trees import ancestor, nodes
from ..._precision.codec import grouped, is_quantized, load
from ..._precision.compress_state import CompressedState
from ..._precision.quantized import Quantized
from ..._typing import KeyPath, PyTree
from ..arrays import place
from ..header import name_of
from ..reading import Saved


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


def as_compressed(saved: Saved, like: PyTree) -> tuple[Saved, PyTree]:
    """`saved` with the groups that its codes show, and `like` as narrow as it was."""
    inside = {p for p, x in nodes(like).items() if isinstance(x, CompressedState)}
    forms, groups = saved.header["arrays"], {}

    def narrow(path: KeyPath, x: Any) -> Any:
        is_wide = getattr(x, "dtype", None) in (jnp.float32, jnp.float64)
        may_be_narrow = is_wide and ancestor(path, inside) is not None
        name = name_of(path)
        if (is_quantized(x) or may_be_narrow) and f"{name}.scales" in forms:
            codes, scales = saved.get(f"{name}.codes"), saved.get(f"{name}.scales")
            groups[name] = _inferred(codes, scales, 32 if is_wide else x.group_size)
            if is_wide:
                arrays = (
                    jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (codes, scales)
                )
                return Quantized(*cast(Any, arrays), *groups[name])
        elif may_be_narrow and forms.get(name, "").startswith("bfloat16"):
            return jax.ShapeDtypeStruct(x.shape, jnp.bfloat16)
        return x

    stored = jax.tree.map_with_path(narrow, like, is_leaf=is_quantized)
    return saved._replace(header=saved.header | {"groups": groups}), stored


def widened(found: PyTree, stored: PyTree, like: PyTree) -> PyTree:
    """What was read into `stored`, in the dtypes of `like`."""

    def widen(wanted: Any, form: Any, x: Any) -> Any:
        return x if form is wanted else place(load(x, wanted.dtype), wanted)

    return jax.tree.map(widen, like, stored, found, is_leaf=is_quantized)
