"""SGLD and IVON."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from tests.helpers import assert_close

CURVATURE, MEAN = np.float32([1, 4]), np.float32([2, -1])


def gaussian(w):
    """Each row is a problem of its own, and so a sample of the result."""
    return jnp.sum(CURVATURE[None] * (w - MEAN[None]) ** 2) / 2


def test_sgld_samples_a_gaussian_posterior():
    opt = eqopt.SGLD(0.1, temperature=0.5, weight_decay=1.0)
    w, *_ = eqopt.run(gaussian, jnp.zeros((20_000, 2)), opt, steps=60)
    precision = CURVATURE + 1
    assert_close(w.mean(0), CURVATURE * MEAN / precision, 0.01)
    # With the bias of a step that is not small.
    assert_close(w.var(0) * precision * (1 - 0.05 * precision) / 0.5, [1, 1], 0.015)


def test_sgld_takes_its_noise_from_the_key_and_none_at_a_rate_of_zero():
    def moved(rate, seed):
        opt, w = eqopt.SGLD(jnp.array(rate)), jnp.zeros(2000, jnp.complex64)
        return opt.step(w, w, opt.init(w, key=jax.random.key(seed)), conjugate=False)[0]

    assert_close(moved(0.5, 0).imag.var(), 1, 0.05)
    assert (moved(0.5, 0) != moved(0.5, 1)).all() and not moved(0.0, 0).any()


def test_ivon_recovers_a_gaussian_posterior():
    # The term that keeps `h` positive biases it, in proportion to 1 - b2.
    opt = eqopt.IVON(0.1, ess=50, b2=0.9995, weight_decay=0.5)
    w, state, _ = eqopt.run(gaussian, jnp.zeros((500, 2)), opt, steps=15_000)
    precision = CURVATURE + 0.5
    assert_close(w.mean(0), CURVATURE * MEAN / precision, 0.002)
    assert_close(state.hessian.mean(0), CURVATURE, 0.01)
    keys = jax.random.split(jax.random.key(0), 16)
    drawn = jax.vmap(lambda key: eqopt.sample_params(opt, state, w, key=key))(keys)
    assert_close((drawn - w[None]).var((0, 1)) * 50 * precision, [1, 1], 0.04)


def test_ivon_steps_as_in_numpy(x64):
    opt, w, seen = eqopt.IVON(0.1, 10.0, 2.0, 0.8, 0.9, 0.3), np.array([1.0, -2.0]), []

    def grad_fn(w, i):
        jax.debug.callback(lambda w: seen.append(np.array(w)), w)
        return jnp.sin(w)

    found, state, m, h = jnp.array(w), opt.init(w), 0, np.full(2, 2.0)
    for t in 1, 2, 3:
        found, state = opt.step(found, found, state, grad_fn=grad_fn)
        jax.effects_barrier()
        g = np.sin(seen[-1])
        f = g * (seen[-1] - w) * 10 * (h + 0.3)
        m, h = 0.8 * m + 0.2 * g, 0.9 * h + 0.1 * f + 0.005 * (h - f) ** 2 / (h + 0.3)
        w = w - 0.1 * 2.3 * (m / (1 - 0.8**t) + 0.3 * w) / (h + 0.3)
        assert_close(found, w, 1e-12)


def test_draws_come_through_wrappers_and_spare_other_leaves():
    model = {"a": jnp.zeros(4000, jnp.bfloat16), "b": jnp.ones(2), "f": jnp.tanh}
    opt = eqopt.Freeze(eqopt.Kahan(eqopt.IVON(0.1, 25)), eqopt.select.path("b"))
    drawn = eqopt.sample_params(opt, opt.init(model), model, key=jax.random.key(0))
    assert drawn["a"].dtype == jnp.bfloat16
    assert_close(drawn["a"].astype("float32").std(), 0.2, 0.005)
    assert eqx.tree_equal(drawn | {"a": None}, model | {"a": None})


def test_a_frozen_part_of_a_leaf_gets_no_noise():
    opt, w = eqopt.Freeze(eqopt.IVON(0.1, 25), np.array([True, False])), jnp.ones(2)
    drawn = eqopt.sample_params(opt, opt.init(w), w, key=jax.random.key(0))
    assert (drawn == 1).tolist() == [True, False]


@pytest.mark.parametrize("wrap", [lambda opt: opt, eqopt.Flatten])
def test_sgld_under_multiply_has_the_noise_of_the_multiplied_rate(wrap):
    def moved(opt):
        w = jnp.ones((2, 3))
        return opt.step(w, w, opt.init(w))[0]

    found = moved(eqopt.Multiply(wrap(eqopt.SGLD(0.1)), np.float32([4, 0])))
    assert_close(found, [moved(wrap(eqopt.SGLD(0.4)))[0], np.ones(3)])


def test_multiply_cannot_change_the_prior_of_ivon():
    with pytest.raises(ValueError, match="prior of IVON"):
        eqopt.Multiply(eqopt.IVON(0.1, 9), 1.0, weight_decay=2.0).init(jnp.ones(2))


def test_an_optimizer_without_a_posterior_has_no_draws():
    opt, w = eqopt.SGLD(0.1), jnp.ones(2)
    with pytest.raises(ValueError, match="IVON"):
        eqopt.sample_params(opt, opt.init(w), w, key=jax.random.key(0))
