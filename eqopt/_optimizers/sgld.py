from dataclasses import KW_ONLY
from typing import ClassVar

from jaxtyping import Array

from .._numerics.random import Seed, standard_normal
from ..extend import (
    AbstractCountedState,
    AbstractRule,
    Leaf,
    Mask,
    NonNegative,
    Random,
    divide,
    mask_field,
    sqrt,
)


class SGLDState(AbstractCountedState):
    """`key` is where the noise comes from."""

    key: Random = None


class SGLD(AbstractRule[SGLDState]):
    r"""Stochastic gradient Langevin dynamics, whose weights sample a posterior.

    $$w \leftarrow w - \eta (g + \lambda w) + \sqrt{2 \eta T} \, \mathcal N(0, 1)$$

    The loss must estimate the negative log posterior of the whole data set, so multiply
    a batch's mean by the number of examples. The samples are exact as $\eta \to 0$.

    From Welling and Teh, *Bayesian Learning via Stochastic Gradient Langevin Dynamics*,
    2011.

    Args:
        learning_rate: The step size $\eta$, a number or a schedule.
        temperature: The temperature $T$. At 0 this is gradient descent.
        weight_decay: $\lambda$, the precision of a Gaussian prior.
        mask: The parameters that have that prior, or `None` for all.
        seed: A PRNG key or an integer seed. A `key` passed to `init` overrides it.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> def loss(w):
        ...     return jnp.sum(w**2) / 2
        >>> w, *_ = eqopt.run(loss, jnp.zeros(10_000), eqopt.SGLD(0.02), steps=300)
        >>> print(f"{w.std():.1f}")
        1.0
    """

    learning_rate: NonNegative
    temperature: NonNegative = 1.0
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()
    seed: Seed = 0

    samples: ClassVar[bool] = True
    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> SGLDState:
        return SGLDState()

    def direction(
        self, grad: Array, state: SGLDState, leaf: Leaf
    ) -> tuple[Array, SGLDState]:
        rate = self.learning_rate
        rate = rate if leaf.rate_factor is None else rate * leaf.rate_factor
        size = sqrt(divide(2 * self.temperature, rate))
        return grad - size * standard_normal(leaf.key, grad), state
