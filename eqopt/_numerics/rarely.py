"""Work that changes something only on a few steps, such as the first."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from .._typing import PyTree
from .batched import anywhere


def rarely(flags: PyTree, work: Callable[[], PyTree], old: PyTree) -> PyTree:
    """`work()`, which must equal `old` unless some of the bools in `flags` is true.

    A CPU then skips it. An accelerator fuses it, which costs less there than a branch.
    """
    is_due = jnp.array([x.any() for x in jax.tree.leaves(flags)], bool).any()
    return lax.platform_dependent(
        cpu=lambda: lax.cond(anywhere(is_due), work, lambda: old), default=work
    )
