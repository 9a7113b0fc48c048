"""Finding the scale of a loss, and checking that nothing else sees scaled gradients."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._optax.bridge import OptaxLike, as_optimizer
from .._protocol.node import Child
from .._protocol.optimizer import AbstractOptimizer, AbstractStage
from .._protocol.walk import Visit, walk
from .._typing import PyTree, checked


def _fault(visit: Visit) -> str | None:
    """What goes wrong if this part is outside the `LossScale`."""
    if (opt := visit.optimizer) is None:
        return None
    if opt.guards:
        return "hide overflows from it, so that the scale would never fall"
    if isinstance(opt, AbstractStage) or visit.is_stage or opt.passes_gradients:
        return "meet scaled gradients or skipped steps without knowing"
    return None


def find_scale(opt: AbstractOptimizer[Any], state: PyTree) -> Float[Array, ""] | None:
    """The scale of the `LossScale` in `opt`, if there is one."""
    visits = walk(Child(opt, state, None), None)
    scales = [v.optimizer and v.optimizer.loss_scale(v.state) for v in visits]
    found = [i for i, scale in enumerate(scales) if scale is not None]
    if not found:
        return None
    if len(found) > 1:
        raise ValueError(
            f"A loss has one scale, but this optimizer has {len(found)} LossScales. Put"
            " one around the whole optimizer."
        )
    start, scaler = found[0], visits[found[0]]
    inside = walk(Child(scaler.optimizer, scaler.state, None), None)
    for visit in visits[:start] + visits[start + len(inside) :]:
        if fault := _fault(visit):
            raise ValueError(
                f"{type(visit.optimizer).__name__} is outside the LossScale, and would "
                f"{fault}. Put LossScale around the whole optimizer."
            )
    return scales[start]


@checked
def loss_scale(
    opt: AbstractOptimizer[Any] | OptaxLike, state: PyTree
) -> Float[Array, ""]:
    """What to multiply the loss by before differentiating it for `opt`.

    That is the scale of its `LossScale`, at any depth, or 1 if it has none.

    Raises:
        ValueError: If there are several, or if a stage that reads gradients is outside.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.MultiSteps(eqopt.LossScale(eqopt.Adam(1e-3)), 8)
        >>> print(eqopt.loss_scale(opt, opt.init(jnp.ones(2, jnp.float16))))
        32768.0
    """
    scale = find_scale(as_optimizer(opt), state)
    return jnp.ones((), jnp.float32) if scale is None else scale
