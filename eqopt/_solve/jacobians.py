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

from .dense import Vector, product

Map: TypeAlias = Callable[[Array], Array]


class Linearised(NamedTuple):
    """The residuals $r$ at some weights, and what their Jacobian $J$ does.

    Attributes:
        forward: $J u$.
        backward: $J^T e$.
        solver: For $e$, the function from a damping $d$ to $(J^T J + d I)^{-1} J^T e$.
            That is NaN if rounding leaves the matrix indefinite.
    """

    residuals: Vector
    forward: Map
    backward: Map
    solver: Callable[[Vector], Map]


def _rows(linear: Map, like: Vector, chunk_size: int) -> Array:
    """`linear` of each unit vector, in chunks of one size so that it compiles once."""

    def row(i: Array) -> Array:
        return linear(jax.nn.one_hot(i, len(like), dtype=like.dtype))

    chunks = -(-len(like) // chunk_size)
    indices = jnp.arange(chunks * -(-len(like) // chunks)).reshape(chunks, -1)
    return lax.map(jax.vmap(row), indices).reshape(indices.size, -1)[: len(like)]


def _jacobian(fn: Map, w: Vector, r: Vector, chunk_size: int) -> Array:
    if len(w) <= len(r):
        # A `custom_vjp`, such as Diffrax's default adjoint, has no forward mode.
        with contextlib.suppress(TypeError):
            return _rows(jax.linearize(fn, w)[1], w, chunk_size).T
    _, pull = jax.vjp(fn, w)
    return _rows(lambda e: pull(e)[0], r, chunk_size)


def dense(fn: Map, w: Vector, chunk_size: int) -> Linearised:
    """With the whole Jacobian, and a factorisation in the smaller of its spaces."""
    r = fn(w)
    jacobian, is_tall = _jacobian(fn, w, r, chunk_size), len(w) <= len(r)
    wide = jacobian.T if is_tall else jacobian
    kernel = product(wide, wide.T)

    def backward(e: Vector) -> Array:
        return product(e, jacobian)

    def solver(e: Vector) -> Map:
        target = backward(e) if is_tall else e

        def solve(damping: Array) -> Array:
            damped = kernel + damping * jnp.eye(len(kernel), dtype=kernel.dtype)
            x = cho_solve((jnp.linalg.cholesky(damped), True), target)
            return x if is_tall else backward(x)

        return solve

    return Linearised(r, lambda u: product(jacobian, u), backward, solver)


def matrix_free(fn: Map, w: Vector, steps: int) -> Linearised:
    """With products alone, and conjugate gradients."""
    r, forward = jax.linearize(fn, w)
    _, pull = jax.vjp(fn, w)

    def backward(e: Vector) -> Array:
        return pull(e)[0]

    def solver(e: Vector) -> Map:
        target, tol = backward(e), float(jnp.finfo(w.dtype).eps) ** 0.75

        def solve(damping: Array) -> Array:
            def damped(u: Vector) -> Array:
                return backward(forward(u)) + damping * u

            return cg(damped, target, tol=tol, maxiter=steps)[0]

        return solve

    return Linearised(r, forward, backward, solver)
