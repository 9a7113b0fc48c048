"""How many runs fit in memory at once.

XLA's own plan would take one more compilation, which is most of a small sweep's time.
The bound from the trace is several times too high, and that costs little: a model for
which it matters keeps the device busy with few runs.
"""

import math
from typing import Any

import jax
import jax.core

from ..._numerics.programs import equations

_CPU_BYTES = 2**30  # far beyond its caches, a CPU gains nothing from more runs at once


def bytes_written(program: Any) -> int:
    """The size of all that a jaxpr computes, as if nothing were fused or freed."""
    results = [x.aval for eqn in equations(program) for x in eqn.outvars]
    return sum(
        math.prod(x.shape) * x.dtype.itemsize
        for x in results
        if isinstance(x, jax.core.ShapedArray)
    )


def runs_that_fit(nbytes: int) -> int:
    stats = jax.local_devices()[0].memory_stats() or {}
    room = _CPU_BYTES
    if "bytes_limit" in stats:
        room = (stats["bytes_limit"] - stats["bytes_in_use"]) // 2
    return max(room // max(nbytes, 1), 1)


def chunks(n: int, most: int) -> list[range]:
    """As few ranges over `n` runs as can be, of which only the last may be shorter."""
    size = math.ceil(n / math.ceil(n / most))
    return [range(i, min(i + size, n)) for i in range(0, n, size)]
