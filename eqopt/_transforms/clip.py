from typing import Any, ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._numerics.scalars import scalar
from ..extend import AbstractLeafTransform, CountState, Leaf, NonNegative


def clipped(x: Array, limit: Any) -> Array:
    if jnp.iscomplexobj(x):
        return lax.complex(clipped(x.real, limit), clipped(x.imag, limit))
    limit = scalar(limit, x)
    return jnp.clip(x, -limit, limit)


class Clip(AbstractLeafTransform[CountState]):
    """Clip gradients by value: clamp each element to `[-max_delta, max_delta]`.

    The real and imaginary parts of a complex element are clipped separately.

    Args:
        max_delta: The largest absolute value of an element.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Clip(1.0)
        >>> g = jnp.array([0.5, -3.0])
        >>> print(opt.update(g, opt.init(g))[0])
        [ 0.5 -1. ]
    """

    max_delta: NonNegative

    keeps_gradients: ClassVar[bool] = True
    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> CountState:
        return CountState()

    def direction(
        self, grad: Array, state: CountState, leaf: Leaf
    ) -> tuple[Array, CountState]:
        return clipped(grad, self.max_delta), state
