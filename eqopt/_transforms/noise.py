from typing import Any, ClassVar

import jax
from jaxtyping import Array

from .._core.arrays import cast_like, working_dtype
from .._core.call import Call
from .._core.fields import NonNegative, resolve_schedules
from .._core.numerics import sqrt
from .._core.optimizer import AbstractStage
from .._core.random import KeyData, Seed, draw, key_data
from .._core.scalars import scalar
from .._core.state import AbstractCountedState, increment, zero_count
from .._core.trees import each
from .._typing import PyTree


class AddNoiseState(AbstractCountedState):
    """`rng_key` is the data of the next step's key."""

    rng_key: KeyData


def noisy(
    grads: PyTree, state: AddNoiseState, params: PyTree, eta: Any, gamma: Any
) -> tuple[PyTree, AddNoiseState]:
    def normal(key: Array, weight: Array) -> Array:
        return jax.random.normal(key, weight.shape, working_dtype(weight))

    deviation = sqrt(eta / (scalar(state.count, params) + 1) ** gamma)
    noise, key = draw(normal, state.rng_key, params)
    grads = each(lambda g, x: cast_like(g + deviation * x, x), grads, noise)
    return grads, AddNoiseState(key, count=increment(state.count))


class AddNoise(AbstractStage[AddNoiseState]):
    r"""Add Gaussian noise whose variance falls over time.

    $$g \leftarrow g + \mathcal N(0, \eta / t^\gamma)$$

    From Neelakantan et al., *Adding Gradient Noise Improves Learning for Very Deep
    Networks*, arXiv 1511.06807.

    Args:
        eta: $\eta$, the first step's variance.
        gamma: $\gamma$.
        key: A key or a seed. A `key` given to `init` takes its place.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Chain(eqopt.AddNoise(0.01, 0.55, key=7), eqopt.Adam(1e-3))
    """

    eta: NonNegative
    gamma: NonNegative
    key: Seed = 0

    flattenable: ClassVar[bool] = True

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> AddNoiseState:
        seed = self.key if key is None else key
        return AddNoiseState(key_data(seed), count=zero_count())

    def _apply(
        self, grads: PyTree, state: AddNoiseState, params: PyTree, call: Call
    ) -> tuple[PyTree, AddNoiseState]:
        stage = resolve_schedules(self, state.count)
        grads, state = noisy(grads, state, params, stage.eta, stage.gamma)
        return call.emit(grads, params), state
