from collections.abc import Sequence
from typing import Annotated, Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._bases.wrapper import AbstractWrapper
from .._core.arrays import cast_like, widen
from .._core.bridge import as_optimizer
from .._core.call import Call
from .._core.fields import POSITIVE, Number, Range, Size
from .._core.norm import all_finite
from .._core.optimizer import AbstractOptimizer
from .._core.state import AbstractState, increment, zero_count
from .._core.walk import Part
from .._typing import PyTree
from ._when import when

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

    scale: Float[Array, ""]
    good_steps: Int[Array, ""]
    notfinite_count: Int[Array, ""]
    total_skipped: Int[Array, ""]
    inner_state: Any


def unscaled(grads: PyTree, scale: Float[Array, ""]) -> PyTree:
    return jax.tree.map(lambda grad: widen(grad) / scale, grads)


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

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)
    init_scale: Annotated[Number, POSITIVE] = 2.0**15
    growth_interval: Size = eqx.field(default=2000, static=True)
    factor: Annotated[Number, Range("at least 1", 1)] = 2.0
    min_scale: Annotated[Number, POSITIVE] = 1.0

    def __check_init__(self) -> None:
        first, least = self.init_scale, self.min_scale
        if not isinstance(first, int | float) or not isinstance(least, int | float):
            return
        if not least <= first <= _MAX_SCALE:
            raise ValueError(
                f"LossScale: `init_scale` must be between `min_scale`, {least}, and "
                f"2**126, but got {first}."
            )

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> LossScaleState:
        scale = jnp.array(self.init_scale, jnp.float32)
        inner_state = self.inner._init(params, model, key)
        return LossScaleState(
            scale, zero_count(), zero_count(), zero_count(), inner_state
        )

    def _apply(
        self, grads: PyTree, state: LossScaleState, params: PyTree, call: Call
    ) -> tuple[PyTree, LossScaleState]:
        finite, scale, old = all_finite(grads), state.scale, state.inner_state
        results, inner_state = when(
            finite,
            lambda: self.inner._apply(unscaled(grads, scale), old, params, call),
            old,
            params,
            call,
        )
        good_steps = jnp.where(finite, state.good_steps + 1, 0)
        grows = good_steps >= self.growth_interval
        raised = jnp.where(grows, jnp.minimum(scale * self.factor, _MAX_SCALE), scale)
        lowered = jnp.maximum(scale / self.factor, self.min_scale)
        return results, LossScaleState(
            cast_like(jnp.where(finite, raised, lowered), scale),
            jnp.where(grows, 0, good_steps),
            jnp.where(finite, 0, increment(state.notfinite_count)),
            jnp.where(finite, state.total_skipped, increment(state.total_skipped)),
            inner_state,
        )

    def _parts(
        self, state: LossScaleState, params: PyTree, model: PyTree
    ) -> Sequence[Part]:
        return [Part(self.inner, state.inner_state, params)]
