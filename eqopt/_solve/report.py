"""The table of parameters in a printed fit."""

import itertools
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax.core
import numpy as np

ROWS = 30


def is_known(x: Any) -> bool:
    """Whether `x` has values to print, and is no tracer or mere shape."""
    return eqx.is_array(x) and not isinstance(x, jax.core.Tracer)


def number(value: Any, error: Any = 0) -> str:
    """`value` to the third digit of its error, or else as far as a fit settles it."""
    usual, most = (10, 16) if value.real.dtype.itemsize > 4 else (7, 8)
    if not (0 < error < np.inf and 0 < abs(value) < np.inf):
        return f"{value.item():.{usual}g}"
    lead = int(np.floor(np.log10(abs(value))) - np.floor(np.log10(error)))
    return f"{value:.{min(max(lead + 3, 6), most)}g}"


def table(
    head: tuple[str, ...], rows: Iterable[tuple[str, ...]], size: int
) -> list[str]:
    """Aligned lines for the first of `size` rows."""
    shown = [head, *itertools.islice(rows, ROWS)]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    return lines + [f"  and {size - ROWS:,} more"] * (size > ROWS)
