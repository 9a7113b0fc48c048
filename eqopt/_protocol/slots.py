"""The one way to find out what each array of a state is, and which weight it is for.

A slot is one array of a state, such as Adam's `mu` for `layers.0.weight`. `reset`,
`migrate`, `CompressState` and `Offload` all work on slots, and so on any optimizer.

eqopt's states declare the role of each field in its annotation: see `state.py`. In
Optax's, a weight's path inside the state tells. For a model `{"w": ...}`, the state of
`Adam` has three slots:

    path    role          leaf
    count   SHARED        None
    mu.w    LIKE_WEIGHTS  w
    nu.w    LIKE_WEIGHTS  w
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.trees import ancestor, dotted, leaves, nodes
from .._optax.states import holds_a_state, is_optax_state
from .._typing import KeyPath, OptState, Params
from .state import (
    PLAIN,
    AbstractEncoded,
    AbstractState,
    Declaration,
    Role,
    declarations,
)

_FOREIGN = dataclasses.replace(PLAIN)  # told from it by identity


class Slot(NamedTuple):
    """One array of a state.

    Attributes:
        path: Its path in the whole state.
        owner: The path of the innermost state that holds it, or `None`.
        leaf: The path of its weight, or `None` if it belongs to none.
    """

    path: KeyPath
    value: Any
    owner: KeyPath | None
    declared: Declaration
    leaf: KeyPath | None

    @property
    def array(self) -> Any:
        """Something with the shape of the values, even if they are compressed."""
        if isinstance(self.value, AbstractEncoded):
            return np.broadcast_to(np.int8(0), self.value.shape)
        return jax.tree.leaves(self.value)[0]


def states_in(tree: Any) -> dict[KeyPath, Any]:
    """eqopt's and Optax's states in `tree`, by path, outer ones first."""
    found: dict[KeyPath, Any] = {}

    def may_be_nested(path: KeyPath) -> bool:
        if (owner := ancestor(path, found)) is None:
            return True
        field, state = dotted(path[len(owner) :][:1]), found[owner]
        if isinstance(state, AbstractState):
            return declarations(type(state))[field].role in (Role.INNER, Role.SHARED)
        return holds_a_state(field)

    for path, node in nodes(tree).items():
        is_tuple = isinstance(node, tuple) and type(node) is not tuple
        if isinstance(node, AbstractState) or (
            is_tuple and is_optax_state(node, may_be_nested(path))
        ):
            found[path] = node
    return found


def _weight_of(tails: list[KeyPath], weights: Container[KeyPath]) -> KeyPath | None:
    """A weight's path may be followed by more, such as the index of a factor."""
    prefixes = (tail[:n] for tail in tails for n in range(1, len(tail) + 1))
    return next((prefix for prefix in prefixes if prefix in weights), None)


def slots(
    state: OptState,
    params: Params = ...,
    is_leaf: Callable[[Any], bool] | None = None,
) -> list[Slot]:
    """Every array of `state`. Without `params`, the paths in it stand for them."""
    owners, found, seen = states_in(state), [], defaultdict(set)
    for path, value in jax.tree.leaves_with_path(state, is_leaf):
        owner, declared = ancestor(path, owners), _FOREIGN
        rest = path if owner is None else path[len(owner) + 1 :]
        if owner is not None and isinstance(owners[owner], AbstractState):
            declared = declarations(type(owners[owner]))[dotted((path[len(owner)],))]
        if declared.role is Role.INNER:
            declared = _FOREIGN
        if declared.role in (Role.SHARED, Role.KEY):
            rest = None
        elif rest:
            seen[owner].add(rest)
        found.append((Slot(path, value, owner, declared, None), rest))

    weights = None if params is ... else leaves(params)

    def leaf(slot: Slot, rest: KeyPath) -> KeyPath | None:
        known = seen[slot.owner] if weights is None else weights
        if known and () not in known:
            starts = range(len(rest) if slot.declared is _FOREIGN else 1)
            return _weight_of([rest[n:] for n in starts], known)
        # The model is one array or none, so no path tells. A bare scalar may be shared.
        is_scalar = jnp.ndim(slot.array) == 0
        is_inexact = jnp.issubdtype(jax.typeof(slot.array).dtype, jnp.inexact)
        if weights is None or not is_scalar:
            is_alike = not is_scalar and (is_inexact or slot.array is not slot.value)
            return () if is_alike and weights != {} else None
        is_alike = is_inexact and () in weights and weights[()].shape == ()
        return () if is_alike or slot.declared.role is Role.SUMMARY else None

    return [
        slot if rest is None else slot._replace(leaf=leaf(slot, rest))
        for slot, rest in found
    ]
