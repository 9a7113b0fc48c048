"""Fields that were added to a state after a file was saved.

To add a field, enter it here with the number that stands in for all its elements.
"""

from typing import Any, TypeAlias

import jax
import numpy as np

from .._protocol.slots import states_in
from .._protocol.starts import with_starts
from .._protocol.state import AbstractCountedState, AbstractEncoded
from .._typing import KeyPath, PyTree
from .arrays import place
from .header import Header, is_under, name_of
from .reading import Saved, as_saved, read
from .rereading import reread

Fields: TypeAlias = dict[str, dict[str, float]]
"""By the name of a state's class or of its base, some fields and their values."""

SINCE_VERSION_2: Fields = {"GaussNewtonState": {"scale": 0}}


def missing_fields(header: Header, like: PyTree, added: Fields) -> dict[KeyPath, float]:
    """The path of each added field that the file has nothing of, and its value."""
    fields = {
        (*path, jax.tree_util.GetAttrKey(name)): added[cls.__name__][name]
        for path, state in states_in(like).items()
        for cls in type(state).__mro__
        if cls.__name__ in added
        for name, value in vars(state).items()
        if name in added[cls.__name__] and jax.tree.leaves(value)
    }
    return {
        path: value
        for path, value in fields.items()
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


def read_version_2(saved: Saved, like: PyTree) -> PyTree:
    missing = missing_fields(saved.header, like, SINCE_VERSION_2)
    saved = reread(saved, like, missing)
    like = as_saved(saved.header, like)
    return with_fields(read(saved, without_fields(like, missing)), like, missing)


def with_part_starts(found: PyTree, like: PyTree) -> PyTree:
    """With the `start` of each layer or row of a partly frozen leaf, as `init` has it.

    Before version 3 a state had none, which means that all parts started at 0.
    """
    fresh = states_in(like)

    def start(path: KeyPath, state: AbstractCountedState) -> dict[str, Any] | None:
        parts = {
            key: place(np.zeros(x.shape, x.dtype), x)
            for key, x in (fresh[path].start or {}).items()
            if x.shape != state.count.shape
        }
        return parts | (state.start or {}) or None

    return with_starts(found, start)
