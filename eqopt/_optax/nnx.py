"""Keeping a state whole under Flax's `nnx.Optimizer`.

That class calls `init` on weights that are boxed in `Variable`s, so each weight's entry
of the state is in a box too. It calls `update` on bare trees, and writes the result
back into the boxes. But it takes apart any entry that is more than one array, such as
SOAP's pair of factors or an 8-bit moment, unless that entry comes back boxed.

`update` cannot see whether the state it gets had boxes. So `init` leaves a mark that
has no leaves and changes nothing else: an empty dict as `start`, in place of `None`.
"""

import sys
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from .._numerics.trees import nodes
from .._protocol.starts import with_starts
from .._protocol.state import AbstractCountedState
from .._typing import OptState, PyTree, Updates


def _is_compound(entry: Any) -> bool:
    return not eqx.is_array(entry) and bool(jax.tree.leaves(entry))


def _boxes(tree: PyTree) -> list[Any]:
    nnx = sys.modules["flax.nnx"]
    return [x for x in nodes(tree).values() if isinstance(x, nnx.Variable)]


def _marked(state: OptState) -> OptState:
    return with_starts(state, lambda _, old: old.start or {})


def _is_marked(state: OptState) -> bool:
    counted = (x for x in nodes(state).values() if isinstance(x, AbstractCountedState))
    return any(x.start == {} for x in counted)


def first_state(state: OptState) -> OptState:
    """`state`, marked if it has a box with more than one array in it."""
    if "flax.nnx" not in sys.modules:
        return state
    contents = (jax.tree.leaves(x, lambda y, x=x: y is not x) for x in _boxes(state))
    return _marked(state) if any(_is_compound(x) for (x,) in contents) else state


def next_state(
    update: Callable[[OptState], tuple[Updates, OptState]], state: OptState
) -> tuple[Updates, OptState]:
    """`update(state)`, with the boxes that `nnx.Optimizer` needs to write it back."""
    if (nnx := sys.modules.get("flax.nnx")) is None or not _is_marked(state):
        return update(state)
    updates, new = update(with_starts(state, lambda _, old: old.start or None))

    def boxed(tree: PyTree) -> PyTree:
        if not isinstance(tree, nnx.State):
            return tree
        return jax.tree.map(
            lambda _, x: nnx.Variable(x) if _is_compound(x) else x, updates, tree
        )

    if not _boxes(state):
        new = jax.tree.map(boxed, new, is_leaf=lambda x: isinstance(x, nnx.State))
    return updates, _marked(new)
