"""States of earlier releases, which read some leaves of a model otherwise.

Such a leaf may now be in another group, and its moments follow it. Where nothing can be
carried over, as when a table goes from Muon to the fallback, the leaf starts afresh.
"""

import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey

from .._numerics.trees import ancestor, dotted, leaves, nodes, path_names, quoted
from .._precision.codec import is_quantized
from .._protocol.slots import Slot, slots, states_in
from .._protocol.state import AbstractCountedState, AbstractState, Role
from .._typing import KeyPath, PyTree
from .header import form_of, name_of, shape_in
from .reading import Saved

# Those in which a leaf may now have other fields. The names are part of the format.
_SHIFTING = {"AbstractMatrixState", "AdafactorState", "HyperballState", "MARSState"}


class Position(NamedTuple):
    """Where an array of a state is, or was.

    Attributes:
        states: Those that it is in.
        modules: The model's Modules that it is in, inside those.
        names: The names in its path, from the innermost state on.
    """

    states: list[AbstractState]
    modules: list[eqx.Module]
    names: tuple[str, ...]
    shape: tuple[int, ...]

    @staticmethod
    def of(
        path: KeyPath, parts: dict[KeyPath, Any], shape: tuple[int, ...]
    ) -> "Position":
        above = [parts.get(path[:n]) for n in range(len(path))]
        depths = [n for n, x in enumerate(above) if isinstance(x, AbstractState)]
        inside = above[depths[0] :] if depths else []
        return Position(
            [x for x in inside if isinstance(x, AbstractState)],
            [
                x
                for x in inside
                if isinstance(x, eqx.Module) and not isinstance(x, AbstractState)
            ],
            path_names(path[depths[-1] :]) if depths else (),
            shape,
        )

    @property
    def is_bare(self) -> bool:
        """Whether its weight is outside Equinox's own layers."""
        last = type(self.modules[-1]).__module__ if self.modules else ""
        return bool(self.states) and not last.startswith("equinox.nn")

    @property
    def is_shifting(self) -> bool:
        return any(
            c.__name__ in _SHIFTING for x in self.states for c in type(x).__mro__
        )


def is_read_anew(at: Position) -> bool:
    """Before version 3, any bare array with several axes was `(..., out, in)`."""
    is_no_matrix = len(at.shape) > 1 and (
        sum(size > 1 for size in at.shape) < 2
        or not {"bias", "embedding", "scale"}.isdisjoint(at.names)
    )
    return at.is_bare and (at.is_shifting or is_no_matrix)


def _is_kernel(leaf: KeyPath) -> bool:
    """Flax's, which is now read as `(in, out)`. NNX keeps the array in a `value`."""
    return "kernel" in path_names(leaf[-2:])


@dataclasses.dataclass
class Rereading:
    """What takes the place of some of a file's arrays, so that it fits `like`.

    Attributes:
        shapes: Of the file's arrays, by name.
        classes: The names of its classes, likewise.
        get: Reads one of those.
        may_move: Whether the reading of the model decides if an array is in a position.
        convert: Tries to replace those of a leaf's arrays that no longer fit a state.
        arrays: The replacements by name, with `None` for an array that has no use now.
        afresh: The leaves that start afresh in some state.
        starts: For each state with a count, by name, those that do so in it.
    """

    shapes: dict[str, tuple[int, ...]]
    classes: dict[str, str]
    get: Callable[[str], np.ndarray]
    may_move: Callable[[Position], bool]
    convert: Callable[["Rereading", Any, list[Slot]], bool] | None
    arrays: dict[str, Any] = dataclasses.field(default_factory=dict)
    afresh: set[str] = dataclasses.field(default_factory=set)
    starts: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def fit(self, like: PyTree, missing: Container[KeyPath]) -> None:
        states, parts = states_in(like), nodes(like)
        spare = self.shapes.keys() - set(map(name_of, leaves(like)))
        for hole in (path for path, x in parts.items() if x is None):
            start = f"{name_of(hole)}."
            self.arrays |= {
                x: None
                for x in spare
                if f"{x}.".startswith(start)
                and self.may_move(Position.of(hole, parts, self.shapes[x]))
            }
        unused = {*self.arrays}

        groups = defaultdict(list)
        for slot in slots(like, is_leaf=is_quantized):
            if slot.leaf is not None and ancestor(slot.path, missing) is None:
                groups[slot.owner, slot.leaf].append(slot)
        stales = {
            key: [x for x in group if self._saved_shape(x) != np.shape(x.array)]
            for key, group in groups.items()
        }
        # A square kernel's summaries keep their shapes, but were transposed with these.
        turned = {
            owner
            for (owner, leaf), stale in stales.items()
            if _is_kernel(leaf) and any(map(self._saved_shape, stale))
        }
        for (owner, leaf), group in groups.items():
            stale = stales[owner, leaf]
            if owner in turned and _is_kernel(leaf) and not stale:
                stale = [x for x in group if x.declared.role is Role.SUMMARY]
            if owner is None or not stale:
                continue
            if self.convert and self.convert(self, states[owner], stale):
                continue
            # A weight of another shape, or one that the file lacks, is a real misfit.
            is_reshaped = any(
                self._saved_shape(x) is not None and x.declared.role is not Role.SUMMARY
                for x in stale
            )
            is_known = any(f".{name_of(leaf)}." in f".{x}." for x in self.shapes)
            at = Position.of(stale[0].path, parts, np.shape(stale[0].array))
            if is_reshaped or not is_known or not self.may_move(at):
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


def reread(
    saved: Saved,
    like: PyTree,
    missing: Container[KeyPath],
    may_move: Callable[[Position], bool] = is_read_anew,
    convert: Callable[[Rereading, Any, list[Slot]], bool] | None = None,
) -> Saved:
    """`saved`, laid out as `like` is. The fields at `missing` are not looked for."""
    header = saved.header
    shapes = {name: shape_in(form) for name, form in header["arrays"].items()}
    found = Rereading(shapes, header["classes"], saved.get, may_move, convert)
    found.fit(like, missing)
    if afresh := sorted(found.afresh):
        warnings.warn(
            f"`{'`, `'.join(afresh)}` are read differently since {saved.source} was "
            "saved, so their state starts afresh. To keep the old reading of a bare "
            "array, state it with `Stacked(opt, {selector: 0})` or a `View`.",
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

    return saved._replace(header=header | {"arrays": arrays, "starts": starts}, get=get)
