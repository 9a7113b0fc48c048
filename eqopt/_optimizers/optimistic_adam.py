from dataclasses import KW_ONLY
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractRule,
    Decay,
    Hyper,
    Leaf,
    Mask,
    NonNegative,
    mask_field,
)
from .adam import adam
from .optimistic_gradient import extrapolated


class OptimisticAdamState(AbstractCountedState):
    """Adam's `mu` and `nu`, and its last direction, `previous_gradient`."""

    mu: PyTree
    nu: PyTree
    previous_gradient: PyTree


class OptimisticAdam(AbstractRule[OptimisticAdamState]):
    r"""Extrapolate Adam's direction $a$, which damps the cycling of min-max games.

    $$u = \alpha a_t + \beta (a_t - a_{t-1}), \qquad a_0 = a_1$$

    This is Optax's `optimistic_adam_v2`. For its deprecated `optimistic_adam`, pass
    `beta=optimism / learning_rate`.

    From Daskalakis et al., *Training GANs with Optimism*, arXiv 1711.00141.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        alpha: $\alpha$, the weight of the present direction.
        beta: $\beta$, the weight of its change since the last step.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.
        nesterov: Whether to use Nesterov's momentum, which looks a step ahead.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.OptimisticAdam(1e-4, b1=0.5)
    """

    learning_rate: NonNegative
    _: KW_ONLY
    alpha: NonNegative = 1.0
    beta: Hyper = 1.0
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    nesterov: bool = eqx.field(default=True, static=True)
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    flattenable: ClassVar[bool] = True

    def init_leaf(self, param: Array) -> OptimisticAdamState:
        return OptimisticAdamState(*map(jnp.zeros_like, (param, param.real, param)))

    def direction(
        self, grad: Array, state: OptimisticAdamState, leaf: Leaf
    ) -> tuple[Array, OptimisticAdamState]:
        a, mu, nu = adam(
            grad,
            state,
            leaf.t,
            self.b1,
            self.b2,
            self.eps,
            self.eps_root,
            self.nesterov,
        )
        u = extrapolated(a, state.previous_gradient, leaf.t, self.alpha, self.beta)
        return u, OptimisticAdamState(mu, nu, a)
