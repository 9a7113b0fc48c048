from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .._bases.wrapper import AbstractWrapper
from .._core.bridge import as_optimizer
from .._core.call import Call
from .._core.fields import Index
from .._core.norm import all_finite
from .._core.optimizer import AbstractOptimizer
from .._core.state import AbstractState, increment, zero_count
from .._core.walk import Part
from .._typing import PyTree
from ._when import when


class ApplyIfFiniteState(AbstractState):
    """The state of `ApplyIfFinite`.

    Attributes:
        notfinite_count: How many gradients in a row, up to the last, were not finite.
        last_finite: Whether the last gradient was finite.
        total_notfinite: How many gradients were not finite in all.
    """

    notfinite_count: Int[Array, ""]
    last_finite: Bool[Array, ""]
    total_notfinite: Int[Array, ""]
    inner_state: Any


class ApplyIfFinite(AbstractWrapper[ApplyIfFiniteState]):
    """Skip any step whose gradient holds inf or NaN, leaving `inner`'s state as it is.

    Args:
        inner: An optimizer or an Optax transformation.
        max_consecutive_errors: After this many skips in a row, take the steps anyway,
            so that the run fails visibly. By default it never does.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.ApplyIfFinite(eqopt.SGD(0.5)), jnp.ones(2)
        >>> w, state = opt.step(jnp.array([1.0, jnp.nan]), w, opt.init(w))
        >>> print(w, state.total_notfinite)
        [1. 1.] 1
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)
    max_consecutive_errors: Index | None = eqx.field(default=None, static=True)

    def _init(
        self, params: PyTree, model: PyTree, key: Array | None
    ) -> ApplyIfFiniteState:
        inner_state = self.inner._init(params, model, key)
        return ApplyIfFiniteState(
            zero_count(), jnp.array(True), zero_count(), inner_state
        )

    def _apply(
        self, grads: PyTree, state: ApplyIfFiniteState, params: PyTree, call: Call
    ) -> tuple[PyTree, ApplyIfFiniteState]:
        finite = all_finite(grads)
        in_a_row = jnp.where(finite, 0, increment(state.notfinite_count))
        total = state.total_notfinite
        limit = self.max_consecutive_errors
        results, inner_state = when(
            finite if limit is None else finite | (in_a_row > limit),
            lambda: self.inner._apply(grads, state.inner_state, params, call),
            state.inner_state,
            params,
            call,
        )
        total = jnp.where(finite, total, increment(total))
        return results, ApplyIfFiniteState(in_a_row, finite, total, inner_state)

    def _parts(
        self, state: ApplyIfFiniteState, params: PyTree, model: PyTree
    ) -> Sequence[Part]:
        return [Part(self.inner, state.inner_state, params)]
