"""Derivatives through a preconditioner's decompositions, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt._optimizers.matrix import _decompositions as decompositions
from tests.helpers import assert_close, sampled

OPTIMIZERS = {
    "SOAP": lambda r, b: eqopt.SOAP(r, b2=b, precondition_every=3),
    "Shampoo": lambda r, b: eqopt.Shampoo(r, b2=b, precondition_every=3),
    "KLShampoo": lambda r, b: eqopt.KLShampoo(r, b2=b, precondition_every=3),
    "KLSOAP": lambda r, b: eqopt.KLSOAP(r, shampoo_beta=b, precondition_every=3),
    "SOAPMuon": lambda r, b: eqopt.SOAPMuon(r, b2=b, precondition_every=3),
    "Kron": lambda r, b: eqopt.Kron(r, precond_lr=b / 4),
    "LowRank": lambda r, b: eqopt.LowRank(eqopt.Adam(r, b), rank=2, every=3),
}
CASES = [(name, dtype) for name in OPTIMIZERS for dtype in ("float64", "complex128")]


def normal(seed, shape, dtype):
    x, y = np.random.default_rng(seed).normal(size=(2, *shape))
    return jnp.asarray(x + 1j * y if "complex" in dtype else x)


@pytest.mark.parametrize(
    ("name", "dtype"), sampled(CASES, 1, lambda name, dtype: [name] * ("f" in dtype))
)
def test_the_slopes_of_the_rate_a_decay_and_the_start(
    name, dtype, x64, usual_promotion
):
    # Oblong, so that the first factor has a null space.
    start, shift, target = normal(0, (3, 5, 3), dtype)
    inputs = normal(1, (8, 3, 4), dtype)

    def loss(w, x):
        error = jnp.tanh((w - target) / 4) @ x
        return jnp.vdot(error, error).real

    @jax.jit
    @jax.value_and_grad
    def final(numbers):
        opt, w = OPTIMIZERS[name](*numbers[:2]), start + numbers[2] * shift

        def step(carry, x):
            return opt.step(jax.grad(loss)(carry[0], x), *carry, conjugate=True), None

        (w, _), _ = jax.lax.scan(step, (w, opt.init(w)), inputs)
        return loss(w, inputs[0])

    at, h = jnp.array([0.05, 0.8, 0.0]), 1e-5
    slopes = [(final(at + d)[0] - final(at - d)[0]) / (2 * h) for d in h * np.eye(3)]
    np.testing.assert_allclose(final(at)[1], slopes, rtol=1e-4)


def test_a_root_has_its_derivative_at_equal_eigenvalues():
    change = normal(0, (3, 3), "float").astype(jnp.float32)
    change, zero = change + change.T, jnp.float32(0)
    _, slope = jax.jvp(
        decompositions.inverse_fourth_root, (16 * jnp.eye(3), zero), (change, zero)
    )
    assert_close(slope, -change / 128)


@pytest.mark.parametrize("name", ["SOAP", "Shampoo", "Kron", "LowRank"])
def test_gradients_of_rank_one_or_zero_give_finite_slopes(name):
    def final(rate):
        opt, w = OPTIMIZERS[name](rate, 0.8), jnp.ones((4, 4))

        def step(carry, scale):
            grad = scale * jnp.outer(carry[0][0], jnp.arange(4.0))
            return opt.step(grad, *carry), None

        scales = jnp.array([0.0, 0, 0, 0, 1, 1, 1, 1])
        return jax.lax.scan(step, (w, opt.init(w)), scales)[0][0].sum()

    assert jnp.isfinite(jax.jit(jax.grad(final))(0.01))
