import dataclasses
from typing import Any, ClassVar, TypeVar

import jax
from jaxtyping import Array

from .._numerics.derivatives import without_derivative
from .._numerics.memory import fetched, offloaded
from .._optax.bridge import OptaxLike, as_optimizer
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.slots import Slot, slots
from .._typing import Params, PyTree, Updates
from ..extend import AbstractWrapper, OptState, Outcome, WrapperContext

State = TypeVar("State")
_NO_DERIVATIVE = (
    "JAX cannot differentiate through a state in the host's memory. Leave Offload out "
    "of a run that you differentiate."
)


def _offloaded(state: OptState, params: Params) -> OptState:
    def put(slot: Slot) -> Any:
        if slot.leaf is None or slot.value.ndim == 0:
            return slot.value
        error = NotImplementedError(_NO_DERIVATIVE)
        return offloaded(without_derivative(slot.value, error))

    return jax.tree.structure(state).unflatten(map(put, slots(state, params)))


class Offload(AbstractWrapper[State]):
    """Offload the optimizer state to host (CPU) memory between steps.

    This frees device memory for the forward and backward passes. Each time `inner`
    runs, its state is copied to the device and back, so with gradient accumulation
    write `MultiSteps(Offload(opt), k)`. Step counts and other scalars stay on the
    device, and the wrapper adds no state. You cannot differentiate through a run that
    uses it.

    Args:
        inner: An optimizer or an Optax transformation.

    Examples:
        >>> import jax, jax.numpy as jnp, eqopt
        >>> state = eqopt.Offload(eqopt.AdamW(1e-3)).init(jnp.ones(4))
        >>> print(jax.typeof(state.mu))
        float32<host>[4]
    """

    flattenable: ClassVar[bool] = True
    shares_state: ClassVar[bool] = True

    def __init__(self, inner: AbstractOptimizer[State] | OptaxLike):
        self.inner = as_optimizer(inner)

    @property
    def gives_step(self) -> bool:
        return self.inner.gives_step

    def wrap(
        self, grads: Updates, state: State, context: WrapperContext
    ) -> tuple[Outcome, State]:
        outcome = context._moved(grads, state=fetched(state)).run(grads)
        stored = _offloaded(outcome.inner_state, context._params)
        return dataclasses.replace(outcome, inner_state=stored), state

    def _init_inner(self, params: Params, model: PyTree, key: Array | None) -> OptState:
        return _offloaded(self.inner._init(params, model, key), params)
