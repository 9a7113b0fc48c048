"""Linearised residuals, and the damped least-squares problem that they pose."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array

from .dense import Vector, length, product

Map: TypeAlias = Callable[[Array], Array]
_PROBES = 8


class Linearised(NamedTuple):
    """The residuals $r$ at some weights, and what their Jacobian $J$ does.

    Attributes:
        forward: $J u$.
        backward: $J^T e$.
        norms: Those of the columns of $J$, or an estimate.
        solver: For $e$ and a unit $1 / D$ for each weight, the function from a damping
            $d$ to $(J^T J + d D^2)^{-1} J^T e$. That is NaN if rounding leaves the
            matrix indefinite.
    """

    residuals: Vector
    forward: Map
    backward: Map
    norms: Vector
    solver: Callable[[Vector, Vector], Map]


def rows(linear: Map, like: Vector, chunk_size: int) -> Array:
    """`linear` of each unit vector, in chunks of one size so that it compiles once."""

    def row(i: Array) -> Array:
        return linear(jax.nn.one_hot(i, len(like), dtype=like.dtype))

    chunks = -(-len(like) // chunk_size)
    indices = jnp.arange(chunks * -(-len(like) // chunks)).reshape(chunks, -1)
    return lax.map(jax.vmap(row), indices).reshape(indices.size, -1)[: len(like)]


def jacobian(fn: Map, w: Vector, chunk_size: int) -> tuple[Vector, Array]:
    """`fn(w)` and its Jacobian, in the mode that takes fewer passes."""
    if len(w) <= jax.eval_shape(fn, w).size:
        # A `custom_vjp`, such as Diffrax's default adjoint, has no forward mode.
        with contextlib.suppress(TypeError):
            r, push = jax.linearize(fn, w)
            return r, rows(push, w, chunk_size).T
    r, pull = jax.vjp(fn, w)
    return r, rows(lambda e: pull(e)[0], r, chunk_size)


def dense(fn: Map, w: Vector, chunk_size: int) -> Linearised:
    """With the whole Jacobian, and a factorisation in the smaller of its spaces."""
    r, whole = jacobian(fn, w, chunk_size)
    is_tall = len(w) <= len(r)

    def solver(e: Vector, units: Vector) -> Map:
        scaled = whole * units
        wide = scaled.T if is_tall else scaled
        kernel, target = product(wide, wide.T), product(e, scaled) if is_tall else e

        def solve(damping: Array) -> Array:
            damped = kernel + damping * jnp.eye(len(kernel), dtype=kernel.dtype)
            x = cho_solve((jnp.linalg.cholesky(damped), True), target)
            return units * (x if is_tall else product(x, scaled))

        return solve

    return Linearised(
        r,
        lambda u: product(whole, u),
        lambda e: product(e, whole),
        length(whole),
        solver,
    )


def matrix_free(fn: Map, w: Vector, steps: int) -> Linearised:
    """With products alone, and conjugate gradients."""
    r, forward = jax.linearize(fn, w)
    _, pull = jax.vjp(fn, w)

    def backward(e: Vector) -> Array:
        return pull(e)[0]

    def solver(e: Vector, units: Vector) -> Map:
        target, tol = units * backward(e), float(jnp.finfo(w.dtype).eps) ** 0.75

        def solve(damping: Array) -> Array:
            def damped(x: Vector) -> Array:
                return units * backward(forward(units * x)) + damping * x

            return units * cg(damped, target, tol=tol, maxiter=steps)[0]

        return solve

    def add_probe(i: Array, norms: Vector) -> Vector:
        """A column's product with white noise is, on average, as large as its norm."""
        white = jax.random.normal(jax.random.key(i), r.shape, r.dtype)
        return jnp.hypot(norms, backward(white) / _PROBES**0.5)

    if len(w) <= _PROBES:
        norms = length(rows(forward, w, 1).T)
    else:
        norms = lax.fori_loop(0, _PROBES, add_probe, jnp.zeros_like(w))
    return Linearised(r, forward, backward, norms, solver)
