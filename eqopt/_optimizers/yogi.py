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
    abs2,
    debias,
    ema,
    mask_field,
)
from ._formulas import divide_by_root


class YogiState(AbstractCountedState):
    """The average gradient, `mu`, and an estimate of its square, `nu`."""

    mu: PyTree
    nu: PyTree


class AbstractYogi(AbstractLeafwise[YogiState]):
    b1: eqx.AbstractVar[Any]
    b2: eqx.AbstractVar[Any]
    eps: eqx.AbstractVar[Any]
    eps_root: eqx.AbstractVar[Any]
    initial_accumulator_value: eqx.AbstractVar[Any]

    flattenable: ClassVar[bool] = True

    def init_leaf(self, param: Array) -> YogiState:
        nu = jnp.full_like(param.real, self.initial_accumulator_value)
        return YogiState(jnp.zeros_like(param), nu)

    def direction(
        self, grad: Array, state: YogiState, leaf: Leaf
    ) -> tuple[Array, YogiState]:
        square = abs2(grad)
        mu = ema(state.mu, grad, self.b1)
        nu = state.nu + (1 - self.b2) * jnp.sign(square - state.nu) * square
        mean, square = debias(mu, self.b1, leaf.t), debias(nu, self.b2, leaf.t)
        return divide_by_root(mean, square, self.eps, self.eps_root), YogiState(mu, nu)


class Yogi(AbstractYogi, AbstractRule[YogiState]):
    r"""`Adam` with a second moment that changes additively, and so falls slowly.

    $$v \leftarrow v + (1 - \beta_2) \operatorname{sign}(|g|^2 - v) |g|^2$$

    From Zaheer et al., *Adaptive Methods for Nonconvex Optimization*, 2018.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.
        initial_accumulator_value: Where both averages start.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Yogi(0.01)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-3
    _: KW_ONLY
    eps_root: NonNegative = 0.0
    initial_accumulator_value: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    scales_like: ClassVar[str | None] = "adam"


class ScaleByYogi(AbstractYogi, AbstractLeafTransform[YogiState]):
    r"""The direction of `Yogi`, as a stage of a `Chain`.

    Args:
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.
        initial_accumulator_value: Where both averages start.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Chain(eqopt.ScaleByYogi(), eqopt.ScaleByLearningRate(1e-3))
    """

    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-3
    eps_root: NonNegative = 0.0
    initial_accumulator_value: NonNegative = 1e-6
