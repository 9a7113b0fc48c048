"""What a sweep has found, as numbers and as text."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from .grid import is_number, label
from .picture import picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS = 20


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The result of `sweep`. It prints as a table of the runs, with the best first.

    Attributes:
        best: Each name of the grid, with its value in the run with the lowest score.
        optimizer: The optimizer of that run.
        grid: The values that were tried for each name.
        scores: An array with an axis for each name, in the order of `grid`. The score
            of a run that diverged is `inf`.
        losses: The training losses, with those axes and then one for the steps.
        validation: The results of `validate`, as a tree of arrays with those axes.
            They are NaN for a run that diverged in training.
    """

    best: dict[str, Any]
    optimizer: Any
    grid: dict[str, list[Any]]
    scores: np.ndarray
    losses: np.ndarray
    validation: Any

    def plot(self) -> "Figure":
        """The score against each name, and the runs' losses. It needs matplotlib."""
        return picture(self.grid, self.scores, self.losses)

    def __repr__(self) -> str:
        order = np.argsort(self.scores, axis=None, kind="stable")
        rows = [[*self.grid, "score"]]
        for i in order[:_MOST_ROWS]:
            point = np.unravel_index(i, self.scores.shape)
            values = [xs[j] for xs, j in zip(self.grid.values(), point, strict=True)]
            score = self.scores[point]
            rows.append(
                [*map(label, values), f"{score:.5g}".replace("inf", "diverged")]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        lost = np.isinf(self.scores).sum()
        title = f"Sweep: {order.size} runs of {self.losses.shape[-1]} steps"
        title += f", of which {lost} diverged" if lost else ""
        more = [f"and {order.size - _MOST_ROWS} more"] * (order.size > _MOST_ROWS)
        return "\n".join([title, *lines, *more, *edges(self).values()])


def edges(found: Sweep) -> dict[str, str]:
    """What to say of each name for which a better value may lie outside the grid."""
    said = {}
    for axis, (name, values) in enumerate(found.grid.items()):
        best, numbers = found.best[name], [x for x in values if is_number(x)]
        if not is_number(best) or best == 0:  # below which no hyperparameter goes
            continue
        lowest = np.moveaxis(found.scores, axis, 0).reshape(len(values), -1).min(1)
        is_best = lowest == lowest.min()
        tied = {x for x, y in zip(values, is_best, strict=True) if y and is_number(x)}
        is_low, is_high = best == min(numbers), best == max(numbers)
        if len(tied) == 1 and is_low != is_high:
            end, way = ("smallest", "smaller") if is_low else ("largest", "larger")
            said[name] = (
                f"The best `{name}`, {label(best)}, is on the edge of the grid: it is "
                f"the {end} that was tried. Try {way} values too."
            )
    return said
