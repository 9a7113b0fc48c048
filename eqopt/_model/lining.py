"""Lining up a small array, such as a factor for each layer, with a leaf."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike

from .._numerics.trees import quoted
from .._typing import KeyPath


def lined_up(x: ArrayLike, ndim: int) -> Any:
    """`x` with axes added at its end, to line up with a leaf's leading axes."""
    if not isinstance(x, jax.Array | np.ndarray) or x.ndim == 0:
        return x
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))


def check_lines_up(what: str, x: Any, shape: tuple[int, ...], path: KeyPath) -> None:
    pairs = zip(np.shape(x), shape, strict=False)
    if np.ndim(x) > len(shape) or any(n not in (1, m) for n, m in pairs):
        raise ValueError(
            f"{what} has shape {np.shape(x)}, which does not line up with the leading "
            f"axes of {quoted(path)}, {shape}."
        )


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    """Where each axis lies after a transposition."""
    return tuple(map(order.index, range(len(order))))


def transposed(x: Any, order: tuple[int, ...]) -> Any:
    """`x` with its axes in this order. A scalar lines up with any."""
    is_same = np.ndim(x) == 0 or order == tuple(range(len(order)))
    return x if is_same else x.transpose(order)
