from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.call import Call
from .._core.fields import NonNegative, resolve_schedules
from .._core.norm import clip_to, norm
from .._core.optimizer import AbstractStage
from .._core.state import AbstractCountedState, increment, zero_count
from .._typing import PyTree


class ClipByGlobalNormState(AbstractCountedState):
    """`grad_norm` is the last gradient's norm before clipping."""

    grad_norm: Float[Array, ""]


class ClipByGlobalNorm(AbstractStage[ClipByGlobalNormState]):
    r"""Scale the gradients so that the norm of all of them is at most `max_norm`.

    $$g \leftarrow g \min(1, c / \|g\|)$$

    From Pascanu et al., *On the difficulty of training Recurrent Neural Networks*,
    arXiv 1211.5063.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, g = eqopt.ClipByGlobalNorm(5.0), jnp.array([6.0, 8.0])
        >>> g, state = opt.update(g, opt.init(g))
        >>> print(g, state.grad_norm)
        [3. 4.] 10.0
    """

    max_norm: NonNegative

    flattenable: ClassVar[bool] = True

    def _init(
        self, params: PyTree, model: PyTree, key: Array | None
    ) -> ClipByGlobalNormState:
        return ClipByGlobalNormState(jnp.zeros((), jnp.float32), count=zero_count())

    def _apply(
        self, grads: PyTree, state: ClipByGlobalNormState, params: PyTree, call: Call
    ) -> tuple[PyTree, ClipByGlobalNormState]:
        size = norm(grads)
        clipped = clip_to(grads, size, resolve_schedules(self, state.count).max_norm)
        return call.emit(clipped, params), ClipByGlobalNormState(
            size.astype(jnp.float32), count=increment(state.count)
        )
