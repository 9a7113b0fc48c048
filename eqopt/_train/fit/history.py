"""The logs of a long run, at the cost of their own bytes."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._checkpoint.plain import children
from ..._typing import PyTree
from ..step import Logs

_ABSENT: Any = object()


def _column(parts: list[tuple[int, Any]]) -> np.ndarray:
    """Arrays of rows as one array, which is of objects if the rows' shapes differ."""
    shapes = {x.shape[1:] for _, x in parts if x is not _ABSENT}
    are_numbers = all(x is _ABSENT or x.dtype.kind not in "OSU" for _, x in parts)
    if len(shapes) > 1 or (not are_numbers and any(x is _ABSENT for _, x in parts)):
        return _objects(parts)
    (shape,) = shapes
    return np.concatenate(
        [np.full((n, *shape), np.nan, "f4") if x is _ABSENT else x for n, x in parts]
    )


def _objects(parts: list[tuple[int, PyTree]]) -> np.ndarray:
    rows = (
        None if tree is _ABSENT else jax.tree.map(lambda x, i=i: x[i], tree)
        for n, tree in parts
        for i in range(n)
    )
    return np.fromiter(rows, object)


def joined(parts: list[tuple[int, PyTree]]) -> PyTree:
    """Trees of arrays, each with its number of rows, as one tree with all the rows.

    Where a key is missing from some of them, its rows there are NaN.
    """
    parts = [(n, _ABSENT if x is None else x) for n, x in parts]
    trees = [x for _, x in parts if x is not _ABSENT]
    if not trees:
        return None
    if all(isinstance(x, np.ndarray) for x in trees):
        return _column(parts)
    if all(isinstance(x, dict) for x in trees):
        return {
            key: joined([(n, x if x is _ABSENT else x.get(key)) for n, x in parts])
            for key in dict.fromkeys(itertools.chain(*trees))
        }
    # By position, since a class that was read from a file is only a named tuple.
    inside, structure = children(trees[-1])
    if any(
        isinstance(x, np.ndarray | dict) or len(children(x)[0]) != len(inside)
        for x in trees
    ):
        return _objects(parts)
    rows = [
        [x] * len(inside) if x is _ABSENT else children(x)[0].values() for _, x in parts
    ]
    sizes = [n for n, _ in parts]
    return structure.unflatten(
        joined(list(zip(sizes, column, strict=True)))
        for column in zip(*rows, strict=True)
    )


class _Stretch(NamedTuple):
    """Rows that are alike. A list of rows would take ten times the memory."""

    structure: Any
    forms: list[tuple[np.dtype[Any], tuple[int, ...]]]
    columns: list[bytearray]
    size: int

    def views(self) -> Logs:
        """The rows. No more can be added while any of these arrays lives."""
        return self.structure.unflatten(
            np.frombuffer(data, dtype).reshape(self.size, *shape)
            for data, (dtype, shape) in zip(self.columns, self.forms, strict=True)
        )


class History:
    """The rows so far.

    Attributes:
        last: The latest row.
        lost: For how many steps in a row, up to that, the loss was not finite.
        idle_since: If every learning rate is 0 in that row, the optimizer's count in
            the first of the rows in a row for which that is so.
    """

    def __init__(self) -> None:
        self.last: Logs = {}
        self.lost: int = 0
        self.idle_since: int | None = None
        self._stretches: list[_Stretch] = []
        self._rates: list[str] = []

    def extend(self, rows: Logs) -> None:
        """Add a tree of NumPy arrays with a row for each step."""
        arrays, structure = jax.tree.flatten(rows)
        forms, losses = [(x.dtype, x.shape[1:]) for x in arrays], rows["loss"]
        if not self._stretches or self._stretches[-1][:2] != (structure, forms):
            columns = [bytearray() for _ in arrays]
            self._stretches.append(_Stretch(structure, forms, columns, 0))
            self._rates = [name for name in rows if name.startswith("learning_rate")]
        _, _, columns, size = self._stretches[-1]
        for column, x in zip(columns, arrays, strict=True):
            column += x.tobytes()
        self._stretches[-1] = _Stretch(structure, forms, columns, size + len(losses))
        self.last = structure.unflatten([x[-1] for x in arrays])

        if np.isfinite(losses[-1]):
            self.lost = 0
        else:
            good = np.flatnonzero(np.isfinite(losses)[::-1])
            self.lost = int(good[0]) if good.size else self.lost + len(losses)
        self._note_rates(rows)

    def _note_rates(self, rows: Logs) -> None:
        rates = [rows[name] for name in self._rates]
        if not rates or "steps" not in rows or any(x[-1].any() for x in rates):
            self.idle_since = None
            return
        moving = np.concatenate([np.nonzero(x)[0] for x in rates])
        if moving.size or self.idle_since is None:
            self.idle_since = int(rows["steps"][moving.max(initial=-1) + 1])

    def stretches(self) -> list[Logs]:
        """What to `extend` an empty history with, to get this one."""
        return [jax.tree.map(np.copy, stretch.views()) for stretch in self._stretches]

    def losses(self) -> np.ndarray:
        return np.concatenate(
            [np.zeros(0), *(x.views()["loss"] for x in self._stretches)]
        )

    def arrays(self) -> Logs:
        if not self.last:
            return {"step": np.zeros(0, int), "loss": np.zeros(0)}
        return joined([(len(rows["loss"]), rows) for rows in self.stretches()])
