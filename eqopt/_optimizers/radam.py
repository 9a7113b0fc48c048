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
    debias,
    divide,
    mask_field,
    sqrt,
)
from ._formulas import corrected
from .adam import adam


class RAdamState(AbstractCountedState):
    """The averages of the gradient, `mu`, and of its square, `nu`."""

    mu: PyTree
    nu: PyTree


class AbstractRAdam(AbstractLeafwise[RAdamState]):
    b1: eqx.AbstractVar[Any]
    b2: eqx.AbstractVar[Any]
    eps: eqx.AbstractVar[Any]
    eps_root: eqx.AbstractVar[Any]
    threshold: eqx.AbstractVar[Any]
    nesterov: eqx.AbstractVar[bool]

    flattenable: ClassVar[bool] = True

    def init_leaf(self, param: Array) -> RAdamState:
        return RAdamState(jnp.zeros_like(param), jnp.zeros_like(param.real))

    def direction(
        self, grad: Array, state: RAdamState, leaf: Leaf
    ) -> tuple[Array, RAdamState]:
        t = leaf.t
        u, mu, nu = adam(
            grad, state, t, self.b1, self.b2, self.eps, self.eps_root, self.nesterov
        )
        limit = 2 / (1 - self.b2) - 1
        rho = limit - 2 * (debias(t, self.b2, t) - t)
        square = divide((rho - 4) * (rho - 2) * limit, (limit - 4) * (limit - 2) * rho)
        rectified = sqrt(jnp.maximum(square, 0)) * u
        mean = corrected(mu, grad, self.b1, t, self.nesterov)
        return jnp.where(rho >= self.threshold, rectified, mean), RAdamState(mu, nu)


class RAdam(AbstractRAdam, AbstractRule[RAdamState]):
    r"""`Adam` with a built-in warm-up, for as long as its second moment is noisy.

    With Adam's direction $a$ and $\rho_\infty = 2 / (1 - \beta_2) - 1$:

    $$\rho = \rho_\infty - \frac{2 t \beta_2^t}{1 - \beta_2^t}, \qquad
    u = a \sqrt{\frac{(\rho - 4)(\rho - 2) \rho_\infty}
    {(\rho_\infty - 4)(\rho_\infty - 2) \rho}}$$

    While $\rho$ is below `threshold`, $u$ is the debiased average gradient.

    From Liu et al., *On the Variance of the Adaptive Learning Rate and Beyond*,
    arXiv 1908.03265.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.
        threshold: The $\rho$ from which the step is adaptive.
        nesterov: Whether to use Nesterov's momentum, which looks a step ahead.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.RAdam(1e-3)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    threshold: NonNegative = 5.0
    _: KW_ONLY
    nesterov: bool = eqx.field(default=False, static=True)
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    scales_like: ClassVar[str | None] = "adam"


class ScaleByRadam(AbstractRAdam, AbstractLeafTransform[RAdamState]):
    r"""The direction of `RAdam`, as a stage of a `Chain`.

    Args:
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.
        threshold: The $\rho$ from which the step is adaptive.
        nesterov: Whether to use Nesterov's momentum, which looks a step ahead.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Chain(eqopt.ScaleByRadam(), eqopt.ScaleByLearningRate(1e-3))
    """

    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    threshold: NonNegative = 5.0
    _: KW_ONLY
    nesterov: bool = eqx.field(default=False, static=True)
