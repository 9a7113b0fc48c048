from dataclasses import KW_ONLY
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from ..extend import (
    AbstractLeafTransform,
    AbstractLeafwise,
    AbstractRule,
    CountState,
    Leaf,
    Mask,
    NonNegative,
    mask_field,
)


class AbstractSign(AbstractLeafwise[CountState]):
    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> CountState:
        return CountState()

    def direction(
        self, grad: Array, state: CountState, leaf: Leaf
    ) -> tuple[Array, CountState]:
        return jnp.sign(grad), state


class SignSGD(AbstractSign, AbstractRule[CountState]):
    r"""Step by the sign of the gradient.

    $$u = \operatorname{sign}(g)$$

    From Bernstein et al., *signSGD: Compressed Optimisation for Non-Convex Problems*,
    arXiv 1802.04434.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.SignSGD(1e-3)
    """

    learning_rate: NonNegative
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    scales_like: ClassVar[str | None] = "adam"


class ScaleBySign(AbstractSign, AbstractLeafTransform[CountState]):
    """The direction of `SignSGD`, as a stage of a `Chain`.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Chain(eqopt.ScaleBySign(), eqopt.ScaleByLearningRate(1e-3))
    """
