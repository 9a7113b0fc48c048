import jax.numpy as jnp
import optax
import optimistix as optx

import eqopt

from ..helpers import assert_close
from ..test_clients import composed, loss, weights


def minimise(tx, steps):
    # A step that only accumulates moves nothing, which would pass for convergence.
    solver = optx.OptaxMinimiser(tx, rtol=0, atol=0)
    return optx.minimise(
        lambda y, _: loss(y), solver, weights(), max_steps=steps, throw=False
    ).value


def test_it_follows_optax(usual_promotion):
    ours, theirs = eqopt.to_optax(eqopt.Adam(0.1)), optax.adam(0.1)
    assert_close(minimise(ours, 20), minimise(theirs, 20), 1e-4)


def test_a_composed_optimizer_finds_the_minimum():
    found = minimise(eqopt.to_optax(composed()), 400)
    expected = {"w": jnp.ones((4, 3)), "b": jnp.ones(3), "frozen": weights()["frozen"]}
    assert_close(found, expected, 1e-2)


def test_it_converges_with_a_line_search():
    opt = eqopt.Chain(eqopt.SGD(0.8), optax.scale_by_backtracking_linesearch(10))
    solver = optx.OptaxMinimiser(eqopt.to_optax(opt), rtol=1e-5, atol=1e-5)
    solution = optx.minimise(lambda y, _: loss(y), solver, weights())
    assert loss(solution.value) < 1e-6
