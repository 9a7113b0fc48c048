"""The base of stages that see a whole tree of updates, and remember nothing."""

import abc

from jaxtyping import Array

from .._core.call import Call
from .._core.fields import resolve_schedules
from .._core.optimizer import AbstractStage
from .._core.state import CountState, increment, zero_count
from .._typing import PyTree


class AbstractStateless(AbstractStage[CountState]):
    @abc.abstractmethod
    def _transform(self, grads: PyTree, params: PyTree, call: Call) -> PyTree:
        """The results in the form that is wanted. Schedules have been evaluated."""

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> CountState:
        return CountState(count=zero_count())

    def _apply(
        self, grads: PyTree, state: CountState, params: PyTree, call: Call
    ) -> tuple[PyTree, CountState]:
        results = resolve_schedules(self, state.count)._transform(grads, params, call)
        return results, CountState(count=increment(state.count))
