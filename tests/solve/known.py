"""Least-squares problems whose minima are known."""

import jax
import jax.numpy as jnp


def powell_singular(w):
    a, b, c, d = w
    return a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2


def powell_scaled(w):
    return 1e4 * w.prod() - 1, jnp.exp(-w).sum() - 1.0001


def beale(w):
    return jnp.array([1.5, 2.25, 2.625]) - w[0] * (1 - jnp.cumprod(jnp.full(3, w[1])))


def rosenbrock(w):
    return 10 * (w[1] - w[0] ** 2), 1 - w[0]


def rank_one(w):
    return jnp.arange(1.0, 6) * (w @ jnp.arange(1.0, 4)) - 1


# From Moré, Garbow and Hillstrom, 1981: the start, the minimiser and the least loss.
PROBLEMS = {
    "rosenbrock": (rosenbrock, [-1.2, 1], [1, 1], 0),
    "beale": (beale, [1, 1], [3, 0.5], 0),
    "brown, badly scaled": (
        lambda w: (w[0] - 1e6, w[1] - 2e-6, w.prod() - 2),
        [1, 1],
        [1e6, 2e-6],
        0,
    ),
    "powell, badly scaled": (powell_scaled, [0, 1], [1.0981593e-5, 9.1061467], 0),
    "powell, singular": (powell_singular, [3, -1, 0, 1], None, 0),
    "linear, of rank one": (rank_one, [1, 1, 1], None, 5 / 11),
    "tiny": (lambda w: 1e-9 * jnp.stack(rosenbrock(w)), [-1.2, 1], [1, 1], 0),
    "huge": (lambda w: 1e9 * jnp.stack(rosenbrock(w)), [-1.2, 1], [1, 1], 0),
    "undefined nearby": (jnp.log, [30, 0.01], [1, 1], 0),
}


def only_forward(x):
    """`exp`, by a loop that has no reverse derivative."""

    def add(carry):
        total, term, n = carry
        return total + term, term * x / n, n + 1

    start = jnp.zeros_like(x), jnp.ones_like(x), 1.0
    return jax.lax.while_loop(lambda carry: carry[2] < 30, add, start)[0]


def as_branch(residuals, start):
    """From four weights to five residuals, so that a solver compiles once for all."""

    def branch(w):
        r = jnp.hstack(jax.tree.leaves(residuals(w[: len(start)])))
        return jnp.pad(r, (0, 5 - len(r)))

    return branch
