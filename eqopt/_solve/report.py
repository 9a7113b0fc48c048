"""The table of parameters in a printed fit."""

import itertools
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax.core

ROWS = 30


def is_known(x: Any) -> bool:
    """Whether `x` has values to print, and is no tracer or mere shape."""
    return eqx.is_array(x) and not isinstance(x, jax.core.Tracer)


def table(
    head: tuple[str, ...], rows: Iterable[tuple[str, ...]], size: int
) -> list[str]:
    """Aligned lines for the first of `size` rows."""
    shown = [head, *itertools.islice(rows, ROWS)]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    return lines + [f"  and {size - ROWS:,} more"] * (size > ROWS)
