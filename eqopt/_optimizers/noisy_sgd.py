from dataclasses import KW_ONLY
from typing import ClassVar

from .._numerics.random import Seed, key_data
from .._transforms.noise import AddNoiseState, noisy
from .._typing import PyTree
from ..extend import (
    AbstractTreeRule,
    Context,
    InitContext,
    Mask,
    NonNegative,
    Updates,
    mask_field,
)


class NoisySGD(AbstractTreeRule[AddNoiseState]):
    r"""Gradient descent after `AddNoise`, whose arguments it takes.

    $$u = g + \mathcal N(0, \text{eta} / t^\gamma)$$

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        eta: The variance of the noise at the first step.
        gamma: The exponent $\gamma$ of the variance's decay.
        key: A seed or a key, unless `init` is given one.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import jax, eqopt
        >>> opt = eqopt.NoisySGD(0.1, key=jax.random.key(0))
    """

    learning_rate: NonNegative
    eta: NonNegative = 0.01
    gamma: NonNegative = 0.55
    key: Seed = 0
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False

    def init_state(self, context: InitContext) -> AddNoiseState:
        return AddNoiseState(key_data(self.key if context.key is None else context.key))

    def direction(
        self, grads: Updates, state: AddNoiseState, context: Context
    ) -> tuple[PyTree, AddNoiseState]:
        grads, state = noisy(grads, state, context.t, self.eta, self.gamma)
        return context.steps(grads, self.learning_rate, self.weight_decay), state
