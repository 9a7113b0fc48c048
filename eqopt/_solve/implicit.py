"""How a minimum moves when its problem changes, by the implicit function theorem.

At a minimum the gradient $g$ is zero for each free parameter, and stays so. Hence
$H \\, dw = -dg$ among those, where $dg$ is the change in $g$ at fixed free parameters.
A parameter at a bound moves with that bound.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Bool, Int

from . import jacobians
from .dense import Vector, length, product, spectrum
from .problem import Problem

_DENSE_SIZE = 1000


def _dense_solver(hessian: jacobians.Map, like: Vector, eps: float) -> jacobians.Map:
    """It leaves alone what the loss does not determine."""
    matrix = lax.stop_gradient(jacobians.rows(hessian, like, 16))
    units, values, vectors = spectrum(matrix)
    inverse = jnp.where(abs(values) > 4 * len(like) * eps, 1 / values, 0)
    return lambda b: units * product(vectors, inverse * product(units * b, vectors))


def _iterative_solver(
    hessian: jacobians.Map, like: Vector, eps: float
) -> jacobians.Map:
    def solve(b: Vector) -> Vector:
        size = length(b)
        b = b / jnp.where(size > 0, size, 1)
        x, _ = cg(hessian, b, tol=eps**0.75)
        return jnp.where(length(hessian(x) - b) <= 10 * eps**0.5, x * size, jnp.nan)

    return solve


def tangents(
    problem: Problem,
    change: Problem,
    w: Vector,
    sides: Int[Array, " n"],
    converged: Bool[Array, ""],
) -> tuple[Vector, Array]:
    """Those of the minimum `w` and of its loss, for the tangent `change` of `problem`.

    Args:
        sides: -1 for a parameter at its lower bound, 1 at its upper one, and else 0.
        converged: If not, `w` is no minimum, and its derivatives are NaN.
    """
    free, carried = sides == 0, None
    for side, move in zip((-1, 1), change.box or (), strict=False):
        if move is not None:
            carried = jnp.where(sides == side, move, 0 if carried is None else carried)
    _, (value, grad) = eqx.filter_jvp(Problem.evaluate, (problem, w), (change, carried))
    _, whole = jax.linearize(lambda w: problem.evaluate(w)[1], w)

    def hessian(x: Vector) -> Vector:
        return jnp.where(free, whole(jnp.where(free, x, 0)), 0)

    make = _dense_solver if len(w) <= _DENSE_SIZE else _iterative_solver
    solver = make(hessian, w, problem.eps)

    def if_converged(x: Array) -> Array:
        # Zero stays zero, so that a fit which the caller has masked out does no harm.
        def solve(_: object, b: Array) -> Array:
            return jnp.where(converged | jnp.all(b == 0), b, jnp.nan)

        return lax.custom_linear_solve(lambda x: x, x, solve, symmetric=True)

    moved = jnp.zeros_like(w) if carried is None else carried
    if grad is not None:
        target = jnp.where(free, grad, 0)
        moved -= lax.custom_linear_solve(
            hessian, target, lambda _, b: solver(b), symmetric=True
        )
    value = jnp.zeros((), w.dtype) if value is None else value
    return if_converged(moved), if_converged(value)
