"""What each stage remembers, read from a state alone, without its optimizer."""

import dataclasses
import itertools
from collections import defaultdict
from typing import Any

from .._numerics.trees import path_names
from .._optax.twins import COUNTS, MOMENTUM, TWINS
from .._precision.codec import is_quantized
from .._protocol.missed import frozen_in, missed_in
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

    @property
    def twins(self) -> tuple[str, ...]:
        """If it is Optax's or PyTorch's, the kinds of our states that it can fill."""
        if self.kind == "TorchAdamState":
            return ("AdamState", "RAdamState")
        is_ours = isinstance(self.node, AbstractState)
        return () if is_ours else TWINS.get(type(self.node).__name__, ())

    def frozen(self, leaf: LeafName) -> Any:
        """The layers or rows of `leaf` that an Optax state has been marked to lack."""
        picks = {path_names(path): x for path, x in frozen_in(self.node).items()}
        return picks.get(leaf, False)

    def start(self, leaf: LeafName) -> Any:
        """The count at which `leaf` joined."""
        is_counted = isinstance(self.node, AbstractCountedState)
        return start_of(self.node, leaf) if is_counted else 0


def _memory(path: KeyPath, node: Any, own: list[Slot]) -> Memory:
    count, shared, leaves = None, {}, defaultdict(dict)
    kind = type(node).__name__
    for slot in own:
        name = path_names(slot.path[len(path) :])
        if name == (COUNTS.get(kind, "count"),):
            count = slot
        elif slot.leaf is not None:
            if slot.leaf not in missed_in(node):  # or its age is not known
                leaves[path_names(slot.leaf)][name] = slot
        elif name[0] != "start" or not isinstance(node, AbstractCountedState):
            shared[name] = slot
    kind = kind if isinstance(node, AbstractState) else f"optax.{kind}"
    return Memory(path, node, kind, count, shared, dict(leaves))


def memories(state: OptState) -> list[Memory]:
    """The memory of each stage of `state` that has one, outer stages first."""
    owned = defaultdict(list)
    for slot in slots(state, is_leaf=is_quantized):
        owned[slot.owner].append(slot)
    owners = states_in(state).items()
    return [_memory(path, node, owned[path]) for path, node in owners if owned[path]]


def with_momentum(stages: list[Memory]) -> list[Memory]:
    """Optax's stages, each also with the momentum that its twin keeps itself."""
    joined = {}
    for stage, after in itertools.pairwise(x for x in stages if x.leaves):
        if any(after.kind == f"optax.{MOMENTUM.get(twin)}" for twin in stage.twins):
            both = {k: after.leaves.get(k, {}) | x for k, x in stage.leaves.items()}
            joined[stage] = dataclasses.replace(stage, leaves=both)
    return [joined.get(stage, stage) for stage in stages]
