from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array

from .._numerics.arrays import widen
from .._numerics.rounding import fold, round_randomly, salt_words
from .._numerics.trees import dotted, leaves
from .._protocol.state import Random, increment, zero_count
from .._typing import KeyPath, Params, PyTree
from .writes import AbstractWidening, AbstractWriteState


class StochasticRoundingState(AbstractWriteState):
    """The state of `StochasticRounding`, whose `count` and `key` seed the rounding."""

    count: Random
    key: Random
    inner_state: Any


class StochasticRounding(AbstractWidening[StochasticRoundingState]):
    r"""Round 16-bit weights up or down at random, so that small updates are not lost.

    16-bit weights are already rounded stochastically by default. This wrapper lets you
    set the seed, and gives `inner` the weights in float32.

    With $a \le w + d \le b$ the representable values on either side of the updated
    weight,

    $$w \leftarrow b \text{ with probability } \frac{w + d - a}{b - a},
    \text{ and otherwise } a.$$

    It needs no memory for each weight. The random bits are a hash of the key, the step
    count, the parameter's path and the element's index, so replicas agree and a resumed
    run is reproducible.

    From Zamirai et al., *Revisiting BFloat16 Training*, arXiv 2010.06192.

    Args:
        inner: An optimizer or an Optax transformation.
        seed: The seed of the random bits, used unless `init` is given a `key`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.StochasticRounding(eqopt.SGD(1e-3))
        >>> w = jnp.ones(10_000, jnp.bfloat16)
        >>> w, _ = opt.step(w, w, opt.init(w))
        >>> print(f"{w.mean(dtype=jnp.float32):.3f}")
        0.999
    """

    seed: int = eqx.field(default=0, static=True)

    def _start(
        self, weights: PyTree, key: Array | None, inner_state: Any
    ) -> StochasticRoundingState:
        key = salt_words(key, self.seed)
        return StochasticRoundingState(zero_count(), key, inner_state)

    def _read(self, weights: PyTree, state: StochasticRoundingState) -> PyTree:
        return jax.tree.map(widen, weights)

    def _write(
        self, values: Params, weights: Params, state: StochasticRoundingState
    ) -> tuple[PyTree, StochasticRoundingState]:
        salt, old = fold(*state.key, state.count, "weights"), leaves(weights)

        def write(path: KeyPath, x: Array) -> Array:
            return round_randomly(x, old[path].dtype, fold(salt, dotted(path)))

        state = StochasticRoundingState(
            increment(state.count), state.key, state.inner_state
        )
        return jax.tree.map_with_path(write, values), state
