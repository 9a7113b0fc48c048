from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from ..extend import (
    AbstractCountedState,
    AbstractTransform,
    Context,
    Decay,
    InitContext,
    Shared,
    Updates,
    divide,
    ema,
)


class NoiseScaleState(AbstractCountedState):
    """Moving averages of the true gradient's squared norm and of the noise variance."""

    signal: Shared[Float[Array, ""]]
    noise: Shared[Float[Array, ""]]


class NoiseScale(AbstractTransform[NoiseScaleState]):
    r"""Estimate the gradient noise scale, the batch size beyond which little is gained.

    It leaves the gradients unchanged, and adds `noise_scale` to `metrics`. A batch of
    size $B$ has the gradient $G$, and its microbatches, of size $b$, the mean squared
    norm $s$. The estimate is the ratio of the moving averages of

    $$\frac{s - \|G\|^2}{1/b - 1/B} \quad \text{and} \quad
    \frac{B \|G\|^2 - b s}{B - b}$$

    in examples, or in the unit of `make_step`'s `weight`. The norms come from
    `make_step(..., microbatches=k)`, before any clipping, so the position of
    `NoiseScale` in a `Chain` does not matter. The estimate is 0 until a step has had
    two microbatches.

    From McCandlish et al., *An Empirical Model of Large-Batch Training*, arXiv
    1812.06162.

    Args:
        decay: The decay rate of the moving averages. A long run can afford 0.9998.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Chain(eqopt.NoiseScale(), eqopt.SGD(0.1))
        >>> w = jnp.zeros(())
        >>> step = eqopt.make_step(lambda w, x: jnp.mean(w * x), opt, microbatches=2)
        >>> w, state, _ = step(w, opt.init(w), jnp.array([1.0, 3.0]))
        >>> print(f"{eqopt.metrics(opt, state)['noise_scale']:.3f}")
        0.667
    """

    decay: Decay = 0.99

    keeps_gradients: ClassVar[bool] = True
    flattenable: ClassVar[bool] = True

    def init_state(self, context: InitContext) -> NoiseScaleState:
        return NoiseScaleState(jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32))

    def transform(
        self, grads: Updates, state: NoiseScaleState, context: Context
    ) -> tuple[Updates, NoiseScaleState]:
        if (pieces := lax.stop_gradient(context.extra.get("microbatches"))) is None:
            return grads, state
        # Unequal microbatches are noisy as equal ones of their mean size are.
        k, whole = jnp.sum(pieces["shares"] > 0), pieces["norm"] ** 2
        mean = jnp.sum(pieces["shares"] * pieces["norms"] ** 2)
        excess = divide(mean - whole, (k - 1).astype(mean.dtype))
        signal, noise = whole - excess, pieces["weight"] * excess
        counts = (k > 1) & jnp.isfinite(signal) & jnp.isfinite(noise)
        return grads, NoiseScaleState(
            jnp.where(counts, ema(state.signal, signal, self.decay), state.signal),
            jnp.where(counts, ema(state.noise, noise, self.decay), state.noise),
        )

    def metrics(self, state: NoiseScaleState) -> dict[str, ArrayLike]:
        # A floor under each would make the ratio depend on the scale of the loss.
        signal = jnp.maximum(state.signal, 1e-12 * jnp.abs(state.noise))
        return {"noise_scale": divide(jnp.maximum(state.noise, 0), signal)}
