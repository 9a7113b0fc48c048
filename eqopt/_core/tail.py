"""What every optimizer does with its direction: the learning rate and the decay."""

import dataclasses
from typing import Any

import jax

from .._typing import KeyPath, PyTree
from .call import Call, Step
from .fields import is_zero
from .masks import Paths, chosen
from .trees import leaves


@dataclasses.dataclass(frozen=True)
class Tail:
    """An optimizer's learning rate and decay, and the leaves that decay."""

    learning_rate: Any
    weight_decay: Any
    decaying: Paths

    @staticmethod
    def of(optimizer: Any, params: PyTree, model: PyTree) -> "Tail":
        """From the fields `learning_rate`, `weight_decay` and `mask`."""
        paths = decaying(optimizer, params, model)
        return Tail(optimizer.learning_rate, optimizer.weight_decay, paths)

    @staticmethod
    def during(call: Call, optimizer: Any, params: PyTree) -> "Tail":
        tail = Tail.of(optimizer, params, call.model)
        if tail.decaying:
            call.need_params(optimizer)
        return tail

    def decay(self, path: KeyPath) -> Any:
        return self.weight_decay if path in self.decaying else None

    def steps(self, directions: PyTree) -> PyTree:
        """For an algorithm that finds a whole tree of directions at once."""
        return jax.tree.map_with_path(
            lambda path, u: Step(u, self.learning_rate, self.decay(path)), directions
        )


def decaying(stage: Any, params: PyTree, model: PyTree) -> Paths:
    """The leaves of `params` that a stage's `weight_decay` and `mask` apply to."""
    paths = frozenset(leaves(params))
    if stage.mask is not None:
        paths &= chosen(stage.mask, model)
    return frozenset() if is_zero(stage.weight_decay) else paths
