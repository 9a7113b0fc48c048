"""Saying where a run first holds inf or NaN."""

import jax
import numpy as np

from ..._model.layers import Reading
from ..._numerics.memory import fetched
from ..._numerics.norm import all_finite
from ..._numerics.trees import leaves, quoted, trainable
from ..._typing import PyTree
from .processes import to_host

_all_finite = jax.jit(lambda tree: all_finite(fetched(tree)))


def first_not_finite(tree: PyTree, model: PyTree, start: PyTree = None) -> str | None:
    """Words like "`up.weight`, in layer 3, holds NaN", for a model or a state.

    An infinity that was there at the `start`, as in an attention mask, is no fault.
    """
    tree, start = trainable(tree), leaves(start)
    if _all_finite(tree):
        return None
    stacks = {path: x.stacked for path, x in Reading(model).places.items()}
    for path, leaf in leaves(tree).items():
        x = to_host(leaf)
        is_bad = ~np.isfinite(x)
        if is_bad.any() and path in start:
            is_bad &= x != to_host(start[path])
        if not is_bad.any():
            continue
        index = np.unravel_index(is_bad.argmax(), x.shape)
        tails = (path[n:] for n in range(len(path)))
        axes = next((stacks[tail] for tail in tails if tail in stacks), 0)
        layer = f", in layer {'.'.join(map(str, index[:axes]))}," if axes else ""
        return f"{quoted(path)}{layer} holds {'NaN' if np.isnan(x[index]) else 'inf'}"
    return None
