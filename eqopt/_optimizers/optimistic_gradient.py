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
    Hyper,
    Leaf,
    Mask,
    NonNegative,
    mask_field,
)


class OptimisticGradientState(AbstractCountedState):
    """`previous_gradient` is the gradient of the last step."""

    previous_gradient: PyTree


def extrapolated(x: Array, previous: Array, t: Array, alpha: Any, beta: Any) -> Array:
    """`alpha * x`, plus `beta` times the change in `x` if there was a step before."""
    return alpha * x + jnp.where(t == 1, 0, beta) * (x - previous)


class AbstractOptimisticGradient(AbstractLeafwise[OptimisticGradientState]):
    alpha: eqx.AbstractVar[Any]
    beta: eqx.AbstractVar[Any]

    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> OptimisticGradientState:
        return OptimisticGradientState(jnp.zeros_like(param))

    def direction(
        self, grad: Array, state: OptimisticGradientState, leaf: Leaf
    ) -> tuple[Array, OptimisticGradientState]:
        u = extrapolated(grad, state.previous_gradient, leaf.t, self.alpha, self.beta)
        return u, OptimisticGradientState(grad)


class OptimisticGradientDescent(
    AbstractOptimisticGradient, AbstractRule[OptimisticGradientState]
):
    r"""Extrapolate the gradient, which damps the cycling of min-max games.

    $$u = \alpha g_t + \beta (g_t - g_{t-1}), \qquad g_0 = g_1$$

    From Mokhtari et al., *A Unified Analysis of Extra-gradient and Optimistic Gradient
    Methods for Saddle Point Problems: Proximal Point Approach*, arXiv 1901.08511.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        alpha: $\alpha$, the weight of the present direction.
        beta: $\beta$, the weight of its change since the last step.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.OptimisticGradientDescent(0.1)
    """

    learning_rate: NonNegative
    alpha: NonNegative = 1.0
    beta: Hyper = 1.0
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()


class ScaleByOptimisticGradient(
    AbstractOptimisticGradient, AbstractLeafTransform[OptimisticGradientState]
):
    r"""The direction of `OptimisticGradientDescent`, as a stage of a `Chain`.

    Args:
        alpha: $\alpha$, the weight of the present direction.
        beta: $\beta$, the weight of its change since the last step.

    Examples:
        >>> import eqopt
        >>> stage = eqopt.ScaleByOptimisticGradient()
        >>> opt = eqopt.Chain(stage, eqopt.ScaleByLearningRate(1e-3))
    """

    alpha: NonNegative = 1.0
    beta: Hyper = 1.0
