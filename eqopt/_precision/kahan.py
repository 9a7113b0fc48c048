import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import optimization_barrier
from jaxtyping import Array

from .._numerics.arrays import cast_like, widen, zeros_like
from .._numerics.rounding import round_nearest
from .._numerics.trees import each, is_none, unzip
from .._protocol.state import Precise
from .._typing import OptState, Params, PyTree
from .writes import AbstractWidening, AbstractWriteState, agreeing


class KahanState(AbstractWriteState):
    """The state of `Kahan`. `compensation` is each weight's rounding error."""

    compensation: Precise
    inner_state: OptState


def _join(weight: Array, lost: Array) -> Array:
    return agreeing(widen(weight) + widen(lost), weight)


@jax.jit  # so that it is traced once for each shape
def _split(x: Array, weight: Array, lost: Array) -> tuple[Array, Array]:
    rounded = round_nearest(x, weight.dtype)
    # Rounding the rest may make a tie. Settle it now, so that a step of zero does not.
    x = rounded + round_nearest(x - rounded, jnp.bfloat16)
    rounded = round_nearest(x, weight.dtype)
    return rounded, cast_like(x - rounded, lost)


def _split_in_turn(values: PyTree, weights: Params, compensation: PyTree) -> PyTree:
    """`_split` each leaf, in an order that lets a CPU share one float32 buffer.

    Both results read both old values, so to write them in place it must store `x`. An
    accelerator writes both in one kernel.
    """
    xs, structure = jax.tree.flatten(values, is_leaf=is_none)
    olds = map(structure.flatten_up_to, (weights, compensation))
    pairs: list[Any] = [None] * len(xs)
    last = 0
    for i, (x, weight, lost) in enumerate(zip(xs, *olds, strict=True)):
        if x is not None:
            one, pairs[last] = optimization_barrier((jnp.float32(1), pairs[last]))
            pairs[i], last = _split(optimization_barrier(x * one), weight, lost), i
    return structure.unflatten(pairs)


class Kahan(AbstractWidening[KahanState]):
    r"""Kahan summation: add each 16-bit weight's rounding error to its next update.

    $$x = w + c + d, \qquad w \leftarrow \operatorname{round}(x), \qquad
    c \leftarrow x - w$$

    Here $d$ is the update of `inner`. The compensation $c$ costs two bytes for each
    weight. It is stored in bfloat16 for float16 weights too, since float16 would
    underflow.

    From Zamirai et al., *Revisiting BFloat16 Training*, arXiv 2010.06192.

    Args:
        inner: An optimizer or an Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Kahan(eqopt.SGD(2**-10))
        >>> w = jnp.ones(1, jnp.bfloat16)
        >>> w, state = opt.step(w, w, opt.init(w))
        >>> print(w, state.compensation * 2**10)
        [1] [-1]
    """

    def _start(
        self, weights: Params, key: Array | None, inner_state: Any
    ) -> KahanState:
        zeros = jax.tree.map(lambda w: zeros_like(w, jnp.bfloat16), weights)
        return KahanState(zeros, inner_state)

    def _read(self, weights: Params, state: KahanState) -> PyTree:
        return each(_join, weights, state.compensation)

    def _write(
        self, values: Params, weights: Params, state: KahanState
    ) -> tuple[PyTree, KahanState]:
        trees = values, weights, state.compensation
        pairs = lax.platform_dependent(
            *trees, cpu=_split_in_turn, default=functools.partial(each, _split)
        )
        new, lost = unzip(pairs, values)
        return new, KahanState(eqx.combine(lost, state.compensation), state.inner_state)
