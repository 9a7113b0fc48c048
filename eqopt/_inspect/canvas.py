"""What the plots share. matplotlib is optional, so it is imported only to draw."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LONGEST = 40


def panels(n: int) -> tuple["Figure", list["Axes"]]:
    """A figure of pyplot's, so that a notebook and `plt.show()` show it."""
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'Plots need matplotlib. Install it with `pip install "eqopt[plot]"`.',
            name=error.name,
        ) from error
    columns = 2 if n == 4 else min(n, 3)
    rows = math.ceil(n / columns)
    figure = pyplot.figure(figsize=(4.8 * columns, 3.3 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(n)]


def colours(n: int) -> np.ndarray:
    """From dark to light, for things that have an order."""
    from matplotlib import colormaps

    return colormaps["viridis"](np.linspace(0, 0.9, n))


def literal(text: str) -> str:
    """A user's text as a short label, in which matplotlib finds no formula."""
    text = "".join(x if x.isprintable() else " " for x in text)
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2 - 2]}...{text[-_LONGEST // 2 + 1 :]}"
    return text.replace("$", r"\$")


def legend(
    axes: "Axes", lines: Mapping[str, Any], title: str = "", is_outside: bool = False
) -> None:
    place: Any = dict(loc="upper left", bbox_to_anchor=(1, 1)) if is_outside else {}
    box = axes.legend(
        list(lines.values()),
        ["-"] * len(lines),  # since a label that starts with `_` would be dropped
        title=literal(title),
        fontsize="small",
        title_fontsize="small",
        **{"loc": "best"} | place,  # said aloud, or a long history gets a warning
    )
    for text, name in zip(box.get_texts(), lines, strict=True):
        text.set_text(literal(name))


def smoothed(values: np.ndarray) -> np.ndarray:
    """The mean of the finite values around each, over a fiftieth of the run."""
    values = np.asarray(values, float)
    # A third of the way to the start at most, where a loss falls fastest.
    steps = np.arange(len(values))
    reach = np.minimum(steps // 3, len(values) // 100)
    is_finite = np.isfinite(values)
    ends = np.stack([steps - reach, np.minimum(steps + reach + 1, len(values))], 1)

    def sums(x: np.ndarray) -> np.ndarray:  # not by `cumsum`, which a spike would spoil
        return np.add.reduceat(np.append(x, 0), ends.ravel())[::2]

    totals, counts = sums(np.where(is_finite, values, 0)), sums(is_finite * 1.0)
    return np.where(is_finite, totals / np.maximum(counts, 1), np.nan)


def set_scale(axes: "Axes", values: np.ndarray, usual: float = math.inf) -> None:
    """A log axis if `values` span decades. It ends at 100 times `usual` at most."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return
    low, high = finite.min(), finite.max()
    is_cut = high > 100 * abs(usual) > 0
    if is_cut:
        high = finite[finite <= 100 * abs(usual)].max()
    positive = finite[finite > 0]
    if low >= 0 and positive.size and high > 10 * (least := positive.min()):
        axes.set_yscale("log", nonpositive="mask")
        low, margin = least, (high / least) ** 0.05
        limits = low / margin, high * margin
    else:
        margin = 0.05 * (high - low) or 0.05 * abs(high) or 1
        limits = low - margin, high + margin
    if is_cut:
        axes.set_ylim(*limits)
