from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ..extend import (
    AbstractCountedState,
    AbstractWrapper,
    NonNegative,
    OptState,
    Outcome,
    Shared,
    Size,
    Updates,
    WrapperContext,
    WrapperInitContext,
    increment,
    norm,
    within,
    zero_count,
)


class SkipSpikesState(AbstractCountedState):
    """The state of `SkipSpikes`.

    Attributes:
        recent: The latest losses and gradient norms, in a ring buffer along axis 0.
        recorded: How many steps have been recorded in `recent`.
        skipped: How many steps were skipped in all.
        skipped_in_a_row: How many steps in a row, up to the last, were skipped.
    """

    recent: Shared[Float[Array, "window 2"]]
    recorded: Shared[Int[Array, ""]]
    skipped: Shared[Int[Array, ""]]
    skipped_in_a_row: Shared[Int[Array, ""]]
    inner_state: OptState


class SkipSpikes(AbstractWrapper[SkipSpikesState]):
    r"""Skip a step whose loss or gradient norm is far above the recent ones.

    $$x > \operatorname{mean}(x_\text{recent}) + k \operatorname{std}(x_\text{recent})$$

    A skipped step changes neither the parameters nor the state of `inner`. Its loss and
    norm still enter the recent statistics, so a lasting change is soon accepted. No
    spike is skipped before step `window // 2`. A step with inf or NaN is always
    skipped, and never enters the statistics. Without the loss as the extra argument
    `value`, which `make_step` passes, only the gradient norm is tested. Put any
    gradient clipping in `inner`.

    From Team OLMo, *2 OLMo 2 Furious*, arXiv 2501.00656.

    Args:
        inner: An optimizer or an Optax transformation.
        window: The number of recent steps in the mean and standard deviation.
        sigmas: The threshold $k$, in standard deviations above the mean.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.SkipSpikes(eqopt.SGD(1.0), window=4)
        >>> w = jnp.zeros(())
        >>> state = opt.init(w)
        >>> for g in 1.0, 2.0, 100.0:
        ...     w, state = opt.step(jnp.array(g), w, state)
        >>> print(w, state.skipped)
        -3.0 1
    """

    window: Size = eqx.field(default=128, static=True)
    sigmas: NonNegative = 6.0

    flattenable: ClassVar[bool] = True
    reads_gradients: ClassVar[bool] = True  # pyright: ignore[reportIncompatibleMethodOverride]
    _judges_loss: ClassVar[bool] = True
    guards: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if self.window < 2:
            raise ValueError(
                f"SkipSpikes: `window` must be at least 2, but got {self.window}."
            )

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> SkipSpikesState:
        recent = jnp.zeros((self.window, 2), jnp.float32)
        return SkipSpikesState(
            recent, zero_count(), zero_count(), zero_count(), inner_state
        )

    def _is_spike(self, now: Array, state: SkipSpikesState) -> Bool[Array, ""]:
        is_used = (jnp.arange(self.window) < state.recorded)[:, None]
        n = jnp.clip(state.recorded, 2, self.window)
        mean = jnp.sum(state.recent / n, axis=0)
        squares = jnp.where(is_used, state.recent - mean[None], 0) ** 2
        limit = mean + self.sigmas * jnp.sqrt(squares.sum(axis=0) / (n - 1))
        return (state.recorded >= max(2, self.window // 2 - 1)) & (now > limit).any()

    def wrap(
        self, grads: Updates, state: SkipSpikesState, context: WrapperContext
    ) -> tuple[Outcome, SkipSpikesState]:
        if not context.extra.get("has_batch", True):  # a call from `flush`
            return context.run(grads), state
        objective = context.objective
        value = objective.value if objective.has("value") else 0.0
        now = lax.stop_gradient(jnp.array([value, norm(grads)], jnp.float32))
        is_finite = jnp.isfinite(now).all() & context._has_sound_numbers()
        passes = is_finite & ~self._is_spike(now, state)
        if any(stage.evaluates_loss for stage in within(self.inner)):
            outcome, passes = context.cond(
                passes, context.run_if_finite, lambda: (context.skip(), passes)
            )
        else:
            outcome = context.run_if(passes, grads)
        recent = state.recent.at[state.recorded % self.window].set(now)
        return outcome, SkipSpikesState(
            jnp.where(is_finite, recent, state.recent),
            jnp.where(is_finite, increment(state.recorded), state.recorded),
            jnp.where(passes, state.skipped, increment(state.skipped)),
            jnp.where(passes, 0, increment(state.skipped_in_a_row)),
            outcome.inner_state,
        )

    def metrics(self, state: SkipSpikesState) -> dict[str, ArrayLike]:
        return {"skipped": state.skipped, "skipped_in_a_row": state.skipped_in_a_row}
