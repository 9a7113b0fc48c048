"""Format version 1, which read stacked and wrapped layers as single leaves."""

import itertools
from typing import Any

import equinox as eqx
import numpy as np
from jax.tree_util import GetAttrKey

from ..._protocol.slots import Slot
from ..._protocol.state import Role
from ..header import name_of
from ..rereading import Position, Rereading, is_read_anew


def may_move(at: Position) -> bool:
    is_stacked_or_wrapped = bool(at.modules) and (
        at.is_bare
        or at.is_shifting
        or any(isinstance(x, eqx.nn.Shared) for x in at.modules)
    )
    return is_stacked_or_wrapped or is_read_anew(at)


def _pooled(kind: str, old: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    if kind in ("AdamMiniState", "HyperballState") and old.ndim == len(shape):
        axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
        if kind == "HyperballState":
            old = np.sqrt(np.square(old).sum(axes, keepdims=True))
        old = old.mean(axes, keepdims=True)
        fits = all(n in (1, m) for n, m in zip(old.shape, shape, strict=True))
    else:  # one for the stack becomes one for each layer
        fits = old.shape == shape[len(shape) - old.ndim :]
    return np.broadcast_to(old, shape) if fits else None


def _accumulators(olds: list[np.ndarray], ndim: int) -> list[np.ndarray]:
    """SM3's, of which those along the stack now bound each layer's own."""
    n = ndim if len(olds) == ndim == 1 else ndim - 1
    owns = [[x] for x in olds[n:]] or [[]]
    grids = (np.meshgrid(*olds[:n], *own, indexing="ij") for own in owns)
    return [np.min(grid, 0) for grid in grids]


def convert(found: Rereading, state: Any, stale: list[Slot]) -> bool:
    """Replace a stack's summaries by those of its layers. Say if that could be done."""
    kind, names = type(state).__name__, [name_of(x.path) for x in stale]
    if (full := _unfactored(found, stale[0])) is not None:
        found.arrays[names[0]] = full
        return True
    if not found.shapes.keys() >= set(names):
        return False
    if kind == "SM3State" and stale[0].declared.role is Role.SUMMARY:
        names = [f"{names[0].rpartition('.')[0]}.{i}" for i in range(64)]
        names = [name for name in names if name in found.shapes]
        news = _accumulators([*map(found.get, names)], np.ndim(stale[0].value))
        found.arrays |= dict(itertools.zip_longest(names, news))
        return True
    pairs = zip(names, stale, strict=True)
    news = {x: _pooled(kind, found.get(x), slot.value.shape) for x, slot in pairs}
    if fits := all(x is not None for x in news.values()):
        found.arrays |= news
    return fits


def _unfactored(found: Rereading, slot: Slot) -> np.ndarray | None:
    """Adafactor's `v` of a stack of vectors, from the factors of that matrix."""
    fields = (GetAttrKey(field) for field in ("v_row", "v_col"))
    names = [name_of((*(slot.owner or ()), x, *(slot.leaf or ()))) for x in fields]
    if np.ndim(slot.array) != 2 or not found.shapes.keys() >= set(names):
        return None
    short, long = map(found.get, names)
    full = np.outer(short, long) / short.mean()
    return full if full.shape == slot.array.shape else full.T
