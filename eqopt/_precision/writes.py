"""The base of the wrappers that keep small steps from rounding away."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
from jaxtyping import Array

from .._bases.wrapper import AbstractWrapper
from .._core.arrays import widen
from .._core.call import Call, Want, no_direction
from .._core.state import AbstractState
from .._core.trees import leaves, only
from .._core.walk import Part
from .._typing import PyTree


class AbstractWriteState(AbstractState):
    inner_state: eqx.AbstractVar[Any]


State = TypeVar("State", bound=AbstractWriteState)


def narrow(params: PyTree) -> PyTree:
    """The 16-bit leaves of `params`."""
    return jax.tree.map(lambda w: w if w.dtype.itemsize == 2 else None, params)


class AbstractCarefulWrite(AbstractWrapper[State]):
    """Lets `inner` train float32 weights, and writes those that were 16-bit back.

    Wider leaves pass through, and have no state here.
    """

    _owns_weights: ClassVar[bool] = True

    @abc.abstractmethod
    def _start(self, weights: PyTree, key: Array | None, inner_state: Any) -> State:
        """The state for the 16-bit `weights`."""

    @abc.abstractmethod
    def _read(self, weights: PyTree, state: State) -> PyTree:
        """The float32 values that the 16-bit `weights` stand for."""

    @abc.abstractmethod
    def _write(
        self, values: PyTree, weights: PyTree, state: State, inner_state: Any
    ) -> tuple[PyTree, State]:
        """The next weights and state, given float32 `values` for those that move."""

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> State:
        weights = narrow(params)
        wide = eqx.combine(jax.tree.map(widen, weights), params)
        return self._start(weights, key, self.inner._init(wide, model, key))

    def _apply(
        self, grads: PyTree, state: State, params: PyTree, call: Call
    ) -> tuple[PyTree, State]:
        if call.want is Want.STEPS:
            raise no_direction()
        call.need_params(self)
        weights = narrow(params)
        wide = eqx.combine(self._read(weights, state), params)
        results, inner_state = self.inner._apply(grads, state.inner_state, wide, call)
        moving = leaves(results).keys() & leaves(weights).keys()
        values = only(call.weights_after(results, wide), moving)
        new, state = self._write(values, weights, state, inner_state)
        return eqx.combine(call.emit_weights(new, params), results), state

    def _parts(self, state: State, params: PyTree, model: PyTree) -> Sequence[Part]:
        return [Part(self.inner, state.inner_state, params)]
