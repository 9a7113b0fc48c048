"""What a loop needs when several processes run it together."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def to_host(x: jax.Array | np.ndarray | np.generic) -> np.ndarray:
    """All of an array's values. Every process must ask for them."""
    if isinstance(x, jax.Array) and is_split(x):
        return np.asarray(multihost_utils.process_allgather(x, tiled=True))
    return np.asarray(x)


def is_split(x: Any) -> bool:
    """Whether a part of `x` lies only in other processes."""
    return isinstance(x, jax.Array) and not (
        x.is_fully_addressable or x.is_fully_replicated
    )


def from_all(number: int) -> list[int]:
    """Each process's `number`, once all have come this far."""
    if jax.process_count() == 1:
        return [number]
    return multihost_utils.process_allgather(np.int32(number)).ravel().tolist()


def bytes_from_all(data: bytes) -> list[bytes]:
    """Each process's `data`."""
    if jax.process_count() == 1:
        return [data]
    sizes = from_all(len(data))
    padded = np.frombuffer(data.ljust(max(sizes)), np.uint8)
    rows = multihost_utils.process_allgather(padded)
    return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]
