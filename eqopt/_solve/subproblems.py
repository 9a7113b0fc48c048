"""The best step within a trust region, for residuals that are taken to be linear."""

from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from .._numerics.arithmetic import divide
from .._numerics.batched import anywhere
from . import jacobians
from .dense import Vector, length, product
from .gauss_newton import GaussNewton
from .problem import Problem
from .stopping import Point, choose

_SLACK = 1.1


class Steps(NamedTuple):
    """The step `within` the region, and the Gauss-Newton step, which ignores it."""

    within: Vector
    newton: Vector
    is_limited: Bool[Array, ""]


def _by_singular_values(
    matrix: Array, target: Vector, radius: Array, least: float
) -> Steps:
    """Least-squares solutions, without singular values below `least` of the largest."""
    left, s, right = jnp.linalg.svd(matrix, full_matrices=False)
    is_seen = s > least * s[0]
    # In units of the largest, so that squares stay in range.
    top = jnp.where(s[0] > 0, s[0], 1)
    pull = jnp.where(is_seen, product(target, left) / top, 0)
    s = jnp.where(is_seen, s / top, 1)

    def coordinates(damping: Array) -> Array:
        return s * pull / (s**2 + damping)

    def is_outside(carry: tuple[Array, Array]) -> Array:
        return (length(coordinates(carry[0])) > _SLACK * radius) & (carry[1] < 20)

    def raised(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Newton's method on the inverse length, which is nearly linear."""
        damping, tries = carry
        size = length(x := coordinates(damping))
        slope = jnp.sum((x / size) ** 2 / (s**2 + damping))
        return damping + (size / radius - 1) / slope, tries + 1

    zero = jnp.zeros_like(radius)
    damping, _ = lax.while_loop(is_outside, raised, (zero, jnp.int32(0)))
    within, newton = (product(coordinates(x), right) for x in (damping, zero))
    return Steps(within, newton, damping > 0)


class Factored(NamedTuple):
    """$J = QR$ and $z = Q^T r$, which lose half as many digits as $J^T J$ does."""

    factor: Float[Array, "k n"]
    target: Float[Array, " k"]
    norms: Vector

    def squared(self, problem: Problem, solver: GaussNewton, step: Vector) -> Array:
        """The squared length of the change that `step` makes to the residuals."""
        return jnp.sum(product(self.factor, step) ** 2)

    def steps(
        self,
        problem: Problem,
        solver: GaussNewton,
        units: Vector,
        radius: Array,
        moved: Vector,
    ) -> Steps:
        """Those that follow the step `moved`. A parameter whose unit is zero stays."""
        scaled, target = self.factor * units, self.target + product(self.factor, moved)
        least = 4 * len(scaled) ** 0.5 * problem.eps

        def general() -> Steps:
            """Under `vmap` all fits come here. The plain ones bring the least work."""
            matrix = jnp.where(is_plain, 0, scaled)
            found = _by_singular_values(matrix, target, radius, least)
            return choose(is_plain, plain, found)

        if len(scaled) < len(units):
            found = _by_singular_values(scaled, target, radius, least)
        else:
            # Most steps fit in the region, and need no decomposition but the first.
            inverse = solve_triangular(scaled, jnp.eye(len(units), dtype=units.dtype))
            x = product(inverse, target)
            is_regular = least * length(length(scaled)) * length(length(inverse)) < 1
            is_plain = is_regular & (length(x) <= _SLACK * radius)
            plain = Steps(x, x, jnp.array(False))
            found = lax.cond(anywhere(~is_plain), general, lambda: plain)
        return Steps(-units * found.within, -units * found.newton, found.is_limited)


class MatrixFree(NamedTuple):
    """Only the point, at which products with $J$ are taken as they are needed."""

    w: Vector
    norms: Vector

    def squared(self, problem: Problem, solver: GaussNewton, step: Vector) -> Array:
        return jnp.sum(self._linear(problem, solver).forward(step) ** 2)

    def steps(
        self,
        problem: Problem,
        solver: GaussNewton,
        units: Vector,
        radius: Array,
        moved: Vector,
    ) -> Steps:
        linear = self._linear(problem, solver)
        target = linear.residuals + linear.forward(moved)
        # This damping keeps the step inside the region, and vanishes at a minimum.
        damping = divide(length(linear.backward(target) * units), radius)
        step = -linear.solver(target, units)(damping)
        is_limited = length(divide(step, units)) > radius / 100
        return Steps(step, jnp.where(is_limited, jnp.inf, step), is_limited)

    def _linear(self, problem: Problem, solver: GaussNewton) -> jacobians.Linearised:
        return solver._linearised(problem.residuals, self.w)


Subproblem: TypeAlias = Factored | MatrixFree


def blank(problem: Problem, solver: GaussNewton, w: Vector) -> Subproblem:
    """What stands in for a subproblem before the first evaluation."""
    zeros = jnp.zeros_like(w)
    if solver.matrix_free:
        return MatrixFree(w, zeros)
    rows = min(problem.fn.size, len(w))
    return Factored(jnp.tile(zeros, (rows, 1)), zeros[:rows], zeros)


def linearise(
    problem: Problem, solver: GaussNewton, w: Vector
) -> tuple[Point, Subproblem]:
    if solver.matrix_free:
        linear = solver._linearised(problem.residuals, w)
        r = linear.residuals
        at = Point(w, product(r, r) / 2, linear.backward(r))
        return at, MatrixFree(w, linear.norms)
    r, jacobian = jacobians.jacobian(problem.residuals, w, solver.chunk_size)
    both = jnp.linalg.qr(jnp.column_stack([jacobian, r]), mode="r")[: len(w)]
    factor, target = both[:, :-1], both[:, -1]
    at = Point(w, product(r, r) / 2, product(target, factor))
    return at, Factored(factor, target, length(factor))
