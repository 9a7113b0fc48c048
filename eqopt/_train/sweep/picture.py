"""The picture of a sweep: the score against each name, and the runs' losses."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..._inspect.canvas import colours, legend, literal, panels, set_scale, smoothed
from .grid import Grid, is_number, label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def _places(axes: "Axes", values: list[Any]) -> np.ndarray:
    """Where the values lie on the x axis, which is set up to suit them."""
    if all(map(is_number, values)) and len(set(values)) > 4:
        places = np.array(values, float)
        gaps = np.diff(np.unique(places))
        if gaps.max() < 2 * gaps.min():
            return places
        if places.min() > 0 and gaps[-1] > gaps[0]:
            axes.set_xscale("log")
            return places
    # Few values, or such as [0, 1e-4, 1e-3] and [0.9, 0.99, 0.999], are spaced evenly.
    places = np.arange(len(values))
    if all(map(is_number, values)):
        places = np.argsort(np.argsort(values))
    labels = [literal(label(x)) for x in values]
    slant: Any = dict(rotation=20, ha="right") if len("".join(labels)) > 40 else {}
    axes.set_xticks(places, labels, **slant)
    return places


def _scores(
    axes: "Axes", name: str, values: list[Any], scores: np.ndarray
) -> dict[str, Any]:
    """Draw a row of `scores` above each of `values`. Returns the legend's entries."""
    places = _places(axes, values)
    order = np.argsort(places)
    x, scores = places[order], scores[order]
    lowest, is_lost = scores.min(1), np.isinf(scores)
    shown = {}
    if scores.shape[1] > 1:
        dots = axes.plot(np.repeat(x, scores.shape[1]), scores.ravel(), ".", c="0.7")
        shown["each run"] = dots[0]
    axes.plot(x, lowest, "o-", c="C0", ms=4)
    shown["best"] = axes.plot(x[lowest.argmin()], lowest.min(), "*", c="C1", ms=13)[0]
    if is_lost.any():
        lost, top = x[is_lost.any(1)], axes.get_xaxis_transform()
        crosses = axes.plot(lost, np.full(len(lost), 0.97), "x", c="C3", transform=top)
        shown["diverged"] = crosses[0]
    finite = scores[~is_lost]
    # A run that blew up without overflowing would flatten all the others.
    set_scale(axes, finite, np.quantile(finite, 0.5, method="higher"))
    axes.set(xlabel=literal(name), ylabel="score")
    return shown


def _losses(axes: "Axes", grid: Grid, scores: np.ndarray, losses: np.ndarray) -> None:
    """The runs along the name with the most values, with the others at their best."""
    point: list[Any] = list(np.unravel_index(scores.argmin(), scores.shape))
    axis = int(np.argmax(scores.shape))
    best, point[axis] = int(point[axis]), slice(None)
    name, values = list(grid.items())[axis]
    curves = np.array([smoothed(x) for x in losses[tuple(point)]])
    steps, shown = np.arange(curves.shape[1]) + 1, {}
    for i, (curve, colour) in enumerate(zip(curves, colours(len(values)), strict=True)):
        style: Any = dict(c="C1", lw=2, zorder=3) if i == best else dict(c=colour, lw=1)
        (line,) = axes.plot(steps, curve, **style)
        if i == best or i % -(-len(values) // 8) == 0:
            shown[label(values[i]) + " (best)" * (i == best)] = line
    set_scale(axes, curves, curves[best, 0])
    axes.set(xlabel="step", ylabel="training loss")
    legend(axes, shown, name, is_outside=True)


def picture(grid: Grid, scores: np.ndarray, losses: np.ndarray) -> "Figure":
    names = [name for name, values in grid.items() if len(values) > 1]
    figure, (*each, last) = panels(len(names) + 1)
    for axes, name in zip(each, names, strict=True):
        rows = np.moveaxis(scores, list(grid).index(name), 0)
        shown = _scores(axes, name, grid[name], rows.reshape(len(rows), -1))
        if axes is each[0]:
            legend(axes, shown)
    _losses(last, grid, scores, losses)
    return figure
