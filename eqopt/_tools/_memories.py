"""What each stage remembers, read from a state alone, without its optimizer."""

import dataclasses
from collections import defaultdict
from typing import Any, NamedTuple

import equinox as eqx
import jax

from .._core.state import AbstractCountedState, AbstractState
from .._core.trees import ancestor, dotted, nodes
from .._precision.codec import is_quantized
from .._typing import KeyPath, PyTree


class Slot(NamedTuple):
    """An array and its path in the whole state."""

    path: KeyPath
    value: Any

    @property
    def array(self) -> Any:
        """Something with the shape of the values, even if they are compressed."""
        return self.value.codes if is_quantized(self.value) else self.value


Slots = dict[tuple[str, ...], Slot]


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
    """One stage's state, without the states inside it.

    Attributes:
        kind: The name of its class, after `optax.` if that is a named tuple.
        shared: What it keeps for the whole model, apart from the count.
        leaves: What it keeps for each leaf, by the leaf's dotted path.
    """

    path: KeyPath
    node: Any
    kind: str
    count: Slot | None
    shared: Slots
    leaves: dict[str, Slots]

    @property
    def starts(self) -> dict[str, Any]:
        is_counted = isinstance(self.node, AbstractCountedState)
        return (self.node.start or {}) if is_counted else {}


def _is_state(node: Any) -> bool:
    # A named tuple may also be a model, which only its name tells apart.
    is_optax = isinstance(node, tuple) and type(node).__name__.endswith("State")
    return is_optax or isinstance(node, AbstractState)


def _is_weight_like(x: Any) -> bool:
    return is_quantized(x) or (eqx.is_inexact_array(x) and x.ndim > 0)


def _memory(path: KeyPath, node: Any, slots: Slots) -> Memory:
    count = slots.pop(("count",), None)
    if isinstance(node, AbstractCountedState):
        slots = {name: slot for name, slot in slots.items() if name[0] != "start"}
    # After a field's name comes a leaf's path, and then perhaps a factor's index.
    paths = {name[1:] for name in slots if name[1:]}
    is_bare = not paths  # the model is one array, or there is nothing for each leaf
    shared, leaves = {}, defaultdict(dict)
    for name, slot in slots.items():
        prefixes = (name[1:n] for n in range(2, len(name) + 1))
        leaf = next((prefix for prefix in prefixes if prefix in paths), ())
        if leaf or (is_bare and _is_weight_like(slot.value)):
            leaves[".".join(leaf)][name] = slot
        else:
            shared[name] = slot
    kind = type(node).__name__
    kind = kind if isinstance(node, AbstractState) else f"optax.{kind}"
    return Memory(path, node, kind, count, shared, dict(leaves))


def memories(state: PyTree) -> list[Memory]:
    """The memory of each stage of `state` that has one, outer stages first."""
    owners = {path: node for path, node in nodes(state).items() if _is_state(node)}
    slots: dict[KeyPath, Slots] = {path: {} for path in owners}
    for path, value in jax.tree.leaves_with_path(state, is_quantized):
        if (owner := ancestor(path, owners)) is not None:
            name = tuple(dotted((key,)) for key in path[len(owner) :])
            slots[owner][name] = Slot(path, value)
    return [_memory(path, owners[path], own) for path, own in slots.items() if own]
