from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from ..extend import AbstractCountedState, AbstractLeafTransform, Leaf, Summary


class ZeroNaNsState(AbstractCountedState):
    """`found_nan` says, for each parameter, whether its last gradient held a NaN."""

    found_nan: Summary


class ZeroNaNs(AbstractLeafTransform[ZeroNaNsState]):
    """Replace each NaN in the gradients by zero.

    Infinities are passed on. `ApplyIfFinite` catches both.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.ZeroNaNs()
        >>> g = jnp.array([1.0, jnp.nan])
        >>> g, state = opt.update(g, opt.init(g))
        >>> print(g, state.found_nan)
        [1. 0.] True
    """

    keeps_gradients: ClassVar[bool] = True
    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False
    reads_age: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> ZeroNaNsState:
        return ZeroNaNsState(jnp.zeros((), bool))

    def direction(
        self, grad: Array, state: ZeroNaNsState, leaf: Leaf
    ) -> tuple[Array, ZeroNaNsState]:
        is_nan = jnp.isnan(grad)
        return jnp.where(is_nan, 0, grad), ZeroNaNsState(is_nan.any())
