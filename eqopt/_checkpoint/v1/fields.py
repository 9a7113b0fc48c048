"""Format version 1, whose states lack the fields that were added since."""

import math
from typing import Any

import jax
import numpy as np

from ..._protocol.slots import states_in
from ..._protocol.state import AbstractEncoded
from ..._typing import KeyPath, PyTree
from ..arrays import place
from ..header import Header, is_under, name_of

# By the name of a state's class or of its base, the value that stands in for each.
_ADDED = {
    # No weight is found to differ from NaN, so none is taken to have been edited.
    "AbstractAnchoredState": {"anchor": math.nan},
    # These two were lacking inside an Optax chain.
    "KahanState": {"compensation": 0},
    "MasterWeightsState": {"master": 0},
    "MultiStepsState": {
        "acc_value": 0,
        "acc_weight": -1,
        "value_weight": 0,
        "skipped": 0,
        "skipped_in_a_row": 0,
    },
}


def missing_fields(header: Header, like: PyTree) -> dict[KeyPath, float]:
    """The path of each such field that the file has nothing of, and its value."""
    added = {
        (*path, jax.tree_util.GetAttrKey(name)): value
        for path, state in states_in(like).items()
        for cls in type(state).__mro__
        for name, value in _ADDED.get(cls.__name__, {}).items()
        if jax.tree.leaves(getattr(state, name))
    }
    return {
        path: value
        for path, value in added.items()
        if not any(is_under(name, name_of(path)) for name in header["arrays"])
    }


def _over(fn: Any, missing: dict[KeyPath, float], *trees: PyTree) -> PyTree:
    def is_whole(path: KeyPath, x: Any) -> bool:
        return path in missing or isinstance(x, AbstractEncoded)

    return jax.tree.map_with_path(fn, *trees, is_leaf=is_whole, is_leaf_takes_path=True)


def without_fields(like: PyTree, missing: dict[KeyPath, float]) -> PyTree:
    return _over(lambda path, x: None if path in missing else x, missing, like)


def with_fields(found: PyTree, like: PyTree, missing: dict[KeyPath, float]) -> PyTree:
    """`found`, with the missing fields shaped and placed as in `like`."""

    def fill(path: KeyPath, fresh: PyTree, saved: Any) -> PyTree:
        if path not in missing:
            return saved
        value = missing[path]
        return jax.tree.map(lambda x: place(np.full(x.shape, value, x.dtype), x), fresh)

    return _over(fill, missing, like, found)
