"""How a user overrules the way in which a leaf is read as matrices."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import equinox as eqx

from .._fields.checked import AbstractChecked, Size
from .._numerics.trees import quoted
from .._typing import KeyPath, PyTree
from .layout import Axes, Layout, natural_layouts
from .masks import AbstractSelector, as_mask, chosen


class View(AbstractChecked):
    """How to read a weight as matrices, for the `views` of a matrix optimizer.

    With no axes named, the weight is read as its layer lays it out. With one side
    named, the other side takes the remaining axes. With both, the remaining axes count
    separate matrices, as the leading axes of stacked Equinox layers always do.

    The gates of a `GRUCell` or an `LSTMCell` lie in one weight, and are read as one
    matrix. `View(split=3)` and `View(split=4)` take them apart.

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
    """Declare the field `views`, by which users overrule how leaves are read."""
    return eqx.field(default=(), static=True, converter=_as_views)


def _overridden(layout: Layout, view: View, path: KeyPath) -> Layout:
    shape, stacked = layout.shape, layout.stacked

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
        layout = dataclasses.replace(
            layout,
            out_axes=rows,
            in_axes=columns,
            kernel=1,
            stacked=min(stacked, *rows, *columns),
        )
    if shape[layout.out_axes[0]] % view.split:
        raise misfit(f"its rows cannot be cut into {view.split} equal parts")
    return dataclasses.replace(layout, kind="matrix", split=view.split)


def layouts(views: Views, params: PyTree, model: PyTree) -> dict[KeyPath, Layout]:
    """The layout of each leaf, but for empty ones and those whose view is `None`.

    A `View` passes over vectors, so that its selector may pick a whole layer.
    """
    given = {p: view for mask, view in reversed(views) for p in chosen(mask, model)}
    found = natural_layouts(params, model)
    for path in [path for path in found if path in given]:
        if (view := given[path]) is None:
            del found[path]
        elif found[path].kind != "vector":
            found[path] = _overridden(found[path], view, path)
    return found
