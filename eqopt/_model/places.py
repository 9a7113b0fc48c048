"""What one array is in its model, and what its name and its shape say about that."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from .._numerics.trees import dotted
from .._typing import KeyPath

Axes: TypeAlias = tuple[int, ...]
Kind: TypeAlias = Literal["matrix", "embedding", "vector", "unknown"]
Source: TypeAlias = Literal["layer", "name", "shape", "trace", "View"]

# Flax and Haliax keep each array in a box of their own, which has no name to go by.
_BOXES = {
    "flax": {"Variable", "VariableState", "AxisMetadata"},
    "haliax": {"NamedArray"},
}


class Place(NamedTuple):
    """What one array is. Its axes are numbered as the model stores it.

    Attributes:
        source: What the reading comes from.
        stack: The axes that count layers, experts or the members of an ensemble.
        out_axes: A matrix's outputs, an embedding's entries, or all of a vector.
        in_axes: A matrix's inputs, or the width of an embedding.
        window: Those of the inputs that count positions in a convolution's kernel.
        is_head: Whether it is a matrix whose result meets no other matrix.
    """

    kind: Kind
    source: Source
    stack: Axes
    out_axes: Axes
    in_axes: Axes = ()
    window: Axes = ()
    is_head: bool = False

    @property
    def stacked(self) -> int:
        """How many leading axes count layers."""
        return sum(axis == i for i, axis in enumerate(self.stack))

    def transposed(self, order: Axes) -> "Place":
        """That of the array with its axes in this order."""
        names = "stack", "out_axes", "in_axes", "window"
        axes = self.stack, self.out_axes, self.in_axes, self.window
        moved: list[Any] = [tuple(map(order.index, x)) for x in axes]
        return self._replace(**dict(zip(names, moved, strict=True)))


def others(ndim: int, *taken: Axes) -> Axes:
    """The axes of an array that are not among these."""
    return tuple(i for i in range(ndim) if not any(i in axes for axes in taken))


def is_from(library: str, node: Any, *names: str) -> bool:
    """Whether `node` is an instance of one of a library's classes, given by name.

    eqopt depends on none of the libraries whose models it reads.
    """
    return not _classes(type(node), library).isdisjoint(names)


@functools.lru_cache(1024)
def _classes(cls: type, library: str) -> frozenset[str]:
    own = (x for x in cls.__mro__ if x.__module__.partition(".")[0] == library)
    return frozenset(x.__name__ for x in own)


def unboxed(path: KeyPath, nodes: Mapping[KeyPath, Any]) -> KeyPath:
    """The path of the field that holds a leaf, which may be in a box."""
    while path and any(is_from(x, nodes[path[:-1]], *_BOXES[x]) for x in _BOXES):
        path = path[:-1]
    return path


def by_shape(shape: tuple[int, ...], stack: Axes) -> Place:
    """A bare array: Equinox's `(out, in)` if it has two axes of its own."""
    own = others(len(shape), stack)
    if sum(shape[axis] > 1 for axis in own) < 2:
        return Place("vector", "shape", stack, own)
    kind = "matrix" if len(own) == 2 else "unknown"
    return Place(kind, "shape", stack, own[-2:-1], own[-1:])


def by_name(path: KeyPath, nodes: Mapping[KeyPath, Any], stack: Axes) -> Place | None:
    """The reading that Flax's names or Haliax's layers give a leaf, if any."""
    field, shape = unboxed(path, nodes), nodes[path].shape
    name, own = dotted(field[-1:]), others(len(shape), stack)
    holder = nodes[field[:-1]]
    is_norm = is_from("haliax", holder, "LayerNormBase", "LayerNorm", "RmsNorm")
    if name in ("bias", "scale") or is_norm:
        return Place("vector", "name", stack, own)
    is_table = name == "embedding" or is_from("haliax", holder, "Embedding")
    if is_table and len(own) >= 2:
        return Place("embedding", "name", stack, own[-2:-1], own[-1:])
    if name == "kernel" and len(own) == 2:
        return Place("matrix", "name", stack, own[1:], own[:1])
    if is_from("haliax", nodes[field], "NamedArray"):  # whose axes come in any order
        plain = by_shape(shape, stack)
        return plain._replace(kind="unknown") if plain.kind == "matrix" else None
    return None
