"""The one way to see a leaf as a batch of `(out, in)` matrices."""

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array

from .._typing import KeyPath, PyTree
from . import layers
from .fields import AbstractChecked, Size
from .masks import AbstractSelector, as_mask, chosen
from .optimizer import AbstractSingleStream
from .trees import leaves, quoted

State = TypeVar("State")
Axes: TypeAlias = tuple[int, ...]


class View(AbstractChecked):
    """How to read a weight as matrices, for the `views` of a matrix optimizer.

    With no axes named, the weight is read as its layer lays it out. With one side
    named, the other side takes the remaining axes. With both, the remaining axes count
    separate matrices, as the leading axes of stacked Equinox layers always do.

    Args:
        out_axes: The axis or axes that count outputs, and become the rows.
        in_axes: Those that count inputs, and become the columns.
        split: Cut the rows into this many equal matrices, as for a fused QKV.

    Examples:
        >>> import eqopt
        >>> from eqopt import View, select
        >>> flax = eqopt.Muon(0.02, views={select.path("*.kernel"): View(out_axes=-1)})
        >>> fused = eqopt.Muon(0.02, views={select.path("*.qkv"): View(split=3)})
    """

    out_axes: int | Axes | None = eqx.field(default=None, static=True)
    in_axes: int | Axes | None = eqx.field(default=None, static=True)
    split: Size = eqx.field(default=1, static=True)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the matrices lie in one leaf. A vector is a matrix of one column.

    Attributes:
        kernel: The number of positions in a convolution's kernel.
    """

    shape: tuple[int, ...]
    out_axes: Axes
    in_axes: Axes
    kind: Literal["matrix", "embedding", "vector"] = "matrix"
    split: int = 1
    kernel: int = 1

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
        return math.prod(self.shape) // (self.rows * self.columns)

    def to_matrices(self, x: Array) -> Array:
        """An array of the leaf's shape as `(count, rows, columns)`."""
        return x.transpose(self._order).reshape(self.count, self.rows, self.columns)

    def from_matrices(self, x: Array) -> Array:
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


Views: TypeAlias = Any
"""A dict, or pairs, from a selector to a `View` or `None`. The first match wins."""


def _as_views(views: Views) -> tuple[tuple[AbstractSelector, View | None], ...]:
    pairs = list(views.items()) if isinstance(views, Mapping) else views
    is_valid = isinstance(pairs, Sequence) and all(
        type(pair) in (tuple, list)
        and len(pair) == 2
        and isinstance(pair[1], View | None)
        for pair in pairs
    )
    if not is_valid:
        raise TypeError(
            "`views` maps selectors to a `View`, or to None for what is not a matrix, "
            "as in `views={select.path('head'): None}`."
        )
    return tuple((as_mask(mask), view) for mask, view in pairs)


def views_field() -> Any:
    return eqx.field(default=(), static=True, converter=_as_views)


def _natural(
    shape: tuple[int, ...], layer: Any, stacked: int, is_matrix: bool
) -> Layout:
    """A leaf as its layer, if it has one, lays it out."""
    own = tuple(range(stacked, len(shape)))
    if not is_matrix or isinstance(layer, eqx.nn.LayerNorm | eqx.nn.RMSNorm):
        return Layout(shape, own, (), "vector")
    if isinstance(layer, eqx.nn.Conv | eqx.nn.ConvTranspose):
        return Layout(shape, own[:1], own[1:], kernel=math.prod(shape[stacked + 2 :]))
    kind = "embedding" if isinstance(layer, eqx.nn.Embedding) else "matrix"
    return Layout(shape, own[-2:-1], own[-1:], kind)


def _overridden(layout: Layout, view: View, stacked: int, path: KeyPath) -> Layout:
    shape = layout.shape

    def misfit(problem: str) -> ValueError:
        return ValueError(
            f"{view} does not fit {quoted(path)}, of shape {shape}: {problem}. Change "
            "the view, or narrow its selector."
        )

    def named(axes: int | Axes | None) -> Axes:
        axes = (axes,) if isinstance(axes, int) else axes or ()
        if not all(-len(shape) <= axis < len(shape) for axis in axes):
            raise misfit("an axis is out of range")
        return tuple(axis % len(shape) for axis in axes)

    rows, columns = named(view.out_axes), named(view.in_axes)
    if rows or columns:
        rest = tuple(a for a in range(stacked, len(shape)) if a not in rows + columns)
        rows, columns = rows or rest, columns or rest
        if not rows or not columns or len({*rows, *columns}) < len(rows + columns):
            raise misfit("rows and columns each need axes of their own")
        layout = Layout(shape, rows, columns)
    if shape[layout.out_axes[0]] % view.split:
        raise misfit(f"its rows cannot be cut into {view.split} equal parts")
    return dataclasses.replace(layout, kind="matrix", split=view.split)


def layouts(views: Views, params: PyTree, model: PyTree) -> dict[KeyPath, Layout]:
    """The layout of each leaf, but for empty ones and those whose view is `None`.

    A `View` passes over vectors, so that its selector may pick a whole layer.
    """
    owners, matrices = layers.owners(model), layers.matrices(model)
    given = {p: view for mask, view in reversed(views) for p in chosen(mask, model)}
    found = {}
    for path, weight in leaves(params).items():
        view = given.get(path)
        if 0 in weight.shape or (view is None and path in given):
            continue
        layer, stacked = owners.get(path, (None, 0))
        layout = _natural(weight.shape, layer, stacked, path in matrices)
        if view is not None and layout.kind != "vector":
            layout = _overridden(layout, view, stacked, path)
        found[path] = layout
    return found


def of_kind(found: dict[KeyPath, Layout], *kinds: str) -> dict[KeyPath, Layout]:
    return {path: layout for path, layout in found.items() if layout.kind in kinds}


class AbstractViewing(AbstractSingleStream[State]):
    """An optimizer that reads leaves as matrices."""

    views: eqx.AbstractVar[Views]

    @abc.abstractmethod
    def _views(self, params: PyTree, model: PyTree) -> dict[KeyPath, Layout]:
        """The leaves of `params` that it reads so, each with its layout."""
