"""What `Route` and `Partition` share: each leaf goes to exactly one optimizer."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jaxtyping import Array

from .._bases.wrapper import check_single_stream
from .._core.bridge import OptimizerLike, as_optimizer
from .._core.call import Call, merge, split_key
from .._core.masks import Paths
from .._core.optimizer import AbstractOptimizer, AbstractSingleStream
from .._core.trees import only
from .._core.walk import Part
from .._typing import PyTree

State = TypeVar("State")


class Group(NamedTuple):
    name: Hashable
    optimizer: AbstractOptimizer[Any] | None
    paths: Paths


def as_branch(outer: object, x: OptimizerLike | None) -> AbstractOptimizer[Any] | None:
    if x is None:
        return None
    check_single_stream(outer, branch := as_optimizer(x))
    return branch


class AbstractGrouped(AbstractSingleStream[State]):
    @abc.abstractmethod
    def _groups(self, params: PyTree, model: PyTree) -> list[Group]:
        """The groups, whose paths cover `params` and do not overlap."""

    @abc.abstractmethod
    def _pack(self, states: list[Any]) -> State:
        """The state, from those of the groups."""

    @abc.abstractmethod
    def _unpack(self, state: State) -> Sequence[Any]:
        """The inverse of `_pack`."""

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> State:
        groups = self._groups(params, model)
        keys = split_key(key, len(groups))
        return self._pack(
            [
                None if opt is None else opt._init(only(params, paths), model, k)
                for (_, opt, paths), k in zip(groups, keys, strict=True)
            ]
        )

    def _apply(
        self, grads: PyTree, state: State, params: PyTree, call: Call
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

    def _parts(self, state: State, params: PyTree, model: PyTree) -> Sequence[Part]:
        pairs = zip(self._groups(params, model), self._unpack(state), strict=True)
        return [
            Part(opt, inner, only(params, paths), str(name))
            for (name, opt, paths), inner in pairs
        ]
