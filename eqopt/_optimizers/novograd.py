from dataclasses import KW_ONLY
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._fields.checked import is_zero
from .._numerics.arithmetic import bounded
from .._numerics.norm import clip_to
from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractLeafTransform,
    AbstractLeafwise,
    AbstractRule,
    Fraction,
    Leaf,
    Mask,
    NonNegative,
    Step,
    Summary,
    ema,
    mask_field,
    norm,
)
from ._formulas import divide_by_root


class NovoGradState(AbstractCountedState):
    """The momentum, `mu`, and one average squared norm per parameter, `nu`."""

    mu: PyTree
    nu: Summary


class AbstractNovoGrad(AbstractLeafwise[NovoGradState]):
    b1: eqx.AbstractVar[Any]
    b2: eqx.AbstractVar[Any]
    eps: eqx.AbstractVar[Any]
    eps_root: eqx.AbstractVar[Any]

    bounds_gradients: ClassVar[bool] = False  # it bounds their norm

    def init_leaf(self, param: Array) -> NovoGradState:
        return NovoGradState(jnp.zeros_like(param), jnp.zeros((), param.real.dtype))

    def _advance(
        self, grad: Array, state: NovoGradState, leaf: Leaf, decay: Any
    ) -> NovoGradState:
        size = norm(grad)
        limit = bounded(size)
        nu = ema(state.nu, limit**2, jnp.where(leaf.t.max() == 1, 0, self.b2))
        scale = divide_by_root(
            clip_to(jnp.ones_like(size), size, limit), nu, self.eps, self.eps_root
        )
        mu = self.b1 * state.mu + scale * grad
        return NovoGradState(mu if is_zero(decay) else mu + decay * leaf.param, nu)


class NovoGrad(AbstractNovoGrad, AbstractRule[NovoGradState]):
    r"""Momentum of gradients that are normalised for each parameter separately.

    $$v \leftarrow \beta_2 v + (1 - \beta_2) \|g\|^2, \qquad
    u = m \leftarrow \beta_1 m
    + \frac{g}{\sqrt{v + \epsilon_\text{root}} + \epsilon} + \lambda w$$

    The first step sets $v = \|g\|^2$. The decay acts only through the momentum.

    From Ginsburg et al., *Stochastic Gradient Methods with Layer-wise Adaptive Moments
    for Training of Deep Networks*, arXiv 1905.11286.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: $\beta_1$, the momentum.
        b2: $\beta_2$, the decay of the average squared norm.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.
        weight_decay: $\lambda$, on the weights that are added to the momentum.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.NovoGrad(0.01, weight_decay=1e-3)
    """

    learning_rate: NonNegative
    b1: Fraction = 0.9
    b2: Fraction = 0.25
    eps: NonNegative = 1e-6
    eps_root: NonNegative = 0.0
    weight_decay: NonNegative = 0.0
    _: KW_ONLY
    mask: Mask = mask_field()

    def direction(
        self, grad: Array, state: NovoGradState, leaf: Leaf
    ) -> tuple[Step, NovoGradState]:
        state = self._advance(grad, state, leaf, leaf.weight_decay)
        return Step(state.mu, self.learning_rate), state


class ScaleByNovograd(AbstractNovoGrad, AbstractLeafTransform[NovoGradState]):
    r"""The direction of `NovoGrad`, as a stage of a `Chain`.

    Args:
        b1: $\beta_1$, the momentum.
        b2: $\beta_2$, the decay of the average squared norm.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.
        weight_decay: $\lambda$, on the weights that are added to the momentum.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Chain(eqopt.ScaleByNovograd(), eqopt.ScaleByLearningRate(1e-3))
    """

    b1: Fraction = 0.9
    b2: Fraction = 0.25
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    weight_decay: NonNegative = 0.0

    def direction(
        self, grad: Array, state: NovoGradState, leaf: Leaf
    ) -> tuple[Array, NovoGradState]:
        state = self._advance(grad, state, leaf, self.weight_decay)
        return state.mu, state
