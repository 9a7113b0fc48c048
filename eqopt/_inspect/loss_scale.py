from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._optax.bridge import OptaxLike, as_optimizer
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.traits import ScalesLoss
from .._protocol.walk import Child, walk
from .._typing import PyTree, checked


def find_scale(opt: AbstractOptimizer[Any], state: PyTree) -> Float[Array, ""] | None:
    """The scale of the `LossScale` in `opt`. The order rules allow at most one."""
    for stage, own, *_ in walk(Child(opt, state, None), None):
        if isinstance(stage, ScalesLoss):
            return stage.loss_scale(own)
    return None


@checked
def loss_scale(
    opt: AbstractOptimizer[Any] | OptaxLike, state: PyTree
) -> Float[Array, ""]:
    """Return the factor to multiply the loss by before taking gradients for `opt`.

    That is the current scale of the `LossScale` anywhere in `opt`, or 1 if there is
    none.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.MultiSteps(
        ...     eqopt.LossScale(eqopt.Adam(1e-3)), every_k_schedule=8
        ... )
        >>> print(eqopt.loss_scale(opt, opt.init(jnp.ones(2, jnp.float16))))
        32768.0
    """
    scale = find_scale(as_optimizer(opt), state)
    return jnp.ones((), jnp.float32) if scale is None else scale
