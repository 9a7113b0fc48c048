from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractLeafTransform,
    Decay,
    Leaf,
    debias,
    ema,
)


class ScaleByEMAState(AbstractCountedState):
    """`ema` is the average before its bias is corrected."""

    ema: PyTree


class ScaleByEMA(AbstractLeafTransform[ScaleByEMAState]):
    r"""Replace the updates by their moving average, as `optax.ema` does.

    $$m \leftarrow \beta m + (1 - \beta) g, \qquad u = m / (1 - \beta^t)$$

    Without `debias`, $u = m$. For a moving average of the weights, see `EMA`.

    Args:
        decay: The decay rate $\beta$ of the moving average.
        debias: Whether to apply bias correction, which makes up for the average's start
            at zero.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.ScaleByEMA(0.75, debias=False)
        >>> g = jnp.ones(2)
        >>> print(opt.update(g, opt.init(g))[0])
        [0.25 0.25]
    """

    decay: Decay
    debias: bool = eqx.field(default=True, static=True)

    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> ScaleByEMAState:
        return ScaleByEMAState(jnp.zeros_like(param))

    def direction(
        self, grad: Array, state: ScaleByEMAState, leaf: Leaf
    ) -> tuple[Array, ScaleByEMAState]:
        average = ema(state.ema, grad, self.decay)
        update = debias(average, self.decay, leaf.t) if self.debias else average
        return update, ScaleByEMAState(average)
