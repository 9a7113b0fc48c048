"""Format version 1, which read stacked and wrapped layers as single leaves.

Its summaries of such a leaf are converted, and its moments follow it to another group.
Where there is nothing to convert them to, as when a stack of scales goes from Muon to
the fallback, the leaf starts afresh.
"""

import dataclasses
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey

from ..._numerics.trees import ancestor, dotted, leaves, nodes, quoted
from ..._precision.codec import is_quantized
from ..._protocol.slots import Slot, slots, states_in
from ..._protocol.state import AbstractCountedState, AbstractState, Role
from ..._typing import KeyPath, PyTree
from ..header import form_of, name_of, shape_in
from ..reading import Saved

# Those in which a leaf may now have other fields. The names are part of the format.
_SHIFTING = {"AbstractMatrixState", "AdafactorState", "HyperballState", "MARSState"}


def _may_move(path: KeyPath, parts: dict[KeyPath, Any]) -> bool:
    """Whether the reading of a model can decide that a state has an array there."""
    above = [parts.get(path[:n]) for n in range(len(path))]
    first = next((n for n, x in enumerate(above) if isinstance(x, AbstractState)), None)
    if first is None:
        return False
    states = [x for x in above[first:] if isinstance(x, AbstractState)]
    modules = [
        x
        for x in above[first:]
        if isinstance(x, eqx.Module) and not isinstance(x, AbstractState)
    ]
    if not modules:
        return False
    is_known = type(modules[-1]).__module__.startswith("equinox.nn")
    return (
        not is_known
        or any(isinstance(x, eqx.nn.Shared) for x in modules)
        or any(cls.__name__ in _SHIFTING for x in states for cls in type(x).__mro__)
    )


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


@dataclasses.dataclass
class _Rereading:
    """What takes the place of some of a file's arrays, so that it fits `like`.

    Attributes:
        shapes: Of the file's arrays, by name.
        classes: The names of its classes, likewise.
        get: Reads one of those.
        arrays: The replacements by name, with `None` for an array that has no use now.
        afresh: The leaves that start afresh in some state.
        starts: For each state with a count, by name, those that do so in it.
    """

    shapes: dict[str, tuple[int, ...]]
    classes: dict[str, str]
    get: Callable[[str], np.ndarray]
    arrays: dict[str, Any] = dataclasses.field(default_factory=dict)
    afresh: set[str] = dataclasses.field(default_factory=set)
    starts: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def fit(self, like: PyTree, missing: Container[KeyPath]) -> None:
        states, parts = states_in(like), nodes(like)
        spare = self.shapes.keys() - set(map(name_of, leaves(like)))
        holes = (p for p, x in parts.items() if x is None and _may_move(p, parts))
        for hole in holes:
            start = f"{name_of(hole)}."
            self.arrays |= {x: None for x in spare if f"{x}.".startswith(start)}
        unused = {*self.arrays}

        groups = defaultdict(list)
        for slot in slots(like, is_leaf=is_quantized):
            if slot.leaf is not None and ancestor(slot.path, missing) is None:
                groups[slot.owner, slot.leaf].append(slot)
        for (owner, leaf), group in groups.items():
            stale = [x for x in group if self._saved_shape(x) != np.shape(x.array)]
            if owner is None or not stale or self._convert(states[owner], stale):
                continue
            # A weight of another shape, or one that the file lacks, is a real misfit.
            is_reshaped = any(
                self._saved_shape(x) is not None and x.declared.role is not Role.SUMMARY
                for x in stale
            )
            is_known = any(f".{name_of(leaf)}." in f".{x}." for x in self.shapes)
            if is_reshaped or not is_known or not _may_move(stale[0].path, parts):
                continue
            outermost = name_of(
                min((p for p in states if owner[: len(p)] == p), key=len)
            )
            if not self._move(owner, outermost, group, unused):
                self._restart(states[owner], owner, group)

    def _move(
        self, owner: KeyPath, outermost: str, group: list[Slot], unused: set[str]
    ) -> bool:
        """Take a leaf's arrays from a state of the same class, in another group."""
        kind = self.classes.get(name_of(owner))
        ends = [x.path[len(owner) :] + p for x in group for p in leaves(x.value)]
        for other in (name for name, cls in self.classes.items() if cls == kind):
            olds = [f"{other}.{name_of(end)}" for end in ends]
            if other.startswith(outermost) and unused >= set(olds):
                news = (name_of(owner + end) for end in ends)
                self.arrays |= zip(news, map(self.get, olds), strict=True)
                return True
        return False

    def _saved_shape(self, slot: Slot) -> tuple[int, ...] | None:
        return self.shapes.get(name_of(slot.path + next(iter(leaves(slot.value)))))

    def _convert(self, state: Any, stale: list[Slot]) -> bool:
        kind, names = type(state).__name__, [name_of(x.path) for x in stale]
        if (full := self._unfactored(stale[0])) is not None:
            self.arrays[names[0]] = full
            return True
        if not self.shapes.keys() >= set(names):
            return False
        if kind == "SM3State" and stale[0].declared.role is Role.SUMMARY:
            names = [f"{names[0].rpartition('.')[0]}.{i}" for i in range(64)]
            names = [name for name in names if name in self.shapes]
            news = _accumulators([*map(self.get, names)], np.ndim(stale[0].value))
            self.arrays |= dict(itertools.zip_longest(names, news))
            return True
        pairs = zip(names, stale, strict=True)
        news = {x: _pooled(kind, self.get(x), slot.value.shape) for x, slot in pairs}
        if fits := all(x is not None for x in news.values()):
            self.arrays |= news
        return fits

    def _unfactored(self, slot: Slot) -> np.ndarray | None:
        """Adafactor's `v` of a stack of vectors, from the factors of that matrix."""
        fields = (GetAttrKey(field) for field in ("v_row", "v_col"))
        names = [name_of((*(slot.owner or ()), x, *(slot.leaf or ()))) for x in fields]
        if np.ndim(slot.array) != 2 or not self.shapes.keys() >= set(names):
            return None
        short, long = map(self.get, names)
        full = np.outer(short, long) / short.mean()
        return full if full.shape == slot.array.shape else full.T

    def _restart(self, state: Any, owner: KeyPath, group: list[Slot]) -> None:
        for slot in group:
            for path, x in leaves(slot.value).items():
                is_abstract = isinstance(x, jax.ShapeDtypeStruct)
                if is_abstract and slot.declared.role is Role.SUMMARY:
                    raise ValueError(
                        f"{quoted(slot.path)} is read differently since this file was "
                        "saved, and must start afresh. Load into a state from `init`, "
                        "not an abstract one."
                    )
                fresh = np.zeros(x.shape, x.dtype) if is_abstract else np.asarray(x)
                self.arrays[name_of(slot.path + path)] = fresh
        self.afresh.add(leaf := dotted(group[0].leaf or ()))
        if isinstance(state, AbstractCountedState):
            count = (*owner, GetAttrKey("count"))
            start = (*owner, GetAttrKey("start"), DictKey(leaf))
            self.arrays[name_of(start)] = self.get(name_of(count))
            self.starts.setdefault(name_of(owner), []).append(leaf)


def reread(saved: Saved, like: PyTree, missing: Container[KeyPath]) -> Saved:
    """`saved`, laid out as `like` is. The fields at `missing` are not looked for."""
    header = saved.header
    shapes = {name: shape_in(form) for name, form in header["arrays"].items()}
    (found := _Rereading(shapes, header["classes"], saved.get)).fit(like, missing)
    if afresh := sorted(found.afresh):
        warnings.warn(
            f"`{'`, `'.join(afresh)}` are read differently since {saved.source} was "
            "saved, so their state starts afresh. To keep the old reading of a bare "
            "array, state that it has no stacked axes, with "
            "`Stacked(opt, {selector: 0})`.",
            stacklevel=1,
        )
    forms = header["arrays"] | {
        name: None if x is None else form_of(x) for name, x in found.arrays.items()
    }
    starts = {
        name: [*{*header["starts"].get(name, ()), *found.starts.get(name, ())}]
        for name in header["starts"] | found.starts
    }
    arrays = {name: form for name, form in forms.items() if form}

    def get(name: str) -> np.ndarray:
        return found.arrays[name] if name in found.arrays else saved.get(name)

    return Saved(saved.source, header | {"arrays": arrays, "starts": starts}, get)
