"""The one way to see a leaf as a batch of `(out, in)` matrices."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array

from .._numerics.trees import leaves
from .._typing import KeyPath, PyTree
from .layers import Reading, as_reading
from .places import Axes, Kind, Place, Source


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the matrices lie in one leaf. A vector is a matrix of one column.

    Attributes:
        shape: The parameter's shape.
        out_axes: The axes that count outputs, and become the rows.
        in_axes: The axes that count inputs, and become the columns.
        kind: `"matrix"`, `"embedding"`, `"vector"`, which a scalar is too, or
            `"unknown"`, which a stage that has `views` never meets.
        split: Into how many equal matrices the rows are cut.
        kernel: The number of positions in a convolution's kernel.
        stacked: How many leading axes count stacked layers.
        source: Where the layout comes from: `"layer"`, `"name"`, `"trace"`, `"View"`,
            or the mere `"shape"`.
        is_head: Whether the trace has shown that it is an output head.
        shares: If the rows are cut into unequal matrices, their proportions. Only
            `totals`, `means` and `parts` take those apart.
    """

    shape: tuple[int, ...]
    out_axes: Axes
    in_axes: Axes
    kind: Kind = "matrix"
    split: int = 1
    kernel: int = 1
    stacked: int = 0
    source: Source = "shape"
    is_head: bool = False
    shares: tuple[int, ...] = ()

    @property
    def in_layer(self) -> bool:
        """Whether the leaf is read as the layer of Equinox's that it belongs to."""
        return self.source == "layer"

    def _sizes(self, axes: Axes) -> list[int]:
        return [self.shape[axis] for axis in axes]

    @property
    def _order(self) -> Axes:
        own = self.out_axes + self.in_axes
        return (*(axis for axis in range(len(self.shape)) if axis not in own), *own)

    @property
    def rows(self) -> int:
        return math.prod(self._sizes(self.out_axes)) // self.split

    @property
    def columns(self) -> int:
        return math.prod(self._sizes(self.in_axes))

    @property
    def count(self) -> int:
        """The number of matrices."""
        return math.prod(self.shape) // (self.rows * self.columns)

    @property
    def stack(self) -> tuple[int, ...]:
        """The sizes of the axes that count layers."""
        return self.shape[: self.stacked]

    def one_layer(self) -> "Layout":
        """The layout that each layer of the stack would have alone."""
        n = self.stacked
        out_axes, in_axes = (
            tuple(axis - n for axis in axes) for axes in (self.out_axes, self.in_axes)
        )
        return dataclasses.replace(
            self, shape=self.shape[n:], out_axes=out_axes, in_axes=in_axes, stacked=0
        )

    def parts(self) -> list["Layout"]:
        """The layouts of the arrays that `cut` gives, each of equal matrices."""
        if not self.shares:
            return [self]
        axis = self.out_axes[0]
        unit = self.shape[axis] // sum(self.shares)
        shapes = (
            (*self.shape[:axis], n * unit, *self.shape[axis + 1 :]) for n in self.shares
        )
        return [dataclasses.replace(self, shape=x, shares=()) for x in shapes]

    def cut(self, x: Array) -> list[Array]:
        """An array of the leaf's shape, as one for each of `parts`."""
        return self._cut(x, self.shares) if self.shares else [x]

    def joined(self, parts: Sequence[Array]) -> Array:
        """The inverse of `cut`."""
        return jnp.concatenate(parts, self.out_axes[0]) if self.shares else parts[0]

    def _cut(self, x: Array, shares: tuple[int, ...]) -> list[Array]:
        axis, sharding = self.out_axes[0], jax.typeof(x).sharding
        if sharding.mesh.explicit_axes:  # the cuts need not fall between devices
            spec = (None if i == axis else s for i, s in enumerate(sharding.spec))
            x = jax.sharding.reshard(x, sharding.update(spec=PartitionSpec(*spec)))
        unit = x.shape[axis] // sum(shares)
        return jnp.split(x, unit * np.cumsum(shares[:-1]), axis)

    def to_matrices(self, x: Array) -> Array:
        """An array of the leaf's shape as `(count, rows, columns)`."""
        return x.transpose(self._order).reshape(self.count, self.rows, self.columns)

    def from_matrices(self, x: Array) -> Array:
        """The inverse of `to_matrices`."""
        return x.reshape(self._sizes(self._order)).transpose(np.argsort(self._order))

    def row_means(self, x: Array) -> Array:
        """The mean of each row, shaped to broadcast against `x`."""
        return x.mean(self.in_axes, keepdims=True)

    def totals(self, x: Array) -> Array:
        """The sum of each matrix, shaped to broadcast against `x`."""
        return self._of_matrices(jnp.sum, x)

    def means(self, x: Array) -> Array:
        """The mean of each matrix, likewise."""
        return self._of_matrices(jnp.mean, x)

    def _of_matrices(self, reduce: Callable[..., Array], x: Array) -> Array:
        if self.split == 1 and not self.shares:
            return reduce(x, self.out_axes + self.in_axes, keepdims=True)
        axis = self.out_axes[0]
        rows = reduce(x, self.out_axes[1:] + self.in_axes, keepdims=True)
        parts = self._cut(rows, self.shares or (1,) * self.split)
        whole = (
            jnp.broadcast_to(reduce(p, axis, keepdims=True), p.shape) for p in parts
        )
        return jnp.concatenate([*whole], axis)

    def __str__(self) -> str:
        if self.kind == "unknown":
            return self.kind
        rows = "+".join(str(part.rows) for part in self.parts())
        rows = f"({rows})" if self.shares else rows
        size = rows if self.kind == "vector" else f"{rows}x{self.columns}"
        kind, count = "head" if self.is_head else self.kind, self.count
        if count == 1:
            return f"{kind} of {size}"
        return f"{count} {'matrices' if kind == 'matrix' else f'{kind}s'} of {size}"


def by_layer(fn: Callable[..., Any], layout: Layout | None) -> Callable[..., Any]:
    """`fn`, run on each layer of a stack apart. Use it around any norm or mean."""
    for _ in () if layout is None else layout.stack:
        fn = jax.vmap(fn)
    return fn


def layout_of(path: KeyPath, shape: tuple[int, ...], reading: Reading) -> Layout:
    """That of one leaf, which the stages see in this shape."""
    every = tuple(range(len(shape)))
    place = reading.seen_places.get(path) or Place("vector", "shape", (), every)
    return Layout(
        shape,
        place.out_axes,
        place.in_axes,
        place.kind,
        kernel=math.prod(shape[axis] for axis in place.window),
        stacked=place.stacked,
        source=place.source,
        is_head=place.is_head,
    )


def natural_layouts(params: PyTree, model: PyTree) -> dict[KeyPath, Layout]:
    """Each leaf that is not empty, as the model's reading lays it out."""
    reading, weights = as_reading(model), leaves(params).items()
    return {path: layout_of(path, w.shape, reading) for path, w in weights if w.size}
