"""Bounded fits, and the derivative of a fit, which bounds change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from eqopt import LBFGS, GaussNewton, SSBroyden, SumOfSquares, solve
from tests.helpers import assert_close
from tests.solve import decay
from tests.solve.known import only_forward

pytestmark = pytest.mark.usefixtures("x64")
BOUNDED = [GaussNewton(), LBFGS()]
MATRIX_FREE = pytest.param(GaussNewton(matrix_free=True), marks=pytest.mark.whole)


@pytest.mark.parametrize("solver", [*BOUNDED, MATRIX_FREE], ids=repr)
def test_random_boxes_give_scipys_minimum_and_are_never_left(solver):
    def residuals(w, a, y, lower, upper):
        jax.debug.callback(inside.append, jnp.all((lower <= w) & (w <= upper)))
        return a @ w - y

    @jax.jit
    def fitted(w, *args):
        return solve(SumOfSquares(residuals), w, solver, args=args, bounds=args[2:])

    rng, inside = np.random.default_rng(0), []
    for _ in range(20):
        a = (rng.normal(size=(15, 10)) + 2) * 10 ** rng.uniform(-1, 1, 10)
        y = 10 * rng.normal(size=15)
        lower, upper = np.sort(rng.normal(size=(2, 10)), 0)
        lower[:2], upper[1:3] = -np.inf, np.inf
        fit = fitted(rng.normal(size=10), a, y, lower, upper)
        expected = scipy.optimize.lsq_linear(a, y, (lower, upper), "bvls", 1e-14).x
        assert_close(fit.model, expected)
    jax.effects_barrier()
    assert len(inside) > 20 and all(inside)


def test_a_bound_is_any_prefix_and_the_report_says_which_are_met():
    model = {"a": jnp.ones(3), "b": (1.0, 1.0), "c": 1.0}
    lower = {"a": [-1, None, 2], "b": 0.5}
    upper = {"a": None, "b": [None, 0.5], "c": -1.0}

    def loss(model):
        return sum(jnp.sum(x**2) for x in jax.tree.leaves(model))

    fit = solve(loss, model, bounds=(lower, upper))
    assert_close(fit.model, {"a": np.array([0, 0, 2]), "b": (0.5, 0.5), "c": -1})
    assert [line.split()[-2] for line in str(fit).splitlines()[5:]] == [
        *["lower"] * 3,
        "upper",
    ]


@pytest.mark.whole
@pytest.mark.parametrize("solver", BOUNDED, ids=repr)
def test_a_loss_may_be_undefined_on_its_bound(solver):
    loss = SumOfSquares(lambda w: jnp.stack([jnp.log(w[0]) + 9, jnp.sqrt(w[1]) - 0.01]))
    fit = solve(loss, jnp.ones(2), solver, bounds=(0, None))
    np.testing.assert_allclose(fit.model, [np.exp(-9), 1e-4], 1e-8)


def central(fn, x, h=1e-4):
    return np.stack([(fn(x + d) - fn(x - d)) / (2 * h) for d in h * np.eye(len(x))], -1)


@pytest.mark.parametrize(
    "solver",
    [
        BOUNDED[0],
        *(pytest.param(x, marks=pytest.mark.whole) for x in (LBFGS(), SSBroyden())),
    ],
    ids=repr,
)
def test_derivatives_match_finite_differences_also_at_a_bound(solver):
    @jax.jit
    def fitted(x):
        """Through `args`, a closure, and a bound on the rate, which is best at 1.3."""
        loss = SumOfSquares(lambda p, y: decay.residuals(p, y) + x[1] * np.sin(decay.T))
        upper = [None, x[2], None]
        bounds = None if isinstance(solver, SSBroyden) else (None, upper)
        fit = solve(loss, decay.START, solver, args=(decay.Y + x[0],), bounds=bounds)
        return jnp.append(fit.model, fit.value)

    both = jax.jit(lambda x: (jax.jacfwd(fitted)(x), jax.jacrev(fitted)(x)))
    for x in np.array([[0, 0.1, 9], [0, 0.1, 1]]):
        forward, reverse = both(x)
        assert_close(forward, central(fitted, x))
        assert_close(reverse, forward, 1e-10)
        assert_close(reverse[2, 0], 1, 1e-10)


def test_a_second_derivative_and_a_fit_that_has_failed():
    def root(x):
        fit = solve(lambda w: jnp.exp(w) - x * w, 0.0, throw=False)
        return fit.model, fit.converged

    def total(x):
        w, converged = jax.vmap(root)(x)
        return jnp.where(converged, w, 0).sum(), w

    x = jnp.array([2.0, -1])  # where the minimum is at log(2), and where there is none
    masked, whole = jax.jit(jax.jacrev(total))(x)
    assert_close(masked, [0.5, 0])
    assert whole[0, 0] == masked[0] and np.isnan(whole[1, 1])
    assert_close(jax.jit(jax.hessian(lambda x: root(x)[0]))(2.0), -0.25)


@pytest.mark.whole
def test_the_derivative_of_a_large_fit():
    def total(x):
        return solve(lambda w: jnp.sum(jnp.exp(w) - x * w), jnp.zeros(1001)).model.sum()

    x = np.linspace(1, 3, 1001)
    assert_close(jax.grad(total)(x), 1 / x)


@pytest.mark.whole
def test_the_derivative_of_a_fit_that_has_only_forward_mode():
    def rate(truth):
        def residuals(k):
            return only_forward(k * t) - only_forward(truth * t)

        return solve(SumOfSquares(residuals, forward=True), 1.0).model ** 2

    t = np.linspace(0, 1, 5)
    assert_close(jax.grad(rate)(1.5), 3)


@pytest.mark.whole
def test_a_minimum_does_not_depend_on_the_guess():
    assert jax.grad(lambda w: solve(jnp.cosh, w).model)(1.0) == 0
