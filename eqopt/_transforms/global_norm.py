from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._numerics.norm import clip_to
from ..extend import (
    AbstractCountedState,
    AbstractTransform,
    Context,
    InitContext,
    NonNegative,
    Shared,
    Updates,
    norm,
)


class ClipByGlobalNormState(AbstractCountedState):
    """`grad_norm` is the last gradient's norm before clipping."""

    grad_norm: Shared[Float[Array, ""]]


class ClipByGlobalNorm(AbstractTransform[ClipByGlobalNormState]):
    r"""Gradient clipping: scale gradients to a global norm of at most `max_norm`.

    $$g \leftarrow g \min(1, c / \|g\|)$$

    From Pascanu et al., *On the difficulty of training Recurrent Neural Networks*,
    arXiv 1211.5063.

    Args:
        max_norm: The largest global norm, $c$. `metrics` reports the norm before
            clipping as `grad_norm`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.ClipByGlobalNorm(5.0)
        >>> g = jnp.array([6.0, 8.0])
        >>> g, state = opt.update(g, opt.init(g))
        >>> print(g, state.grad_norm)
        [3. 4.] 10.0
    """

    max_norm: NonNegative

    keeps_gradients: ClassVar[bool] = True
    flattenable: ClassVar[bool] = True

    def init_state(self, context: InitContext) -> ClipByGlobalNormState:
        return ClipByGlobalNormState(jnp.zeros((), jnp.float32))

    def transform(
        self, grads: Updates, state: ClipByGlobalNormState, context: Context
    ) -> tuple[Updates, ClipByGlobalNormState]:
        size = norm(grads)
        return clip_to(grads, size, self.max_norm), ClipByGlobalNormState(size)

    def metrics(self, state: ClipByGlobalNormState) -> dict[str, ArrayLike]:
        return {"grad_norm": state.grad_norm}
