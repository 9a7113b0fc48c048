"""The base of optimizers that work in the eigenbases of two Kronecker factors."""

import dataclasses
from typing import Any, ClassVar, TypeAlias, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jax.lax import Precision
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
from ._decompositions import eigh, orthonormal, rounding_noise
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


def unrotated(
    x: Array, left: Array | None, right: Array | None, precision: Precision = FAST
) -> Array:
    """`x` out of these bases. The default suits the last thing done to a direction."""
    x = x if left is None else times(left, x, precision)
    return x if right is None else times_adjoint(x, right, precision)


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
    values, vectors = eigh(unit_peak(factor))
    values, vectors = values[::-1], vectors[:, ::-1]
    is_null = values <= rounding_noise(values)
    ramp = jnp.linspace(1, 2, len(values), dtype=values.dtype)
    null = vectors * is_null
    ties = adjoint(null) * ramp @ null + jnp.diag(jnp.where(is_null, 0, ramp - 3))
    return vectors @ eigh(ties)[1]


def init_sides(zeros: Array, longest: int) -> tuple[Sides, Sides]:
    """The factors and the bases."""
    bases = tuple(
        jnp.eye(n, dtype=zeros.dtype) if n <= longest else None for n in zeros.shape
    )
    return tuple(q if q is None else jnp.zeros_like(q) for q in bases), bases


def started(factors: Sides, bases: Sides, matrix: Matrix) -> Sides:
    """`bases`, or on a matrix's first step the eigenvectors of `factors`."""

    def decompose() -> Sides:
        return tuple(f if f is None else _eigenvectors(f) for f in factors)

    return refreshed(matrix.t == 1, decompose, bases)


def is_due(matrix: Matrix, every: int) -> Array:
    return (matrix.t > 1) & ((matrix.t - 1) % every == 0)


def _power_step(factors: Sides, bases: Sides, nu: Array) -> tuple[Sides, Array]:
    """Better bases, sorted by eigenvalue, and `nu` in their order."""
    new = list(bases)
    for axis, (factor, basis) in enumerate(zip(factors, bases, strict=True)):
        if factor is not None and basis is not None:
            image = unit_peak(factor) @ basis
            order = jnp.argsort((basis.conj() * image).real.sum(0), descending=True)
            new[axis] = orthonormal(image[:, order])
            nu = jnp.take(nu, order, axis)
    return tuple(new), nu


def renewed(
    factors: Sides, bases: Sides, nu: Array, matrix: Matrix, every: int
) -> tuple[Sides, Array]:
    """SOAP's bases for the next step, and its mean square `nu` in their order."""
    old = started(factors, bases, matrix), nu
    return refreshed(is_due(matrix, every), lambda: _power_step(factors, *old), old)


class AbstractEigenRule(AbstractMatrixRule[State]):
    b1: eqx.AbstractVar[Any]
    precondition_every: eqx.AbstractVar[int]
    max_precond_dim: eqx.AbstractVar[int]

    # A gradient is diagonal in its own bases, and the rest of it is rounding noise.
    waits_a_step: ClassVar[bool] = True

    def accumulate(
        self, grad: Array, state: State, leaf: Leaf
    ) -> tuple[tuple[Array, ...], State]:
        mu = jnp.where(leaf.t > 1, ema(state.mu, grad, self.b1), state.mu)
        return (grad, mu), dataclasses.replace(state, mu=mu)
