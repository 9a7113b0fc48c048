import functools
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractLeafTransform,
    AbstractLeafwise,
    AbstractRule,
    Decay,
    Fraction,
    Leaf,
    Mask,
    NonNegative,
    Summary,
    abs2,
    ema,
    mask_field,
    zeros_like,
)
from ._formulas import capped_sum, rsqrt


class SM3State(AbstractCountedState):
    """`mu` has a list for each leaf, one accumulator an axis. `nu` is the momentum."""

    mu: Summary
    nu: PyTree


def _other_axes(x: Array) -> list[tuple[int, ...]]:
    """For each accumulator of `x`, the axes that it covers. A scalar has one too."""
    axes = range(x.ndim)
    return [tuple(j for j in axes if j != i) for i in axes] or [()]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _largest(x: Array, axes: tuple[int, ...]) -> Array:
    return x.max(axes, initial=0)


@_largest.defjvp
def _largest_jvp(axes: Any, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # JAX's own rule tests for equality, and gives NaN if XLA rounds `x` in two ways.
    top = _largest(*primals, axes)
    is_top = primals[0] >= jnp.expand_dims(top, axes) * (1 - 1e-6)
    return top, (tangents[0] * is_top).sum(axes) / jnp.maximum(is_top.sum(axes), 1)


def _sm3(
    grad: Array, state: SM3State, b1: Any, b2: Any, eps: Any
) -> tuple[Array, SM3State]:
    covered = _other_axes(grad)
    bound = functools.reduce(jnp.minimum, map(jnp.expand_dims, state.mu, covered))
    total = b2 * bound + jnp.where(b2 == 1, 1, 1 - b2) * abs2(grad)
    nu = ema(state.nu, grad * rsqrt(total, eps), b1)
    return nu, SM3State([capped_sum(_largest(total, axes)) for axes in covered], nu)


class AbstractSM3(AbstractLeafwise[SM3State]):
    reads_age: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> SM3State:
        zeros = zeros_like(param)
        return SM3State([zeros.real.sum(axes) for axes in _other_axes(param)], zeros)


class SM3(AbstractSM3, AbstractRule[SM3State]):
    r"""`Adagrad` that keeps one accumulator for each row and each column.

    $$s_{ij} = \min(r_i, c_j) + |g_{ij}|^2, \qquad r_i \leftarrow \max_j s_{ij}, \qquad
    c_j \leftarrow \max_i s_{ij}$$

    $$u = m \leftarrow \beta m + (1 - \beta) \frac{g}{\sqrt{s + \epsilon}}$$

    A parameter with more axes has an accumulator along each.

    From Anil et al., *Memory-Efficient Adaptive Optimization*, arXiv 1901.11150.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        momentum: The momentum $\beta$.
        eps: A small $\epsilon$ that prevents division by zero.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.SM3(0.1)
    """

    learning_rate: NonNegative
    momentum: Decay = 0.9
    eps: NonNegative = 1e-8
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    def direction(
        self, grad: Array, state: SM3State, leaf: Leaf
    ) -> tuple[Array, SM3State]:
        return _sm3(grad, state, self.momentum, 1.0, self.eps)


class ScaleBySM3(AbstractSM3, AbstractLeafTransform[SM3State]):
    r"""The direction of `SM3`, as a stage of a `Chain`.

    Args:
        b1: The momentum.
        b2: Below 1, the accumulators are averages with this decay, not sums.
        eps: A small $\epsilon$ that prevents division by zero.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Chain(eqopt.ScaleBySM3(), eqopt.ScaleByLearningRate(0.1))
    """

    b1: Decay = 0.9
    b2: Fraction = 1.0
    eps: NonNegative = 1e-8

    def direction(
        self, grad: Array, state: SM3State, leaf: Leaf
    ) -> tuple[Array, SM3State]:
        return _sm3(grad, state, self.b1, self.b2, self.eps)
