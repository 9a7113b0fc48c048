from dataclasses import KW_ONLY
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractLeafTransform,
    AbstractLeafwise,
    AbstractRule,
    Decay,
    Fraction,
    Leaf,
    Mask,
    NonNegative,
    debias,
    divide,
    ema,
    mask_field,
)


class AdamaxState(AbstractCountedState):
    """The average gradient, `mu`, and a decaying maximum of its size, `nu`."""

    mu: PyTree
    nu: PyTree


class AbstractAdamax(AbstractLeafwise[AdamaxState]):
    b1: eqx.AbstractVar[Any]
    b2: eqx.AbstractVar[Any]
    eps: eqx.AbstractVar[Any]

    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> AdamaxState:
        return AdamaxState(jnp.zeros_like(param), jnp.zeros_like(param.real))

    def direction(
        self, grad: Array, state: AdamaxState, leaf: Leaf
    ) -> tuple[Array, AdamaxState]:
        mu = ema(state.mu, grad, self.b1)
        nu = jnp.maximum(self.b2 * state.nu, jnp.abs(grad) + self.eps)
        return divide(debias(mu, self.b1, leaf.t), nu), AdamaxState(mu, nu)


class Adamax(AbstractAdamax, AbstractRule[AdamaxState]):
    r"""`Adam` with a decaying maximum in place of the root mean square.

    $$m \leftarrow \beta_1 m + (1 - \beta_1) g, \qquad
    v \leftarrow \max(\beta_2 v, |g| + \epsilon), \qquad
    u = \frac{m}{(1 - \beta_1^t) v}$$

    From Kingma and Ba, *Adam: A Method for Stochastic Optimization*, arXiv 1412.6980.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: $\beta_2$, the decay of the maximum.
        eps: A small $\epsilon$ that prevents division by zero.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Adamax(2e-3)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Fraction = 0.999
    eps: NonNegative = 1e-8
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    scales_like: ClassVar[str | None] = "adam"


class AdamaxW(AbstractAdamax, AbstractRule[AdamaxState]):
    r"""`Adamax` with decoupled weight decay: $w \leftarrow w - \eta (u + \lambda w)$.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: $\beta_2$, the decay of the maximum.
        eps: A small $\epsilon$ that prevents division by zero.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.AdamaxW(2e-3, weight_decay=0.1, mask=eqopt.select.matrices)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Fraction = 0.999
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 1e-4
    mask: Mask = mask_field()

    scales_like: ClassVar[str | None] = "adam"


class ScaleByAdamax(AbstractAdamax, AbstractLeafTransform[AdamaxState]):
    r"""The direction of `Adamax`, as a stage of a `Chain`.

    Args:
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: $\beta_2$, the decay of the maximum.
        eps: A small $\epsilon$ that prevents division by zero.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Chain(eqopt.ScaleByAdamax(), eqopt.ScaleByLearningRate(1e-3))
    """

    b1: Decay = 0.9
    b2: Fraction = 0.999
    eps: NonNegative = 1e-8
