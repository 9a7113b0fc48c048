"""What `Route` and `Partition` share: each leaf goes to exactly one optimizer."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
from jaxtyping import Array

from .._model.picks import Paths
from .._numerics.random import split_key
from .._numerics.trees import only
from .._optax.bridge import OptimizerLike, as_optimizer
from .._protocol.call import Call
from .._protocol.optimizer import (
    AbstractOptimizer,
)
from .._protocol.step import merge
from .._protocol.walk import Child
from .._typing import Params, PyTree, Updates

State = TypeVar("State")


class Group(NamedTuple):
    name: Hashable
    optimizer: AbstractOptimizer[Any] | None
    paths: Paths


def as_branch(x: OptimizerLike | None) -> AbstractOptimizer[Any] | None:
    return None if x is None else as_optimizer(x)


class AbstractGrouped(AbstractOptimizer[State]):
    _joins: ClassVar[str | None] = "route"

    @property
    def gives_step(self) -> bool:
        branches = jax.tree.leaves(
            self, lambda x: x is not self and isinstance(x, AbstractOptimizer)
        )
        return all(branch.gives_step for branch in branches)

    @abc.abstractmethod
    def _groups(self, params: Params, model: PyTree) -> list[Group]:
        """The groups, whose paths cover `params` and do not overlap."""

    @abc.abstractmethod
    def _pack(self, states: list[Any]) -> State:
        """The state, from those of the groups."""

    @abc.abstractmethod
    def _unpack(self, state: State) -> Sequence[Any]:
        """The inverse of `_pack`."""

    def _init(self, params: Params, model: PyTree, key: Array | None) -> State:
        groups = self._groups(params, model)
        keys = split_key(key, len(groups))
        return self._pack(
            [
                None if opt is None else opt._init(only(params, paths), model, k)
                for (_, opt, paths), k in zip(groups, keys, strict=True)
            ]
        )

    def _apply(
        self, grads: Updates, state: State, params: Params, call: Call
    ) -> tuple[PyTree, State]:
        results, states = [jax.tree.map(lambda _: None, params)], []
        groups = self._groups(params, call.model)
        for (_, opt, paths), inner in zip(groups, self._unpack(state), strict=True):
            if opt is not None:
                part = only(params, paths)
                result, inner = opt._apply(only(grads, paths), inner, part, call)
                results.append(result)
            states.append(inner)
        return merge(*results), self._pack(states)

    def _children(self, state: State, params: Params, model: PyTree) -> Sequence[Child]:
        pairs = zip(self._groups(params, model), self._unpack(state), strict=True)
        return [
            Child(opt, inner, only(params, paths), str(name))
            for (name, opt, paths), inner in pairs
        ]
