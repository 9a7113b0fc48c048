from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from ..extend import (
    AbstractState,
    AbstractWrapper,
    Index,
    OptState,
    Outcome,
    Shared,
    Updates,
    WrapperContext,
    WrapperInitContext,
    increment,
    zero_count,
)


class ApplyIfFiniteState(AbstractState):
    """The state of `ApplyIfFinite`.

    Attributes:
        notfinite_count: How many gradients in a row, up to the last, were not finite.
        last_finite: Whether the last gradient was finite.
        total_notfinite: How many gradients were not finite in all.
    """

    notfinite_count: Shared[Int[Array, ""]]
    last_finite: Shared[Bool[Array, ""]]
    total_notfinite: Shared[Int[Array, ""]]
    inner_state: OptState


class ApplyIfFinite(AbstractWrapper[ApplyIfFiniteState]):
    """Skip any step whose gradient or loss is inf or NaN.

    A skipped step changes neither the parameters nor the state of `inner`. Gradients
    that `inner` computes itself, as `SAM` may, are checked too.

    Args:
        inner: An optimizer or an Optax transformation.
        max_consecutive_errors: After this many skips in a row, take the steps anyway,
            so that the run fails visibly. By default there is no limit.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.ApplyIfFinite(eqopt.SGD(0.5))
        >>> w = jnp.ones(2)
        >>> w, state = opt.step(jnp.array([1.0, jnp.nan]), w, opt.init(w))
        >>> print(w, state.total_notfinite)
        [1. 1.] 1
    """

    max_consecutive_errors: Index | None = eqx.field(default=None, static=True)

    flattenable: ClassVar[bool] = True
    guards: ClassVar[bool] = True

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> ApplyIfFiniteState:
        return ApplyIfFiniteState(
            zero_count(), jnp.array(True), zero_count(), inner_state
        )

    def wrap(
        self, grads: Updates, state: ApplyIfFiniteState, context: WrapperContext
    ) -> tuple[Outcome, ApplyIfFiniteState]:
        limit, total = self.max_consecutive_errors, state.total_notfinite
        anyway = limit is not None and state.notfinite_count >= limit
        outcome, finite = context.run_if_finite(anyway=anyway)
        return outcome, ApplyIfFiniteState(
            jnp.where(finite, 0, increment(state.notfinite_count)),
            finite,
            jnp.where(finite, total, increment(total)),
            outcome.inner_state,
        )

    def metrics(self, state: ApplyIfFiniteState) -> dict[str, ArrayLike]:
        return {
            "skipped": state.total_notfinite,
            "skipped_in_a_row": state.notfinite_count,
        }
