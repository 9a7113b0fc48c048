"""Decompositions that a hypergradient can go through.

JAX's own derivatives divide by the gaps between eigenvalues, or by the pivots of a QR.
Those are zero in the null space that a preconditioner has at the start of every run.
Rounding picks the vectors there, so they have no derivative. The ones below do not turn
inside such a space, and are exact in every other direction.

A basis $Q$ can only turn: $dQ = Q K$ with $K^H = -K$. Each rule finds that $K$.
"""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..._typing import promoting
from ...extend import abs2, divide
from ._linalg import adjoint

_Pair: TypeAlias = tuple[Array, Array]
_exactly = jax.default_matmul_precision("highest")


def rounding_noise(values: Array) -> Array:
    """The size under which an eigenvalue, or a gap between two, means nothing."""
    return 16 * jnp.finfo(values.dtype).eps * abs(values).max()


def _turned(values: Array, vectors: Array, change: Array) -> Array:
    """How eigenvectors move, given their matrix's `change` in their own basis."""
    gaps = values[None] - values[:, None]
    is_clear = abs(gaps) > rounding_noise(values)
    return vectors @ (change * divide(1, jnp.where(is_clear, gaps, 0)))


def _seen_by(vectors: Array, change: Array) -> Array:
    return adjoint(vectors) @ ((change + adjoint(change)) / 2) @ vectors


@jax.custom_jvp
def eigh(x: Array) -> _Pair:
    """The eigenvalues in ascending order, and their vectors."""
    values, vectors = jnp.linalg.eigh(x)
    return values, vectors


@eigh.defjvp
@_exactly
@promoting
def _eigh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Pair, _Pair]:
    values, vectors = eigh(*primals)
    change = _seen_by(vectors, *tangents)
    return (values, vectors), (change.diagonal().real, _turned(values, vectors, change))


@jax.custom_jvp
def right_vectors(x: Array) -> Array:
    """The right singular vectors of a tall matrix, as columns, the largest first."""
    return adjoint(jnp.linalg.svd(x, full_matrices=False)[2])


@right_vectors.defjvp
@_exactly
@promoting
def _right_vectors_jvp(primals: tuple[Array], tangents: tuple[Array]) -> _Pair:
    (x,), (dx,) = primals, tangents
    vectors = right_vectors(x)
    values = abs2(x @ vectors).sum(0)
    return vectors, _turned(values, vectors, _seen_by(vectors, 2 * adjoint(x) @ dx))


@jax.custom_jvp
def orthonormal(x: Array) -> Array:
    """The Q of a square matrix's QR decomposition."""
    return jnp.linalg.qr(x).Q


@orthonormal.defjvp
@_exactly
@promoting
def _orthonormal_jvp(primals: tuple[Array], tangents: tuple[Array]) -> _Pair:
    (x,), (dx,) = primals, tangents
    q = orthonormal(x)
    r = jnp.triu(adjoint(q) @ x)
    is_clear = abs(r.diagonal()) > rounding_noise(r.diagonal().real)
    r = jnp.where(is_clear[:, None], r, jnp.eye(len(r), dtype=r.dtype))
    change = lax.linalg.triangular_solve(r, adjoint(q) @ dx) * is_clear
    half = jnp.tril(change, -1) + jnp.diag(change.diagonal()) / 2
    return q, q @ (half - adjoint(half))


def _root_scales(values: Array, eps: Array) -> Array:
    # Below this an eigenvalue is rounding noise, which its root would amplify.
    noise = jnp.finfo(values.dtype).eps * values[-1]
    return (jnp.maximum(values - jnp.minimum(values[0], 0), noise) + eps) ** -0.25


@jax.custom_jvp
def inverse_fourth_root(x: Array, eps: Array) -> Array:
    """Of `x + eps * I`. Its derivative is exact between equal eigenvalues too."""
    values, vectors = eigh(x)
    return vectors * _root_scales(values, eps) @ adjoint(vectors)


@inverse_fourth_root.defjvp
@_exactly
@promoting
def _root_jvp(primals: _Pair, tangents: _Pair) -> _Pair:
    (x, eps), (dx, deps) = primals, tangents
    values, vectors = eigh(x)
    change, root = _seen_by(vectors, dx), inverse_fourth_root(x, eps)
    eps = jnp.where(values[-1] + eps > 0, eps, 1)  # an infinite root is not used
    is_clear = (values > rounding_noise(values)) | (eps > rounding_noise(values))
    moves = change.diagonal().real * is_clear
    a, slopes = jax.jvp(_root_scales, (values, eps), (moves, deps))
    b, gaps = a[:, None], values[None] - values[:, None]
    # `(a - b) / gaps`, in a form that does not cancel where neither value is floored.
    smooth = -a * b / (1 / a + 1 / b) / (a**-2 + b**-2)
    ratios = jnp.where(is_clear & is_clear[:, None], smooth, divide(a - b, gaps))
    ratios *= is_clear | is_clear[:, None]
    inside = jnp.where(jnp.eye(len(a), dtype=bool), slopes, change * ratios)
    return root, vectors @ inside @ adjoint(vectors)
