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
        scale: The factor to multiply the loss by on the next step.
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
    r"""Dynamic loss scaling, so that small float16 gradients do not underflow.

    This does the job of PyTorch's `GradScaler`. With the loss scale $S$ and the scaled
    gradient $g$, `inner` gets $g / S$ in float32. If $g$ is not finite, the step is
    skipped and $S \leftarrow \max(S / f, S_\text{min})$. After `growth_interval` finite
    steps in a row, $S \leftarrow f S$. `make_step` multiplies the loss by $S$; in a
    loop of your own, multiply the loss by `loss_scale(opt, state)`.

    From Micikevicius et al., *Mixed Precision Training*, arXiv 1710.03740.

    Args:
        inner: An optimizer or an Optax transformation. Put any gradient clipping in
            here, so that it sees unscaled gradients.
        init_scale: The initial loss scale $S$.
        growth_interval: The number of finite steps in a row after which the scale
            grows.
        factor: The factor $f$ by which the scale grows and shrinks. With 1 the scale is
            fixed.
        min_scale: The smallest loss scale, $S_\text{min}$.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.LossScale(eqopt.SGD(0.125))
        >>> w = jnp.ones((), jnp.float16)
        >>> step = eqopt.make_step(lambda w: 2 * w, opt)
        >>> state = opt.init(w)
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
