"""How a user overrules the way in which a leaf is read as matrices."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import equinox as eqx

from .._fields.checked import AbstractChecked
from .._numerics.trees import dotted, quoted
from .._typing import KeyPath, PyTree
from .layers import TRACE_IT, Reading, as_reading
from .layout import Layout, natural_layouts
from .lining import inverse
from .masks import AbstractSelector, as_mask, chosen
from .places import Axes, others


class View(AbstractChecked):
    """How to read a weight as matrices, for the `views` of a matrix optimizer.

    With no axes named, the weight is read as its layer or the trace lays it out. With
    one side named, the other side takes the remaining axes, apart from those that are
    known to count layers. With both, the remaining axes count separate matrices. Count
    axes from the end, and a view fits a layer whether it is stacked or not.

    The gates of a `GRUCell` or an `LSTMCell` lie in one weight, and are read as one
    matrix. `View(split=3)` and `View(split=4)` take them apart.

    Args:
        out_axes: The axis or axes that count outputs, and become the rows.
        in_axes: The axes that count inputs, and become the columns.
        split: Cut the rows into this many equal matrices, as for a fused QKV, or into
            matrices in these proportions, as for one with fewer keys than queries.

    Examples:
        >>> import eqopt
        >>> from eqopt import View, select
        >>> fused = eqopt.Muon(0.02, views={select.path("*.qkv"): View(split=3)})
        >>> gqa = eqopt.Muon(0.02, views={select.path("*.qkv"): View(split=(8, 2, 2))})
    """

    out_axes: int | Axes | None = eqx.field(default=None, static=True)
    in_axes: int | Axes | None = eqx.field(default=None, static=True)
    split: int | tuple[int, ...] = eqx.field(default=1, static=True)

    def __check_init__(self) -> None:
        sizes = (self.split,) if isinstance(self.split, int) else self.split
        if not sizes or min(sizes) < 1:
            raise ValueError(
                "View: `split` must be at least 1, or a tuple of such numbers, but got "
                f"{self.split}."
            )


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


def _overridden(layout: Layout, view: View, path: KeyPath, reading: Reading) -> Layout:
    """A view names the axes as they are stored, and `layout` as the stages see them."""
    shape, stacked, ndim = layout.shape, layout.stacked, len(layout.shape)
    order = reading.orders.get(path, tuple(range(ndim)))

    def misfit(problem: str, advice: str = "Change the view") -> ValueError:
        stored = tuple(shape[axis] for axis in inverse(order))
        return ValueError(
            f"{view} does not fit {quoted(path)}, of shape {stored}: {problem}. "
            f"{advice}, or narrow its selector."
        )

    rows, columns = (
        (x,) if isinstance(x, int) else x or () for x in (view.out_axes, view.in_axes)
    )
    if not all(-ndim <= axis < ndim for axis in rows + columns):
        raise misfit("an axis is out of range")
    if rows and columns and min(rows + columns) > 0 and max(rows + columns) < ndim - 1:
        raise misfit(
            "it leaves axes over at both ends, as if it were meant for one layer",
            "Count the axes from the end, with negative numbers",
        )
    rows, columns = (tuple(order.index(a % ndim) for a in x) for x in (rows, columns))
    if rows or columns:
        rest = others(ndim, reading.seen_places[path].stack, rows, columns)
        rows, columns = rows or rest, columns or rest
        if not rows or not columns or len({*rows, *columns}) < len(rows + columns):
            raise misfit("rows and columns each need axes of their own")
        layout = dataclasses.replace(
            layout,
            out_axes=rows,
            in_axes=columns,
            kernel=1,
            stacked=min(stacked, *rows, *columns),
            source="View",
        )
    elif layout.kind == "unknown":
        return layout
    elif layout.kind == "vector":
        *_, row, column = layout.out_axes
        layout = dataclasses.replace(layout, out_axes=(row,), in_axes=(column,))

    sizes = (1,) * view.split if isinstance(view.split, int) else view.split
    shares = tuple(size // math.gcd(*sizes) for size in sizes)
    is_equal = len(set(shares)) == 1
    if shape[layout.out_axes[0]] % sum(shares):
        parts = f"{len(shares)} equal parts" if is_equal else f"parts of {sizes}"
        raise misfit(f"its rows cannot be cut into {parts}")
    split, shares = (len(shares), ()) if is_equal else (1, shares)
    return dataclasses.replace(
        layout, kind="matrix", split=split, shares=shares, is_head=False
    )


def _applies(
    mask: AbstractSelector, x: Layout, path: KeyPath, reading: Reading
) -> bool:
    """A view passes over vectors, so that its selector may pick a whole layer.

    But it has the last word on a leaf that it names, if that could be a matrix.
    """
    if x.kind != "vector":
        return True
    may_be_matrix = len(x.out_axes) > 1 and x.source in ("shape", "trace")
    return may_be_matrix and path in mask._roots(reading)


def layouts(views: Views, params: PyTree, model: PyTree) -> dict[KeyPath, Layout]:
    """The layout of each leaf, but for empty ones and those whose view is `None`."""
    reading = as_reading(model)
    given = {p: pair for pair in reversed(views) for p in chosen(pair[0], reading)}
    found = natural_layouts(params, reading)
    for path in [path for path in found if path in given]:
        (mask, view), layout = given[path], found[path]
        if view is None:
            del found[path]
        elif _applies(mask, layout, path, reading):
            found[path] = _overridden(layout, view, path, reading)
    return found


def check_known(found: Mapping[KeyPath, Layout], reader: object) -> None:
    """Refuse the leaves that a stage which needs their matrices could only guess at."""
    unknown = [path for path, x in found.items() if x.kind == "unknown"]
    if not unknown:
        return
    path, layout = unknown[0], found[unknown[0]]
    more = f" ({len(unknown) - 1} more leaves are like it.)" * (len(unknown) > 1)
    view = f"`views={{select.path({dotted(path)!r}): View(out_axes=..., in_axes=...)}}`"
    if layout.source == "trace":
        advice = (
            "The loss uses it in ways that disagree, or that cannot be followed. State "
            f"its axes with {view}, or put `None` in place of the `View`."
        )
    else:
        advice = (
            f"Read them from the loss: {TRACE_IT}. Or state them, with `Stacked` or "
            f"{view}."
        )
    raise ValueError(
        f"{type(reader).__name__} cannot tell which axes of {quoted(path)}, of shape "
        f"{layout.shape}, are inputs, outputs and layers.{more} {advice}"
    )
