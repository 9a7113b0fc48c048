"""The logs of a long run, at the cost of their own bytes."""

import itertools
import math
from typing import Any

import jax
import numpy as np

from ..step import Logs


class _Column:
    """One logged array over time. A list of rows would take ten times the memory."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._runs: list[list[Any]] = []  # [dtype, shape, rows], while rows are alike

    def extend(self, rows: np.ndarray) -> None:
        form = [rows.dtype, rows.shape[1:]]
        if not self._runs or self._runs[-1][:2] != form:
            self._runs.append([*form, 0])
        self._runs[-1][2] += len(rows)
        self._data += rows.tobytes()

    def array(self) -> np.ndarray:
        """The rows stacked, or if their shapes differ, as an array of objects."""
        parts, offset = [], 0
        for dtype, shape, n in self._runs:
            part = np.frombuffer(self._data, dtype, n * math.prod(shape), offset)
            parts.append(part.reshape(n, *shape))
            offset += part.nbytes
        if len({part.shape[1:] for part in parts}) > 1:
            return np.fromiter(itertools.chain(*parts), object)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class History:
    """The rows so far.

    Attributes:
        last: The latest row.
        lost: For how many steps in a row, up to that, the loss was not finite.
    """

    def __init__(self) -> None:
        self.last: Logs = {}
        self.lost: int = 0
        self._columns: list[_Column] = []

    def extend(self, rows: Logs) -> None:
        """Add a tree of NumPy arrays with a row for each step."""
        arrays, structure = jax.tree.flatten(rows)
        self._columns = self._columns or [_Column() for _ in arrays]
        for column, x in zip(self._columns, arrays, strict=True):
            column.extend(x)
        self.last = structure.unflatten(x[-1] for x in arrays)
        good = np.flatnonzero(np.isfinite(rows["loss"])[::-1])
        self.lost = int(good[0]) if good.size else self.lost + len(rows["loss"])

    def arrays(self) -> Logs:
        if not self.last:
            return {"step": np.zeros(0, int), "loss": np.zeros(0)}
        return jax.tree.structure(self.last).unflatten(x.array() for x in self._columns)
