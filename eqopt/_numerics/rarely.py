"""Work that changes something only on a few steps, such as the first."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from .._typing import PyTree
from .batched import anywhere

# From this many elements, writing them takes an accelerator longer than a branch does.
_LARGE = 2**24


def rarely(
    flags: PyTree, work: Callable[[], PyTree], old: PyTree, *, is_costly: bool = False
) -> PyTree:
    """`work()`, which must equal `old` unless some of the bools in `flags` is true.

    A CPU then skips it. An accelerator fuses it, unless it `is_costly` or `old` is
    large.
    """
    is_due = jnp.array([x.any() for x in jax.tree.leaves(flags)], bool).any()

    def if_due() -> PyTree:
        return lax.cond(anywhere(is_due), work, lambda: old)

    if is_costly or sum(x.size for x in jax.tree.leaves(old)) >= _LARGE:
        return if_due()
    return lax.platform_dependent(cpu=if_due, default=work)
