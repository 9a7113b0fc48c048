from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from ..extend import (
    AbstractCountedState,
    AbstractTransform,
    Context,
    Decay,
    InitContext,
    NonNegative,
    Positive,
    Shared,
    Size,
    Updates,
    cast_like,
    divide,
    dot,
    each,
    ema,
    increment,
    norm,
    sqrt,
    widen,
    zero_count,
)


class ZClipState(AbstractCountedState):
    """The state of `ZClip`.

    Attributes:
        mean: The moving average of the gradient norms, with outliers clipped.
        variance: The moving variance of those norms.
        recorded: The number of finite norms so far.
        grad_norm: The last gradient's norm before clipping.
    """

    mean: Shared[Float[Array, ""]]
    variance: Shared[Float[Array, ""]]
    recorded: Shared[Int[Array, ""]]
    grad_norm: Shared[Float[Array, ""]]


class ZClip(AbstractTransform[ZClipState]):
    r"""Clip a gradient whose global norm $n$ is an outlier among the recent ones.

    $$z = \frac{n - \mu}{\sigma}, \qquad
    c = \mu + \frac{\tau^2 \sigma}{z} \text{ if } z > \tau \text{, else } n$$

    The gradient is clipped to the norm $c$, or to `max_norm` if that is less, and $\mu$
    and $\sigma^2$ are moving averages of $c$. A norm that is not finite is left out of
    the averages, and no norm is an outlier while $\sigma = 0$.

    From Kumar et al., *ZClip: Adaptive Spike Mitigation for LLM Pre-Training*, arXiv
    2504.02507.

    Args:
        decay: The decay rate of the moving averages.
        threshold: The z-score $\tau$ above which a norm is an outlier.
        warmup_steps: The number of steps used to estimate the initial $\mu$ and
            $\sigma^2$. Until then only `max_norm` applies.
        max_norm: A fixed limit on the global norm, or `None` for no such limit.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.ZClip(threshold=2.0, warmup_steps=2, max_norm=None)
        >>> state = opt.init(jnp.zeros(()))
        >>> for g in 1.0, 3.0, 10.0:
        ...     clipped, state = opt.update(jnp.array(g), state)
        >>> print(f"{clipped:.3f}")
        2.500
    """

    decay: Decay = 0.97
    threshold: Positive = 2.5
    warmup_steps: Size = eqx.field(default=25, static=True)
    max_norm: NonNegative | None = 1.0

    keeps_gradients: ClassVar[bool] = True
    flattenable: ClassVar[bool] = True

    def init_state(self, context: InitContext) -> ZClipState:
        zero = jnp.zeros_like(dot(context.weights, context.weights))
        return ZClipState(zero, zero, zero_count(), zero)

    def transform(
        self, grads: Updates, state: ZClipState, context: Context
    ) -> tuple[Updates, ZClipState]:
        if not context.extra.get("has_batch", True):  # a call from `flush`
            return grads, state
        size, deviation = norm(grads), sqrt(state.variance)
        is_warm = state.recorded >= self.warmup_steps
        z = divide(size - state.mean, deviation)
        pulled = state.mean + divide(self.threshold**2 * deviation, z)
        # With no spread, as after gradients of zero, it would hold the mean for good.
        c = jnp.where(is_warm & (z > self.threshold) & (deviation > 0), pulled, size)

        # In the warm-up these are the plain mean and variance, by Welford's method.
        decay = jnp.where(
            is_warm, self.decay, 1 - 1 / (state.recorded + jnp.ones_like(c))
        )
        mean = ema(state.mean, c, decay)
        square = (c - mean) * (c - jnp.where(is_warm, mean, state.mean))
        variance = ema(state.variance, square, decay)
        is_finite = jnp.isfinite(size) & jnp.isfinite(variance)

        limit = c if self.max_norm is None else jnp.minimum(c, self.max_norm)
        factor = jnp.where(size <= limit, 1, divide(limit, size))
        return each(
            lambda g: cast_like(widen(g) * factor, widen(g)), grads
        ), ZClipState(
            jnp.where(is_finite, mean, state.mean),
            jnp.where(is_finite, variance, state.variance),
            jnp.where(is_finite, increment(state.recorded), state.recorded),
            size,
        )

    def metrics(self, state: ZClipState) -> dict[str, ArrayLike]:
        return {"grad_norm": state.grad_norm}
