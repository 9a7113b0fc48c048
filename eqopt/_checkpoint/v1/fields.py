"""Format version 1, whose states lack the fields that were added since."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..._protocol.slots import states_in
from ..._protocol.state import AbstractEncoded, AbstractState, declarations
from ..._typing import KeyPath, PyTree


def _added_fields(tree: PyTree) -> dict[KeyPath, Callable[[Any], Any]]:
    """The path of each such field in `tree` that holds arrays, and how to make it."""
    states = {p: x for p, x in states_in(tree).items() if isinstance(x, AbstractState)}
    return {
        (*path, jax.tree_util.GetAttrKey(name)): declared.upgrade
        for path, state in states.items()
        for name, declared in declarations(type(state)).items()
        if declared.upgrade is not None and jax.tree.leaves(getattr(state, name))
    }


def upgrading(
    like: PyTree,
    is_saved: Callable[[KeyPath], bool],
    read: Callable[[PyTree], PyTree],
    place: Callable[[Any, Any], Any],
) -> PyTree:
    """`read(like)`, with the fields that the file lacks made from those that it has."""
    missing = {p: fn for p, fn in _added_fields(like).items() if not is_saved(p)}

    def is_whole(path: KeyPath, x: Any) -> bool:
        return path in missing or isinstance(x, AbstractEncoded)

    def over(fn: Callable[..., Any], *trees: PyTree) -> PyTree:
        return jax.tree.map_with_path(
            fn, *trees, is_leaf=is_whole, is_leaf_takes_path=True
        )

    old = read(over(lambda path, x: None if path in missing else x, like))
    states = states_in(old)

    def fill(path: KeyPath, fresh: PyTree, saved: Any) -> PyTree:
        if path not in missing:
            return saved
        made = missing[path](states[path[:-1]])
        if made is None:
            made = jax.tree.map(lambda x: jnp.zeros(x.shape), fresh)
        return jax.tree.map(lambda x, y: place(x.astype(y.dtype), y), made, fresh)

    return over(fill, like, old)
