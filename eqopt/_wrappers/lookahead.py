from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int

from ..extend import (
    AbstractAnchoredState,
    AbstractCountedState,
    AbstractWrapper,
    Copy,
    Inner,
    NonNegative,
    OptState,
    Outcome,
    Params,
    Shared,
    Size,
    Updates,
    WrapperContext,
    WrapperInitContext,
    cast_like,
    each,
    zero_count,
)


class LookaheadState(AbstractCountedState, AbstractAnchoredState):
    """The state of `Lookahead`: the inner optimizer's state, and the `slow` weights."""

    fast_state: Inner
    steps_since_sync: Shared[Int[Array, ""]]
    slow: Copy


class Lookahead(AbstractWrapper[LookaheadState]):
    r"""Every few steps, move slow weights towards the model, and reset it to them.

    $$s \leftarrow s + \alpha (w - s), \qquad w \leftarrow s$$

    The model holds the fast weights $w$, and `eval_params` gives the slow weights $s$.

    From Zhang et al., *Lookahead Optimizer: k steps forward, 1 step back*,
    arXiv 1907.08610.

    Args:
        inner: An optimizer or an Optax transformation.
        sync_period: The number of steps between updates of the slow weights.
        slow_step_size: The fraction $\alpha$ of the distance that the slow weights
            move.
        reset_state: Whether each such update also resets the state of `inner`, which
            restarts its schedules.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Lookahead(eqopt.SGD(1.0), sync_period=2, slow_step_size=0.25)
        >>> w = jnp.zeros(())
        >>> state = opt.init(w)
        >>> for _ in range(2):
        ...     w, state = opt.step(jnp.ones(()), w, state)
        ...     print(w)
        -1.0
        -0.5
    """

    sync_period: Size
    slow_step_size: NonNegative
    reset_state: bool = eqx.field(default=False, static=True)

    flattenable: ClassVar[bool] = True
    owns_weights: ClassVar[bool] = True

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> LookaheadState:
        return LookaheadState(inner_state, zero_count(), context.trained)

    def wrap(
        self, grads: Updates, state: LookaheadState, context: WrapperContext
    ) -> tuple[Outcome, LookaheadState]:
        def meet(weight: Array, slow: Array) -> Array:
            return cast_like(slow + self.slow_step_size * (weight - slow), slow)

        def sync() -> tuple[Outcome, Params]:
            met = each(meet, fast.weights, state.slow)
            outcome = fast.with_weights(met, restart=self.reset_state)
            return outcome, eqx.combine(met, state.slow)

        fast, steps = context.run(grads), state.steps_since_sync + 1
        is_due = steps >= self.sync_period
        outcome, slow = context.cond(is_due, sync, lambda: (fast, state.slow))
        steps = jnp.where(is_due, 0, steps)
        return outcome, LookaheadState(outcome.inner_state, steps, slow)

    def eval_weights(self, state: LookaheadState, weights: Params) -> Params:
        return state.slow
