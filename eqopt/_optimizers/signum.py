from dataclasses import KW_ONLY
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractRule,
    Decay,
    Leaf,
    Mask,
    NonNegative,
    ema,
    mask_field,
)


class SignumState(AbstractCountedState):
    """`ema` is the average gradient."""

    ema: PyTree


class Signum(AbstractRule[SignumState]):
    r"""Step by the sign of the average gradient.

    $$m \leftarrow \beta m + (1 - \beta) g, \qquad u = \operatorname{sign}(m)$$

    From Bernstein et al., *signSGD: Compressed Optimisation for Non-Convex Problems*,
    arXiv 1802.04434.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        beta: $\beta$, the decay of the average gradient.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Signum(1e-4)
    """

    learning_rate: NonNegative
    beta: Decay = 0.9
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False
    scales_like: ClassVar[str | None] = "adam"
    reads_age: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> SignumState:
        return SignumState(jnp.zeros_like(param))

    def direction(
        self, grad: Array, state: SignumState, leaf: Leaf
    ) -> tuple[Array, SignumState]:
        mean = ema(state.ema, grad, self.beta)
        return jnp.sign(mean), SignumState(mean)
