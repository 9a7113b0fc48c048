from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import jax
from jaxtyping import Array

from .._numerics.memory import fetched, offloaded
from .._optax.bridge import OptaxLike, as_optimizer
from .._protocol.call import Call
from .._protocol.node import Child
from .._protocol.optimizer import AbstractAround, AbstractOptimizer
from .._protocol.slots import Slot, slots
from .._typing import OptState, Params, PyTree, Updates

State = TypeVar("State")


@jax.custom_jvp
def _without_derivative(x: Array) -> Array:
    return x


@_without_derivative.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "JAX cannot differentiate through a state in the host's memory. Leave Offload "
        "out of a run that you differentiate."
    )


def _offloaded(state: OptState, params: Params) -> OptState:
    def put(slot: Slot) -> Any:
        stays = slot.leaf is None or slot.value.ndim == 0
        return slot.value if stays else offloaded(_without_derivative(slot.value))

    return jax.tree.structure(state).unflatten(map(put, slots(state, params)))


class Offload(AbstractAround[State]):
    """Keep `inner`'s state in the host's memory between steps.

    The device then has room for more during the forward and backward passes. Each time
    `inner` runs its state crosses the bus both ways, so put this inside `MultiSteps`.
    The state is `inner`'s, and its counts and other scalars stay on the device. A run
    with it cannot be differentiated.

    Args:
        inner: An optimizer or an Optax transformation.

    Examples:
        >>> import jax, jax.numpy as jnp, eqopt
        >>> state = eqopt.Offload(eqopt.AdamW(1e-3)).init(jnp.ones(4))
        >>> print(jax.typeof(state.mu))
        float32<host>[4]
    """

    inner: AbstractOptimizer[Any]

    flattenable: ClassVar[bool] = True

    def __init__(self, inner: AbstractOptimizer[State] | OptaxLike):
        self.inner = as_optimizer(inner)

    @property
    def gives_step(self) -> bool:
        return self.inner.gives_step

    def _init(self, params: Params, model: PyTree, key: Array | None) -> State:
        return _offloaded(self.inner._init(params, model, key), params)

    def _apply(
        self, grads: Updates, state: State, params: Params, call: Call
    ) -> tuple[PyTree, State]:
        results, state = self.inner._apply(grads, fetched(state), params, call)
        return results, _offloaded(state, params)

    def _children(self, state: State, params: Params, model: PyTree) -> Sequence[Child]:
        return [Child(self.inner, state, params)]
