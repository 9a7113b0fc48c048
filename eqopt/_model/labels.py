"""A tree of labels or flags, kept in a form that can be a static field."""

import dataclasses
import enum
import hashlib
import reprlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.core
import numpy as np

from .._fields.printing import source, tree_of
from .._numerics.trees import ancestor, leaves, quoted, trainable
from .._typing import KeyPath, PyTree
from .layers import as_reading


@dataclasses.dataclass(frozen=True, repr=False)
class Constant:
    """An array or a slice, neither of which has a hash, as a static value."""

    key: Hashable
    value: Any = dataclasses.field(compare=False)

    @staticmethod
    def of(x: Any) -> "Constant":
        if isinstance(x, jax.core.Tracer):  # for `reset`, which keeps no mask
            return Constant(id(x), x)
        x = np.array(x)
        return Constant((x.shape, x.dtype, hashlib.sha256(x.tobytes()).digest()), x)

    @staticmethod
    def of_index(x: Any) -> "Constant":
        if isinstance(x, slice):
            return Constant((x.start, x.stop, x.step), x)
        if isinstance(x, jax.core.Tracer) or np.asarray(x).dtype.kind not in "bi":
            raise TypeError(
                "A selector's index is made of whole numbers, slices, and lists or "
                f"arrays that are not traced, but has {reprlib.repr(x)}."
            )
        return Constant.of(x)

    def __repr__(self) -> str:
        if not isinstance(self.value, slice):
            is_known = isinstance(self.value, np.ndarray)
            return source(self.value.tolist() if is_known else self.value)
        parts = self.value.start, self.value.stop, self.value.step
        return ":".join("" if x is None else str(x) for x in parts).removesuffix(":")


@dataclasses.dataclass(frozen=True)
class Labels:
    """A label for each leaf: the entries of a prefix tree, or a function giving one."""

    source: tuple[tuple[KeyPath, Hashable], ...] | Callable[[PyTree], PyTree]
    argument: str

    @property
    def given(self) -> Any:
        """The function or the tree, for `repr`."""
        if callable(self.source):
            return self.source
        return tree_of(
            {p: x.value if isinstance(x, Constant) else x for p, x in self.source}
        )

    def of(self, model: PyTree) -> dict[KeyPath, Any]:
        """The label of each trainable leaf."""
        reading = as_reading(model)
        if not jax.tree.leaves(reading.model):
            return {}
        params = trainable(reading.model)
        given = self._call(params) if callable(self.source) else dict(self.source)
        known = reading.nodes
        for path in given:
            # The gradients stand in for an absent model, and may have whole holes.
            parent = ancestor(path, known)
            if parent != path and known.get(parent or ()) is not None:
                raise ValueError(
                    f"The {self.argument} has an entry at {quoted(path)}, but the model"
                    " has nothing there. Give it the model's structure, or a prefix."
                )
        roots = {path: ancestor(path, given) for path in leaves(params)}
        labels = {}
        for path, root in roots.items():
            if root is None:
                raise ValueError(
                    f"The {self.argument} has no entry for {quoted(path)}. Give it the "
                    "model's structure, or a prefix."
                )
            labels[path] = given[root]
        return labels

    def _call(self, params: PyTree) -> dict[KeyPath, Any]:
        assert callable(self.source)
        given = leaves(self.source(params))
        for path, label in given.items():
            if isinstance(label, jax.Array):
                raise ValueError(
                    f"The {self.argument} function returned an array for "
                    f"{quoted(path)}. It may look at shapes, but not at values, and "
                    "must return Python values."
                )
        return given


def as_labels(labels: Any) -> Labels:
    if isinstance(labels, Labels):
        return labels
    entries = leaves(labels)
    is_tree = entries and all(
        isinstance(x, str | int | enum.Enum) for x in entries.values()
    )
    is_function = callable(labels) and not is_tree
    return Labels(labels if is_function else tuple(entries.items()), "`param_labels`")
