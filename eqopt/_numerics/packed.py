"""Trees with leaves of any kind, in a form that `jit`, `scan` and `cond` accept.

This is the filtering of `eqx.filter_jit`, with one pass over the tree in each
direction. For a small model, that function's own passes cost more than the step.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from .._typing import PyTree

_ARRAYS = (jax.Array, np.ndarray, np.generic)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Frame:
    """A tree without its arrays, which leave `None` among its leaves."""

    structure: Any
    leaves: tuple[Any, ...]


class Packed(NamedTuple):
    """A tree as a list of its arrays, and the rest as a node that has no leaves."""

    arrays: list[Any]
    frame: Frame

    def __hash__(self) -> int:
        return hash((*self.arrays, self.frame))  # to be a static argument of `jit`

    def unpack(self) -> PyTree:
        arrays, frame = iter(self.arrays), self.frame
        return frame.structure.unflatten(
            [next(arrays) if x is None else x for x in frame.leaves]
        )


def pack(tree: PyTree) -> Packed:
    leaves, structure = jax.tree.flatten(tree)
    arrays = []
    for i, x in enumerate(leaves):
        if isinstance(x, _ARRAYS):
            arrays.append(x)
            leaves[i] = None
    return Packed(arrays, Frame(structure, tuple(leaves)))
