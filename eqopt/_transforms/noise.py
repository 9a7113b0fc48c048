from typing import Any, ClassVar

import jax
from jaxtyping import Array

from .._numerics.random import Seed, draw, key_data
from ..extend import (
    AbstractCountedState,
    AbstractTransform,
    Context,
    InitContext,
    NonNegative,
    Random,
    Updates,
    each,
    sqrt,
    widen,
)


class AddNoiseState(AbstractCountedState):
    """`rng_key` is the data of the next step's key."""

    rng_key: Random


def noisy(
    grads: Updates, state: AddNoiseState, t: Array, eta: Any, gamma: Any
) -> tuple[Updates, AddNoiseState]:
    def normal(key: Array, grad: Array) -> Array:
        return jax.random.normal(key, grad.shape, grad.dtype)

    grads, deviation = jax.tree.map(widen, grads), sqrt(eta / t**gamma)
    noise, key = draw(normal, state.rng_key, grads)
    noised = each(lambda g, x: g + deviation.astype(x.dtype) * x, grads, noise)
    return noised, AddNoiseState(key)


class AddNoise(AbstractTransform[AddNoiseState]):
    r"""Add Gaussian noise to the gradients, with a variance that decays over time.

    $$g \leftarrow g + \mathcal N(0, \eta / t^\gamma)$$

    From Neelakantan et al., *Adding Gradient Noise Improves Learning for Very Deep
    Networks*, arXiv 1511.06807.

    Args:
        eta: The variance $\eta$ at the first step.
        gamma: The exponent $\gamma$ of the variance's decay.
        key: A PRNG key or an integer seed. A `key` passed to `init` overrides it.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Chain(
        ...     eqopt.AddNoise(eta=0.01, gamma=0.55, key=7), eqopt.Adam(1e-3)
        ... )
    """

    eta: NonNegative
    gamma: NonNegative
    key: Seed = 0

    flattenable: ClassVar[bool] = True

    def init_state(self, context: InitContext) -> AddNoiseState:
        return AddNoiseState(key_data(self.key if context.key is None else context.key))

    def transform(
        self, grads: Updates, state: AddNoiseState, context: Context
    ) -> tuple[Updates, AddNoiseState]:
        return noisy(grads, state, context.t, self.eta, self.gamma)
