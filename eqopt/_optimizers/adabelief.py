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
from ._formulas import corrected, divide_by_root


class AdaBeliefState(AbstractCountedState):
    """The average gradient, `mu`, and the average squared deviation from it, `nu`."""

    mu: PyTree
    nu: PyTree


class AbstractAdaBelief(AbstractLeafwise[AdaBeliefState]):
    b1: eqx.AbstractVar[Any]
    b2: eqx.AbstractVar[Any]
    eps: eqx.AbstractVar[Any]
    eps_root: eqx.AbstractVar[Any]
    nesterov: eqx.AbstractVar[bool]

    flattenable: ClassVar[bool] = True

    def init_leaf(self, param: Array) -> AdaBeliefState:
        return AdaBeliefState(jnp.zeros_like(param), jnp.zeros_like(param.real))

    def direction(
        self, grad: Array, state: AdaBeliefState, leaf: Leaf
    ) -> tuple[Array, AdaBeliefState]:
        mu = ema(state.mu, grad, self.b1)
        nu = ema(state.nu, abs2(grad - mu), self.b2) + self.eps_root
        mean = corrected(mu, grad, self.b1, leaf.t, self.nesterov)
        variance = debias(nu, self.b2, leaf.t)
        return divide_by_root(mean, variance, self.eps), AdaBeliefState(mu, nu)


class AdaBelief(AbstractAdaBelief, AbstractRule[AdaBeliefState]):
    r"""`Adam` that divides by the gradient's deviation from its average.

    $$m \leftarrow \beta_1 m + (1 - \beta_1) g, \qquad
    v \leftarrow \beta_2 v + (1 - \beta_2) |g - m|^2 + \epsilon_\text{root}$$

    $$u = \frac{m / (1 - \beta_1^t)}{\sqrt{v / (1 - \beta_2^t)} + \epsilon}$$

    From Zhuang et al., *AdaBelief Optimizer: Adapting Stepsizes by the Belief in
    Observed Gradients*, arXiv 2010.07468.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: $\beta_2$, the decay of the average squared deviation.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: $\epsilon_\text{root}$, added to $v$ at each step.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        weight_decay_mask: The parameters that get weight decay; by default all.
        nesterov: Whether to use Nesterov's momentum, which looks a step ahead.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.AdaBelief(1e-3, weight_decay=0.01)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-16
    eps_root: NonNegative = 1e-16
    weight_decay: NonNegative | None = None
    weight_decay_mask: Mask = mask_field()
    _: KW_ONLY
    nesterov: bool = eqx.field(default=False, static=True)

    scales_like: ClassVar[str | None] = "adam"

    @property
    def mask(self) -> Mask:
        return self.weight_decay_mask


class ScaleByBelief(AbstractAdaBelief, AbstractLeafTransform[AdaBeliefState]):
    r"""The direction of `AdaBelief`, as a stage of a `Chain`.

    Args:
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: $\beta_2$, the decay of the average squared deviation.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: $\epsilon_\text{root}$, added to $v$ at each step.
        nesterov: Whether to use Nesterov's momentum, which looks a step ahead.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Chain(eqopt.ScaleByBelief(), eqopt.ScaleByLearningRate(1e-3))
    """

    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-16
    eps_root: NonNegative = 1e-16
    _: KW_ONLY
    nesterov: bool = eqx.field(default=False, static=True)
