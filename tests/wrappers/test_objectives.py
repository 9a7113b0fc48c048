"""Maximize and Proximal."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import SGD, Maximize, Proximal, extend
from tests.helpers import assert_close


def hill(w):
    return 3 - jnp.sum(jnp.cosh(w - 1))


@pytest.mark.parametrize(
    "inner",
    [
        eqopt.AdamW(0.1, weight_decay=0.5),
        eqopt.LBFGS(),
        eqopt.SAM(SGD(0.1), opaque_mode=True),
        optax.polyak_sgd(1.0, f_min=-1.0),
    ],
)
def test_maximizing_is_minimizing_the_negative(inner):
    w = jnp.array([0.0, 3.0])
    found, *_ = eqopt.run(hill, w, Maximize(inner), steps=3)
    assert_close(found, eqopt.run(lambda w: -hill(w), w, inner, steps=3)[0])


def test_a_gradient_function_is_negated_too():
    opt, w = Maximize(eqopt.SAM(SGD(1.0), opaque_mode=True)), jnp.ones(())
    assert_close(opt.step(w, w, opt.init(w), grad_fn=lambda w, i: w)[0], 1.95)


def test_a_negative_rate_points_to_maximize():
    with pytest.raises(ValueError, match="Maximize"):
        eqopt.Adam(-0.1)


def shrink(weights, rate):
    return extend.each(lambda w: w - jnp.clip(w, -rate, rate), weights)


def test_proximal_descent_solves_the_lasso():
    def loss(w):
        return jnp.sum((w - np.float32([3, 0.5, -2])) ** 2) / 2

    w, *_ = eqopt.run(loss, jnp.ones(3), Proximal(SGD(0.5), shrink), steps=40)
    assert_close(w, [2, 0, -1])
    assert w[1] == 0


def test_each_leaf_has_its_own_scheduled_rate():
    inner = eqopt.Route(
        (eqopt.select.path("a"), SGD(lambda n: jnp.where(n == 0, 1.0, 2.0))),
        (eqopt.select.path("b"), SGD(0.25)),
        default=None,
    )
    w = dict.fromkeys("abc", jnp.array(5.0))
    w, *_ = eqopt.run(lambda w: 0 * w["a"], w, Proximal(inner, shrink), steps=2)
    assert jax.tree.map(float, w) == {"a": 2, "b": 4.5, "c": 5}


def test_the_map_gets_a_multiplied_rate_and_spares_what_is_frozen():
    inner = eqopt.Freeze(SGD(0.5), np.array([True, False]))
    opt, w = eqopt.Multiply(Proximal(inner, shrink), 3.0), jnp.full(2, 5.0)
    assert opt.step(0 * w, w, opt.init(w))[0].tolist() == [5, 3.5]


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Proximal(eqopt.LBFGS(), shrink), "first-order"),
        (lambda: Proximal(SGD(1.0), lambda w, rate: w.sum()), "shapes"),
        (lambda: eqopt.Chain(Proximal(SGD(1.0), shrink), eqopt.Scale(2.0)), "last"),
    ],
)
def test_what_cannot_be_right_is_refused(build, words):
    with pytest.raises(ValueError, match=words):
        eqopt.run(jnp.sum, jnp.ones(2), build(), steps=1)
