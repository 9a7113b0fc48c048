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
    r"""`AdamW` that slows a leaf whose gradient has outgrown its second moment.

    Each leaf's rate, for its decay too, is divided by

    $$\max\left(1, \sqrt{\operatorname{mean}
    \frac{|g|^2}{\max(\hat v, \epsilon^2)}}\right)$$

    From Wortsman et al., *Stable and low-precision training for large-scale
    vision-language models*, arXiv 2304.13013.

    Args:
        learning_rate: The step size $\eta$.
        b1: $\beta_1$, the decay of the average gradient.
        b2: $\beta_2$, the decay of the average square.
        eps: $\epsilon$, which keeps the divisor from zero.
        weight_decay: $\lambda$. Each step also takes $\eta \lambda w$ from a weight.
        mask: The leaves that decay; by default all.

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
