"""The base of the wrappers that keep small steps from rounding away."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.arrays import as_operand, is_narrow, widen
from .._numerics.rounding import round_nearest
from .._numerics.trees import leaves, only, quoted
from .._optax.bridge import as_optimizer
from .._protocol.call import Call
from .._protocol.exact import AbstractRounding
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.state import AbstractState
from .._protocol.walk import Child
from .._typing import Params, PyTree, Updates


class AbstractWriteState(AbstractState):
    inner_state: eqx.AbstractVar[Any]


State = TypeVar("State", bound=AbstractWriteState)


def narrow(params: Params) -> Params:
    """The 16-bit leaves of `params`."""
    return jax.tree.map(lambda w: w if is_narrow(w) else None, params)


def agreeing(value: Array, weight: Array) -> Array:
    """`value` where it still rounds to `weight`, and the weight where it was edited."""
    wide = widen(weight)
    return jnp.where(round_nearest(value, weight.dtype) == wide, value, wide)


class AbstractWidening(AbstractRounding[State]):
    """Lets `inner` train float32 weights, and writes those that were 16-bit back.

    Wider leaves pass through, and have no state here.
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)

    @abc.abstractmethod
    def _start(self, weights: Params, key: Array | None, inner_state: Any) -> State:
        """The state for the 16-bit `weights`."""

    def _init(self, params: Params, model: PyTree, key: Array | None) -> State:
        weights = narrow(params)
        for path, weight in leaves(weights).items():
            if weight.dtype.itemsize != 2:
                raise ValueError(
                    f"{type(self).__name__} rounds to bfloat16 and float16, but "
                    f"{quoted(path)} is {weight.dtype}. Keep the weight in one of "
                    "those dtypes and cast it in the forward pass, or freeze it "
                    "further out."
                )
        wide = jax.tree.map(widen, params)
        return self._start(weights, key, self.inner._init(wide, model, key))

    def _apply(
        self, grads: Updates, state: State, params: Params, call: Call
    ) -> tuple[PyTree, State]:
        call.need_params(self)
        weights = narrow(params)
        wide = eqx.combine(jax.tree.map(as_operand, self._read(weights, state)), params)
        results, inner_state = self.inner._apply(grads, state.inner_state, wide, call)
        values = call.moved(only(results, leaves(weights)), wide)
        state = dataclasses.replace(state, inner_state=inner_state)
        new, state = self._write(values, weights, state)
        return eqx.combine(call.emit_weights(new, params), results), state

    def _children(self, state: State, params: Params, model: PyTree) -> Sequence[Child]:
        return [Child(self.inner, state.inner_state, params)]
