from dataclasses import KW_ONLY
from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractRule,
    Decay,
    Leaf,
    Mask,
    NonNegative,
    Step,
    abs2,
    debias,
    divide,
    mask_field,
)
from .adam import adam


class StableAdamWState(AbstractCountedState):
    """The averages of the gradient, `mu`, and of its square, `nu`."""

    mu: PyTree
    nu: PyTree


class StableAdamW(AbstractRule[StableAdamWState]):
    r"""`AdamW` that slows a parameter whose gradient has outgrown its second moment.

    Each parameter's learning rate, also in its weight decay, is divided by

    $$\max\left(1, \sqrt{\operatorname{mean}
    \frac{|g|^2}{\max(\hat v, \epsilon^2)}}\right)$$

    From Wortsman et al., *Stable and low-precision training for large-scale
    vision-language models*, arXiv 2304.13013.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.StableAdamW(1e-3, weight_decay=0.1)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.99
    eps: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0
    _: KW_ONLY
    mask: Mask = mask_field()

    scales_like: ClassVar[str | None] = "adam"

    def init_leaf(self, param: Array) -> StableAdamWState:
        return StableAdamWState(jnp.zeros_like(param), jnp.zeros_like(param.real))

    def direction(
        self, grad: Array, state: StableAdamWState, leaf: Leaf
    ) -> tuple[Step, StableAdamWState]:
        u, mu, nu = adam(grad, state, leaf.t, self.b1, self.b2, self.eps)
        expected = jnp.maximum(debias(nu, self.b2, leaf.t), self.eps**2)
        surprise = jnp.sum(divide(abs2(grad), expected)) / max(grad.size, 1)
        rate = self.learning_rate * lax.rsqrt(jnp.maximum(surprise, 1))
        return Step(u, rate, leaf.weight_decay), StableAdamWState(mu, nu)
