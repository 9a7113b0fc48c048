from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.arrays import like, widen, zeros_like
from .._core.bridge import as_optimizer
from .._core.optimizer import AbstractOptimizer
from .._core.trees import each, unzip
from .._typing import PyTree
from ._rounding import round_nearest
from ._writes import AbstractCarefulWrite, AbstractWriteState


class KahanState(AbstractWriteState):
    """The state of `Kahan`. `compensation` is what each 16-bit weight lacks."""

    compensation: PyTree
    inner_state: Any


def _join(weight: Array, lost: Array) -> Array:
    return widen(weight) + widen(lost)


def _split(x: Array, weight: Array, lost: Array) -> tuple[Array, Array]:
    # Stored once, or XLA copies both results, since each would read both old values.
    x = jax.lax.optimization_barrier(x)
    rounded = round_nearest(x, weight.dtype)
    # Rounding the rest may make a tie. Settle it now, so that a step of zero does not.
    x = rounded + round_nearest(x - rounded, jnp.bfloat16)
    rounded = round_nearest(x, weight.dtype)
    return rounded, like(x - rounded, lost)


class Kahan(AbstractCarefulWrite[KahanState]):
    r"""Keep what rounding took from each 16-bit weight, and add it to the next step.

    $$x = w + c + d, \qquad w \leftarrow \operatorname{round}(x), \qquad
    c \leftarrow x - w$$

    $c$ costs two bytes a weight. It is bfloat16 for float16 weights too, where float16
    would underflow. From Zamirai et al., *Revisiting BFloat16 Training*,
    arXiv 2010.06192.

    Args:
        inner: An optimizer or an Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.Kahan(eqopt.SGD(2**-10)), jnp.ones(1, jnp.bfloat16)
        >>> w, state = opt.step(w, w, opt.init(w))
        >>> print(w, state.compensation * 2**10)
        [1] [-1]
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)

    def _start(
        self, weights: PyTree, key: Array | None, inner_state: Any
    ) -> KahanState:
        zeros = jax.tree.map(lambda w: zeros_like(w, jnp.bfloat16), weights)
        return KahanState(zeros, inner_state)

    def _read(self, weights: PyTree, state: KahanState) -> PyTree:
        return each(_join, weights, state.compensation)

    def _write(
        self, values: PyTree, weights: PyTree, state: KahanState, inner_state: Any
    ) -> tuple[PyTree, KahanState]:
        new, lost = unzip(each(_split, values, weights, state.compensation), values)
        return new, KahanState(eqx.combine(lost, state.compensation), inner_state)
