"""The one way to see a leaf as a batch of `(out, in)` matrices."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike

from .._numerics.trees import leaves
from .._typing import KeyPath, PyTree
from .layers import as_reading

Axes: TypeAlias = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the matrices lie in one leaf. A vector is a matrix of one column.

    Attributes:
        shape: The leaf's.
        out_axes: The axes that count outputs, and become the rows.
        in_axes: Those that count inputs, and become the columns.
        kind: `"matrix"`, `"embedding"`, or `"vector"`, which a scalar is too.
        split: Into how many matrices the rows are cut.
        kernel: The number of positions in a convolution's kernel.
        stacked: How many leading axes count stacked layers.
        in_layer: Whether the leaf belongs to one of Equinox's layers.
    """

    shape: tuple[int, ...]
    out_axes: Axes
    in_axes: Axes
    kind: Literal["matrix", "embedding", "vector"] = "matrix"
    split: int = 1
    kernel: int = 1
    stacked: int = 0
    in_layer: bool = False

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
        if self.split == 1:
            return x.sum(self.out_axes + self.in_axes, keepdims=True)
        axis = self.out_axes[0]
        sums = x.sum(self.out_axes[1:] + self.in_axes, keepdims=True)
        sharding = jax.typeof(sums).sharding
        if sharding.mesh.explicit_axes:  # the cuts need not fall between devices
            sums = jax.sharding.reshard(sums, sharding.update(spec=PartitionSpec()))
        parts = jnp.split(sums, self.split, axis)
        whole = [jnp.broadcast_to(p.sum(axis, keepdims=True), p.shape) for p in parts]
        return jnp.concatenate(whole, axis)

    def __str__(self) -> str:
        size = self.rows if self.kind == "vector" else f"{self.rows}x{self.columns}"
        if self.count == 1:
            return f"{self.kind} of {size}"
        plural = "matrices" if self.kind == "matrix" else f"{self.kind}s"
        return f"{self.count} {plural} of {size}"


def by_layer(fn: Callable[..., Any], layout: Layout | None) -> Callable[..., Any]:
    """`fn`, run on each layer of a stack apart. Use it around any norm or mean."""
    for _ in () if layout is None else layout.stack:
        fn = jax.vmap(fn)
    return fn


def lined_up(x: ArrayLike, ndim: int) -> Any:
    """`x` with axes added at its end, to line up with a leaf's leading axes."""
    if not isinstance(x, jax.Array | np.ndarray) or x.ndim == 0:
        return x
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))


def natural_layouts(params: PyTree, model: PyTree) -> dict[KeyPath, Layout]:
    """Each leaf that is not empty, as its layer, if it has one, lays it out."""
    places = as_reading(model).places

    def read(path: KeyPath, shape: tuple[int, ...]) -> Layout:
        layer, stacked, is_matrix = places.get(path, (None, 0, False))
        own = tuple(range(stacked, len(shape)))
        layout = functools.partial(
            Layout, shape, stacked=stacked, in_layer=layer is not None
        )
        if not is_matrix or isinstance(layer, eqx.nn.LayerNorm | eqx.nn.RMSNorm):
            return layout(own, (), "vector")
        if isinstance(layer, eqx.nn.Conv | eqx.nn.ConvTranspose):
            return layout(own[:1], own[1:], kernel=math.prod(shape[stacked + 2 :]))
        kind = "embedding" if isinstance(layer, eqx.nn.Embedding) else "matrix"
        return layout(own[-2:-1], own[-1:], kind)

    return {path: read(path, w.shape) for path, w in leaves(params).items() if w.size}
