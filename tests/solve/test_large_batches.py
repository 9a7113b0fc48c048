"""A batch so large that its fits take turns, against closed forms and small batches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import eqopt

SIZE = 1030
TARGETS = np.random.default_rng(0).uniform(0.1, 30, (SIZE, 2)).astype(np.float32)
LOSS = eqopt.SumOfSquares(lambda w, y: jnp.exp(w) - y)


def fitted(y, loss=LOSS, solver=None, **options):
    return eqopt.solve(loss, jnp.zeros(2), solver, args=(y,), throw=False, **options)


@pytest.mark.parametrize(
    ("solver", "steps"),
    [(eqopt.GaussNewton(), 4), pytest.param(eqopt.LBFGS(), 7, marks=pytest.mark.whole)],
)
def test_each_fit_ends_as_it_would_in_a_small_batch(solver, steps):
    targets = TARGETS.copy()
    targets[[3, -1]] = np.nan

    def fit(y):
        found = fitted(y, solver=solver, bounds=(None, 3.0), max_steps=steps)
        return found.model, found.converged, found.steps

    large, small = jax.vmap(fit)(targets), jax.vmap(fit)(targets[-200:])
    assert 0 < small[1].sum() < 199 and not large[1][3]
    np.testing.assert_allclose(large[0][-200:], small[0], atol=1e-3)
    for x, y in zip(large[1:], small[1:], strict=True):
        assert np.mean(x[-200:] == y) > 0.9  # rounding decides a few


def test_one_slow_fit_does_not_make_the_others_evaluate_the_loss():
    calls = []

    def count(w):
        calls.append(w.size // 2)
        return np.zeros_like(w)

    def residuals(w, y):
        fixed = jax.lax.stop_gradient(w)
        zeros = jax.pure_callback(count, fixed, fixed, vmap_method="expand_dims")
        return jnp.exp(w) - y + zeros

    targets = np.full((SIZE, 2), 1.1, np.float32)
    targets[5] = 0  # which has no minimum
    loss = eqopt.SumOfSquares(residuals)
    fits = jax.block_until_ready(jax.vmap(lambda y: fitted(y, loss))(targets))
    assert sum(calls) < SIZE * fits.evaluations.max() / 2


def test_the_derivative_and_a_batch_of_batches():
    slopes = jax.vmap(jax.vmap(jax.grad(lambda y: fitted(y).model.sum())))
    targets = np.stack([TARGETS, 2 * TARGETS])
    np.testing.assert_allclose(slopes(targets), 1 / targets, rtol=1e-3)


def test_a_loss_may_use_the_axis_of_the_batch():
    loss = eqopt.SumOfSquares(lambda w, y: w - y + jax.lax.pmean(y, "fits"))
    fits = jax.vmap(lambda y: fitted(y, loss), axis_name="fits")(TARGETS)
    np.testing.assert_allclose(fits.model, TARGETS - TARGETS.mean(0), atol=1e-3)


def test_a_batch_may_be_sharded():
    mesh = jax.make_mesh((2,), ("fits",), (AxisType.Auto,))
    targets = jax.device_put(TARGETS, NamedSharding(mesh, PartitionSpec("fits")))
    found = jax.jit(jax.vmap(lambda y: fitted(y).model))(targets)
    np.testing.assert_allclose(found, np.log(TARGETS), atol=1e-3)
    assert found.sharding.is_equivalent_to(targets.sharding, 2)
