import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
from jaxtyping import Array

from .._numerics.arrays import widen
from .._optax.bridge import as_optimizer
from .._protocol.call import Call
from .._protocol.exact import AbstractRounding
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.walk import Child
from .._typing import Params, PyTree, Updates

State = TypeVar("State")


class RoundToNearest(AbstractRounding[State]):
    """Round 16-bit weights to the nearest value, as Optax and PyTorch do.

    By default eqopt rounds 16-bit weights stochastically. With this wrapper, an update
    under half the spacing between representable weights is lost, so use it only to
    reproduce another library's numbers. The wrapper adds no state.

    Args:
        inner: An optimizer or an Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.RoundToNearest(eqopt.SGD(1e-3))
        >>> w = jnp.ones(2, jnp.bfloat16)
        >>> print(opt.step(w, w, opt.init(w))[0])
        [1 1]
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)

    def _init(self, params: Params, model: PyTree, key: Array | None) -> State:
        return self.inner._init(params, model, key)

    def _apply(
        self, grads: Updates, state: State, params: Params, call: Call
    ) -> tuple[PyTree, State]:
        call = dataclasses.replace(call, salt=None)
        return self.inner._apply(grads, state, params, call)

    def _children(self, state: State, params: Params, model: PyTree) -> Sequence[Child]:
        return [Child(self.inner, state, params)]

    def _read(self, weights: Params, state: State) -> Params:
        return jax.tree.map(widen, weights)

    def _write(
        self, values: Params, weights: Params, state: State
    ) -> tuple[Params, State]:
        return values, state
