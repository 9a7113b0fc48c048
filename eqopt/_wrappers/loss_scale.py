from typing import Annotated, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from .._fields.checked import POSITIVE, Number, Range
from ..extend import (
    AbstractState,
    AbstractWrapper,
    OptState,
    Outcome,
    Shared,
    Size,
    Updates,
    WrapperContext,
    WrapperInitContext,
    increment,
    zero_count,
)

# Higher, and dividing by the scale is multiplying by a subnormal, which may be zero.
_MAX_SCALE = 2.0**126


class LossScaleState(AbstractState):
    """The state of `LossScale`.

    Attributes:
        scale: What the loss is to be multiplied by for the next step.
        good_steps: How many steps were taken since the scale last rose or fell.
        notfinite_count: How many steps in a row, up to the last, were skipped.
        total_skipped: How many steps were skipped in all.
    """

    scale: Shared[Float[Array, ""]]
    good_steps: Shared[Int[Array, ""]]
    notfinite_count: Shared[Int[Array, ""]]
    total_skipped: Shared[Int[Array, ""]]
    inner_state: OptState


class LossScale(AbstractWrapper[LossScaleState]):
    r"""Take gradients of a scaled loss, so that float16 does not lose the small ones.

    `inner` gets $g / S$ in float32. If $g$ is not finite, the step is skipped and
    $S \leftarrow \max(S / f, S_\text{min})$. After `growth_interval` good steps in a
    row, $S \leftarrow f S$. `make_step` multiplies the loss by $S$; in a loop of your
    own, multiply it by `loss_scale(opt, state)`. From Micikevicius et al., *Mixed
    Precision Training*, arXiv 1710.03740.

    Args:
        inner: An optimizer or an Optax transformation, with any clipping in it.
        init_scale: The first $S$.
        growth_interval: How many good steps raise $S$.
        factor: $f$. With 1 the scale is fixed.
        min_scale: $S_\text{min}$.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.LossScale(eqopt.SGD(0.125)), jnp.ones((), jnp.float16)
        >>> step, state = eqopt.make_step(lambda w: 2 * w, opt), opt.init(w)
        >>> for _ in range(2):
        ...     w, state, _ = step(w, state)
        ...     print(w, state.scale)
        1.0 16384.0
        0.75 16384.0
    """

    init_scale: Annotated[Number, POSITIVE] = 2.0**15
    growth_interval: Size = eqx.field(default=2000, static=True)
    factor: Annotated[Number, Range("at least 1", 1)] = 2.0
    min_scale: Annotated[Number, POSITIVE] = 1.0

    flattenable: ClassVar[bool] = True
    guards: ClassVar[bool] = True

    def __check_init__(self) -> None:
        first, least = self.init_scale, self.min_scale
        if not isinstance(first, int | float) or not isinstance(least, int | float):
            return
        if not least <= first <= _MAX_SCALE:
            raise ValueError(
                f"LossScale: `init_scale` must be between `min_scale`, {least}, and "
                f"2**126, but got {first}."
            )

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> LossScaleState:
        scale = jnp.array(self.init_scale, jnp.float32)
        return LossScaleState(
            scale, zero_count(), zero_count(), zero_count(), inner_state
        )

    def wrap(
        self, grads: Updates, state: LossScaleState, context: WrapperContext
    ) -> tuple[Outcome, LossScaleState]:
        scale = state.scale
        outcome, finite = context.run_if_finite(scale=scale)
        good_steps = jnp.where(finite, state.good_steps + 1, 0)
        grows = good_steps >= self.growth_interval
        raised = jnp.where(grows, jnp.minimum(scale * self.factor, _MAX_SCALE), scale)
        lowered = jnp.maximum(scale / self.factor, self.min_scale)
        return outcome, LossScaleState(
            jnp.where(finite, raised, lowered),
            jnp.where(grows, 0, good_steps),
            jnp.where(finite, 0, increment(state.notfinite_count)),
            jnp.where(finite, state.total_skipped, increment(state.total_skipped)),
            outcome.inner_state,
        )

    def loss_scale(self, state: LossScaleState) -> Float[Array, ""]:
        return state.scale

    def metrics(self, state: LossScaleState) -> dict[str, ArrayLike]:
        return {
            "loss_scale": state.scale,
            "skipped": state.total_skipped,
            "skipped_in_a_row": state.notfinite_count,
        }
