"""What each stage remembers, read from a state alone, without its optimizer."""

import dataclasses
from collections import defaultdict
from typing import Any

from .._numerics.trees import path_names
from .._precision.codec import is_quantized
from .._protocol.slots import Slot, slots, states_in
from .._protocol.state import AbstractCountedState, AbstractState, start_of
from .._typing import KeyPath, OptState

LeafName = tuple[str, ...]
"""A weight's path as names, which are the same for a field, a key and an index."""
Slots = dict[tuple[str, ...], Slot]


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
    """One stage's state, without the states inside it.

    Attributes:
        kind: The name of its class, after `optax.` if that is a named tuple.
        shared: What it keeps for the whole model, apart from the count.
        leaves: What it keeps for each leaf, by the leaf's path.
    """

    path: KeyPath
    node: Any
    kind: str
    count: Slot | None
    shared: Slots
    leaves: dict[LeafName, Slots]

    def start(self, leaf: LeafName) -> Any:
        """The count at which `leaf` joined."""
        is_counted = isinstance(self.node, AbstractCountedState)
        return start_of(self.node, leaf) if is_counted else 0


def _memory(path: KeyPath, node: Any, own: list[Slot]) -> Memory:
    count, shared, leaves = None, {}, defaultdict(dict)
    for slot in own:
        name = path_names(slot.path[len(path) :])
        if name == ("count",):
            count = slot
        elif slot.leaf is not None:
            leaves[path_names(slot.leaf)][name] = slot
        elif name[0] != "start" or not isinstance(node, AbstractCountedState):
            shared[name] = slot
    kind = type(node).__name__
    kind = kind if isinstance(node, AbstractState) else f"optax.{kind}"
    return Memory(path, node, kind, count, shared, dict(leaves))


def memories(state: OptState) -> list[Memory]:
    """The memory of each stage of `state` that has one, outer stages first."""
    owned = defaultdict(list)
    for slot in slots(state, is_leaf=is_quantized):
        owned[slot.owner].append(slot)
    owners = states_in(state).items()
    return [_memory(path, node, owned[path]) for path, node in owners if owned[path]]
