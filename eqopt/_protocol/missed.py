"""Refusing a gradient for a leaf that has missed steps inside Optax's Adam or its like.

Such a state has one count, and no room for a `start`. A leaf whose gradient is always
`None` does no harm there, but one that came back would take steps of the wrong size. So
between steps the state is of a subclass, with the same fields, that lists those leaves.
It lists the layers and rows that are frozen too, from `init` on.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Set
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from .._model.picks import Picks
from .._numerics.trees import quoted
from .._optax.states import late_in_optax, shares_correction
from .._typing import KeyPath, OptState, Params
from .slots import slots, states_in


class _Part(NamedTuple):
    """The frozen layers or rows of a leaf, in a form that has a hash."""

    leaf: KeyPath
    shape: tuple[int, ...]
    flags: bytes

    @property
    def pick(self) -> np.ndarray:
        return np.frombuffer(self.flags, bool).reshape(self.shape)


Missed: TypeAlias = Mapping[KeyPath, Set[KeyPath | _Part]]
"""By the path of a state, the leaves or parts that have missed a step in it."""


class _Marked:
    __slots__ = ()
    missed: frozenset[Any]
    plain: type


@functools.cache
def _marked_class(plain: type, missed: frozenset[Any]) -> type:
    def as_plain(state: Any) -> tuple[type, tuple[Any, ...]]:
        return plain, tuple(state)

    body = dict(missed=missed, plain=plain, __module__=plain.__module__)
    return type(plain.__name__, (_Marked, plain), body | {"__reduce__": as_plain})


def _plain_class(state: Any) -> type:
    return state.plain if isinstance(state, _Marked) else type(state)


def missed_in(state: Any) -> frozenset[Any]:
    return state.missed if isinstance(state, _Marked) else frozenset()


def frozen_in(state: Any) -> Picks:
    return {x.leaf: x.pick for x in missed_in(state) if isinstance(x, _Part)}


def missed_after(
    state: OptState, params: Params, missing: Set[KeyPath], frozen: Picks, is_step: bool
) -> Missed:
    """What has been missed after a call in which `missing` have no gradient."""
    stages = {p: x for p, x in states_in(state).items() if shares_correction(x)}
    found = defaultdict(set, {p: set(missed_in(x)) for p, x in stages.items()})
    before = {path: frozen_in(x) for path, x in stages.items()}
    for _, _, owner, _, leaf in slots(state, params) if stages else ():
        if owner not in stages or leaf is None:
            continue
        if leaf in missing and is_step:
            found[owner].add(leaf)
        if leaf not in missing and leaf in found[owner]:
            what = f"{quoted(leaf)}, whose gradient was None before,"
            raise ValueError(late_in_optax(stages[owner], what))
        pick = np.asarray(frozen.get(leaf, False))
        if (before[owner].get(leaf, False) & ~pick).any():
            what = f"{quoted(leaf)}, of which a part was frozen before,"
            raise ValueError(late_in_optax(stages[owner], what))
        if pick.ndim:
            found[owner] -= {
                x for x in found[owner] if isinstance(x, _Part) and x.leaf == leaf
            }
            found[owner].add(_Part(leaf, pick.shape, pick.tobytes()))
    return {path: leaves for path, leaves in found.items() if leaves}


def marked(state: OptState, missed: Missed) -> OptState:
    """`state`, with these marks in place of any that it had."""

    def mark(path: KeyPath, node: Any) -> Any:
        plain = _plain_class(node)
        if path in missed:
            return _marked_class(plain, frozenset(missed[path]))(*node)
        return node if plain is type(node) else plain(*node)

    return jax.tree.map_with_path(mark, state, is_leaf=shares_correction)


def with_frozen(state: OptState, params: Params, frozen: Picks) -> OptState:
    """`state`, marked as a step will mark it for the parts that are `frozen`."""
    if not any(map(np.ndim, frozen.values())):
        return state
    gone = {x for node in states_in(state).values() for x in missed_in(node)}
    return marked(state, missed_after(state, params, gone, frozen, is_step=False))
