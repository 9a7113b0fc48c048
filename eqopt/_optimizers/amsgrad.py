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
    Leaf,
    Mask,
    NonNegative,
    Sensitive,
    abs2,
    debias,
    ema,
    mask_field,
)
from ._formulas import divide_by_root


class AMSGradState(AbstractCountedState):
    """Adam's `mu` and `nu`, and the largest second moment so far, `nu_max`."""

    mu: PyTree
    nu: PyTree
    nu_max: Sensitive


class AbstractAMSGrad(AbstractLeafwise[AMSGradState]):
    b1: eqx.AbstractVar[Any]
    b2: eqx.AbstractVar[Any]
    eps: eqx.AbstractVar[Any]
    eps_root: eqx.AbstractVar[Any]
    bias_correction_mu: eqx.AbstractVar[bool]
    bias_correction_nu: eqx.AbstractVar[bool]

    flattenable: ClassVar[bool] = True

    def init_leaf(self, param: Array) -> AMSGradState:
        return AMSGradState(*map(jnp.zeros_like, (param, param.real, param.real)))

    def direction(
        self, grad: Array, state: AMSGradState, leaf: Leaf
    ) -> tuple[Array, AMSGradState]:
        mu = ema(state.mu, grad, self.b1)
        nu = ema(state.nu, abs2(grad), self.b2)
        mean = debias(mu, self.b1, leaf.t) if self.bias_correction_mu else mu
        square = debias(nu, self.b2, leaf.t) if self.bias_correction_nu else nu
        nu_max = jnp.maximum(state.nu_max, square)
        u = divide_by_root(mean, nu_max, self.eps, self.eps_root)
        return u, AMSGradState(mu, nu, nu_max)


class AMSGrad(AbstractAMSGrad, AbstractRule[AMSGradState]):
    r"""`Adam` whose divisor never falls.

    With Adam's bias-corrected moments $\hat m$ and $\hat v$:

    $$\bar v \leftarrow \max(\bar v, \hat v), \qquad
    u = \frac{\hat m}{\sqrt{\bar v + \epsilon_\text{root}} + \epsilon}$$

    From Reddi et al., *On the Convergence of Adam and Beyond*, arXiv 1904.09237.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.
        bias_correction_mu: Whether to apply bias correction to the average gradient.
        bias_correction_nu: Whether to debias the average square.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.AMSGrad(1e-3)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    _: KW_ONLY
    bias_correction_mu: bool = eqx.field(default=True, static=True)
    bias_correction_nu: bool = eqx.field(default=True, static=True)
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    scales_like: ClassVar[str | None] = "adam"


class ScaleByAmsgrad(AbstractAMSGrad, AbstractLeafTransform[AMSGradState]):
    r"""The direction of `AMSGrad`, as a stage of a `Chain`.

    Args:
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.
        bias_correction_mu: Whether to apply bias correction to the average gradient.
        bias_correction_nu: Whether to debias the average square.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Chain(eqopt.ScaleByAmsgrad(), eqopt.ScaleByLearningRate(1e-3))
    """

    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    _: KW_ONLY
    bias_correction_mu: bool = eqx.field(default=True, static=True)
    bias_correction_nu: bool = eqx.field(default=True, static=True)
