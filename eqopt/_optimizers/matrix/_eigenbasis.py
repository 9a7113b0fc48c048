"""The base of optimizers that work in the eigenbases of two Kronecker factors."""

import dataclasses
from typing import Any, ClassVar, TypeAlias, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from ...extend import (
    AbstractMatrixRule,
    AbstractMatrixState,
    Leaf,
    Matrix,
    Summary,
    Updates,
    ema,
    refreshed,
)
from ._linalg import FAST, adjoint, adjoint_times, times, times_adjoint, unit_peak

Sides: TypeAlias = tuple[Array | None, ...]
"""Something square for the rows and for the columns; `None` for too long a side."""


class AbstractEigenState(AbstractMatrixState):
    """The momentum `mu`, each matrix's two `factors`, and their eigenvectors."""

    mu: Updates
    factors: Summary
    bases: Summary


State = TypeVar("State", bound=AbstractEigenState)


def rotated(x: Array, left: Array | None, right: Array | None) -> Array:
    """`x` in these bases."""
    x = x if left is None else adjoint_times(left, x)
    return x if right is None else x @ right


def unrotated(x: Array, left: Array | None, right: Array | None) -> Array:
    """`x` out of these bases, which is the last thing done to a direction."""
    x = x if left is None else times(left, x, FAST)
    return x if right is None else times_adjoint(x, right, FAST)


def accumulated(factors: Sides, left: Array, right: Array, decay: Any) -> Sides:
    """Average in the Gram matrices of the rows of `left` and the columns of `right`."""
    rows, columns = factors
    return (
        rows if rows is None else ema(rows, times_adjoint(left, left), decay),
        columns
        if columns is None
        else ema(columns, adjoint_times(right, right), decay),
    )


def _eigenvectors(factor: Array) -> Array:
    """By descending eigenvalue.

    The first factor of an oblong matrix has a null space, in which rounding would pick
    the vectors, and with them the whole run. A second decomposition picks them instead:
    that of a fixed diagonal matrix, projected on the null space.
    """
    values, vectors = jnp.linalg.eigh(unit_peak(factor))
    values, vectors = values[::-1], vectors[:, ::-1]
    is_null = values <= 16 * jnp.finfo(values.dtype).eps * values[0]
    ramp = jnp.linspace(1, 2, len(values), dtype=values.dtype)
    null = vectors * is_null
    ties = adjoint(null) * ramp @ null + jnp.diag(jnp.where(is_null, 0, ramp - 3))
    return vectors @ jnp.linalg.eigh(ties)[1]


class AbstractEigenRule(AbstractMatrixRule[State]):
    b1: eqx.AbstractVar[Any]
    precondition_every: eqx.AbstractVar[int]
    max_precond_dim: eqx.AbstractVar[int]

    # A gradient is diagonal in its own bases, and the rest of it is rounding noise.
    waits_a_step: ClassVar[bool] = True

    def _init_sides(self, zeros: Array) -> tuple[Sides, Sides]:
        """The factors and the bases."""
        bases = tuple(
            jnp.eye(n, dtype=zeros.dtype) if n <= self.max_precond_dim else None
            for n in zeros.shape
        )
        return tuple(q if q is None else jnp.zeros_like(q) for q in bases), bases

    def accumulate(
        self, grad: Array, state: State, leaf: Leaf
    ) -> tuple[tuple[Array, ...], State]:
        mu = jnp.where(leaf.t > 1, ema(state.mu, grad, self.b1), state.mu)
        return (grad, mu), dataclasses.replace(state, mu=mu)

    def _started(self, factors: Sides, bases: Sides, matrix: Matrix) -> Sides:
        """`bases`, or on a matrix's first step the eigenvectors of `factors`."""

        def decompose() -> Sides:
            return tuple(f if f is None else _eigenvectors(f) for f in factors)

        return refreshed(matrix.t == 1, decompose, bases)

    def _is_due(self, matrix: Matrix) -> Array:
        return (matrix.t > 1) & ((matrix.t - 1) % self.precondition_every == 0)
