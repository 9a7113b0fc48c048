from dataclasses import KW_ONLY
from typing import ClassVar

from jaxtyping import Array

from .._bases.tree import AbstractGlobal, Context
from .._core.fields import NonNegative
from .._core.masks import Mask, mask_field
from .._core.random import Seed, key_data
from .._transforms.noise import AddNoiseState, noisy
from .._typing import PyTree


class NoisySGD(AbstractGlobal[AddNoiseState]):
    r"""Gradient descent after `AddNoise`, whose arguments it takes.

    $$u = g + \mathcal N(0, \text{eta} / t^\gamma)$$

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

    bounds_gradients: ClassVar[bool] = False

    def _start(self, weights: PyTree, key: Array | None) -> AddNoiseState:
        return AddNoiseState(key_data(self.key if key is None else key))

    def _advance(
        self, grads: PyTree, state: AddNoiseState, view: Context
    ) -> tuple[PyTree, AddNoiseState]:
        grads, state = noisy(grads, state, view.params, self.eta, self.gamma)
        return view.steps(grads, self.learning_rate, self.weight_decay), state
