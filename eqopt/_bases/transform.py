"""The base of stages that turn a whole tree of gradients into another."""

import abc
from typing import ClassVar, TypeVar, cast

import equinox as eqx
from jaxtyping import Array

from .._numerics.arrays import cast_like
from .._numerics.trees import each
from .._protocol.call import Call
from .._protocol.state import AbstractState, CountState
from .._typing import Params, PyTree, Updates
from .context import Context, InitContext
from .hooked import AbstractHooked

State = TypeVar("State", bound=AbstractState)


class AbstractTransform(AbstractHooked[State]):
    """The base of a stage of a `Chain` that changes the gradients, or the updates.

    A 16-bit gradient arrives as it is, so that a norm reads half the bytes: `widen` it
    before any arithmetic. If the class sets `gives_weights`, `transform` returns the
    new weights instead of updates.
    """

    reads_gradients: ClassVar[bool] = True

    def init_state(self, context: InitContext) -> State:
        """Return the initial state, without its count; by default a `CountState`."""
        return cast(State, CountState())

    @abc.abstractmethod
    def transform(
        self, grads: Updates, state: State, context: Context
    ) -> tuple[Updates, State]:
        """Return the gradients or updates for the next stage, and the new state.

        The result must have `None` wherever `grads` does. Return `None` for a
        parameter's state to keep its previous value. Schedules among the fields of
        `self` have been replaced by their values.
        """

    def _init(self, params: Params, model: PyTree, key: Array | None) -> State:
        stage = self._before_init(model)
        state = stage.init_state(InitContext(stage, params, model, key))
        return self._first_state(state, key)

    def _apply(
        self, grads: Updates, state: State, params: Params, call: Call
    ) -> tuple[PyTree, State]:
        stage, state = self._at_step(state), self._started(state, params, call.model)
        context = Context(stage, params, call.model, grads, state, call)
        results, new = stage.transform(grads, state, context)
        new = self._next_state(new, state, context._still(grads))
        new = eqx.combine(each(cast_like, new, state), state)
        if self.gives_weights:
            return call.emit_weights(call.rounded(results, params), params), new
        return call.emit(call.multiplied(results), params), new
