"""The picture of a history: a panel for each kind of thing that it holds."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from .._typing import checked
from .canvas import legend, literal, panels, set_scale, smoothed

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
else:
    Figure = Any  # for `checked`

_Columns: TypeAlias = dict[str, np.ndarray]

_MOST_LINES = 10  # as many as there are colours
_MOST_LABELS = 16
_MOST_STEPS = 1000  # in an image
_MOST_VALIDATIONS = 6
_MONITORED = {"grad_norm": "gradient", "update_norm": "update", "weight_norm": "weight"}


def _columns(name: str, tree: Any, rows: slice = slice(None)) -> _Columns:
    """The real numbers in `tree`, with a name for each element of a row."""
    found = {}
    for path, x in jax.tree.leaves_with_path(tree):
        x, full = np.asarray(x), jax.tree_util.keystr(path, simple=True, separator=".")
        is_real = x.dtype.kind in "biu" or jnp.issubdtype(x.dtype, jnp.floating)
        if not is_real or not x.size or not x.ndim:
            continue
        full, x = " ".join(filter(None, (name, full))), x[rows].astype(float)
        if x[0].size > _MOST_LINES and path:  # such as predictions
            continue
        for index in np.ndindex(x.shape[1:]):
            found[f"{full}{list(index) or ''}"] = x[:, *index]
    return found


def _lines(title: str, steps: np.ndarray, columns: _Columns, axes: "Axes") -> None:
    style = ".-" if len(steps) <= 50 else "-"
    shown = dict(list(columns.items())[:_MOST_LINES])
    lines = {name: axes.plot(steps, x, style, lw=1)[0] for name, x in shown.items()}
    if len(lines) > 1:
        legend(axes, lines)
    if title != "learning rate":  # whose warm-up and decay are plainer without logs
        set_scale(axes, np.array([*shown.values()]))
    axes.set_title(literal(title))


def _loss(
    steps: np.ndarray,
    loss: np.ndarray,
    validation: tuple[np.ndarray, np.ndarray] | None,
    axes: "Axes",
) -> None:
    axes.plot(steps, loss, c="C0", lw=0.5, alpha=0.3)
    style = ".-" if len(steps) <= 50 else "-"
    lines = {"training": axes.plot(steps, smoothed(loss), style, c="C0")[0]}
    if validation is not None:
        lines["validation"] = axes.plot(*validation, "o-", c="C1", ms=3)[0]
    if len(lost := steps[~np.isfinite(loss)]):
        top = axes.get_xaxis_transform()
        crosses = axes.plot(lost, np.full(len(lost), 0.97), "x", c="C3", transform=top)
        lines["inf or NaN"] = crosses[0]
    if len(lines) > 1:
        legend(axes, lines)
    set_scale(axes, loss if validation is None else np.append(loss, validation[1]))
    axes.set_title("loss")


def _skipped(steps: np.ndarray, total: np.ndarray, axes: "Axes") -> None:
    axes.step(steps, total, where="post", c="C3")
    axes.locator_params(axis="y", integer=True)
    axes.set(title="skipped steps, in all", ylim=np.array([-0.05, 1.05]) * total.max())


def _by_layer(title: str, steps: np.ndarray, columns: _Columns, axes: "Axes") -> None:
    """An image with a row for each leaf, or for each layer of a stacked leaf."""
    from matplotlib.colors import LogNorm

    # With the numbers padded, so that layer 2 comes before layer 10.
    names = sorted(columns, key=lambda x: re.sub(r"\d+", lambda n: n[0].zfill(9), x))
    every = -(-len(steps) // _MOST_STEPS)
    image = np.ma.masked_invalid([columns[name][::every] for name in names])
    image = np.ma.masked_less_equal(image, 0)
    norm = LogNorm(1, 10)
    if image.count():  # a few steps, such as a cooldown's last, would take the range
        low, high = np.quantile(image.compressed(), [0.01, 0.999])
        norm = LogNorm(low, high)
    extent = steps[0] - 0.5, steps[-1] + 0.5, len(columns) - 0.5, -0.5
    drawn = axes.imshow(
        image, norm=norm, aspect="auto", interpolation="nearest", extent=extent
    )
    axes.figure.colorbar(drawn)
    ticks = range(0, len(columns), -(-len(columns) // _MOST_LABELS))
    axes.set_yticks(ticks, [literal(names[i]) for i in ticks], fontsize="x-small")
    axes.set_title(title)


def _steps(history: Mapping[str, Any]) -> np.ndarray:
    """Without the rows that `run` repeats after an early end."""
    if "loss" not in history or np.ndim(history["loss"]) == 0:
        raise ValueError(
            "`history` must be the third result of `fit` or `run`, with a row for each "
            f"step under `loss`, but has the keys {list(history)}."
        )
    if len(shape := np.shape(history["loss"])) > 1:
        raise ValueError(
            f"`history` holds several runs: its `loss` has shape {shape}. Plot one, as "
            "in `plot(jax.tree.map(lambda x: x[0], history))`."
        )
    if shape == (0,):
        raise ValueError("`history` has no steps.")
    steps = np.asarray(history.get("step", np.arange(len(history["loss"])) + 1))
    return steps[: np.flatnonzero(steps != steps[-1]).max(initial=-1) + 2]


def _drawings(
    history: Mapping[str, Any], steps: np.ndarray
) -> list[Callable[..., None]]:
    def matching(pattern: str) -> _Columns:
        """Named by the pattern's group, if it has one."""
        found: _Columns = {}
        for key, x in history.items():
            if match := re.fullmatch(pattern, key, re.DOTALL):
                name = match[match.lastindex or 0]
                found |= _columns(name, np.asarray(x), slice(len(steps)))
        return found

    loss, found = matching("loss")["loss"], []
    checks = np.asarray(history.get("validation_step", ()))
    validation = _columns("validation", history.get("validation"))
    # A lone number may be an accuracy, so it shares an axis only if it is of that size.
    beside = validation.get("validation loss", validation.get("validation"))
    if beside is not None and "validation" in validation and not _is_like(beside, loss):
        beside = None
    pair = None if beside is None else (checks, beside)
    found.append(functools.partial(_loss, steps, loss, pair))
    others = [(name, x) for name, x in validation.items() if x is not beside]
    if len(others) > _MOST_VALIDATIONS:
        found.append(functools.partial(_lines, "validation", checks, dict(others)))
    else:
        found += [functools.partial(_lines, k, checks, {k: x}) for k, x in others]
    for title, pattern in (
        ("each loss", "losses"),
        ("learning rate", "(?:effective_)?learning_rate.*"),
        ("factor on the updates", "(?:plateau_scale|step_size).*"),
        ("gradient norm", "grad_norm.*"),
        ("loss scale", "loss_scale.*"),
    ):
        if columns := matching(pattern):
            found.append(functools.partial(_lines, title, steps, columns))
    if (skipped := matching("skipped").get("skipped")) is not None and skipped.any():
        found.append(functools.partial(_skipped, steps, skipped))
    for key, word in _MONITORED.items():
        if columns := matching(f"monitor/{key}/?(.*)"):
            title = f"{word} norm by layer"
            found.append(functools.partial(_by_layer, title, steps, columns))
    return found


def _is_like(values: np.ndarray, loss: np.ndarray) -> bool:
    """Whether the training loss would still be readable on an axis with `values`."""
    values, loss = values[np.isfinite(values)], loss[np.isfinite(loss)]
    if not values.size or not loss.size:
        return True
    low, high = loss.min(), loss.max()
    return bool(low - abs(low) <= np.median(values) <= high + abs(high))


@checked
def plot(history: Mapping[str, Any]) -> "Figure":
    """Plot a history from `fit` or `run`. It needs matplotlib, the extra `eqopt[plot]`.

    The panels are the loss, the results of `validate`, the learning rate, the gradient
    norm, the loss scale, the skipped steps and `Monitor`'s norms by layer, as far as
    the history has them. To record the gradient norm, put a `ClipByGlobalNorm` in the
    optimizer.

    Returns:
        A pyplot figure. Call its `savefig`, or `plt.show()`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> *_, history = eqopt.run(jnp.square, jnp.ones(()), eqopt.SGD(0.1), steps=50)
        >>> figure = eqopt.plot(history)
        >>> [axes.get_title() for axes in figure.axes]
        ['loss', 'learning rate']
        >>> figure.savefig("history.png")
    """
    steps = _steps(history)
    drawings = _drawings(history, steps)
    figure, all_axes = panels(len(drawings))
    margin = max(0.02 * (steps[-1] - steps[0]), 0.5)
    for draw, axes in zip(drawings, all_axes, strict=True):
        draw(axes)
        axes.set(xlabel="step", xlim=(steps[0] - margin, steps[-1] + margin))
        axes.locator_params(axis="x", integer=True, nbins=5)
    return figure
