"""Errors whose first guess at the cause would be wrong."""

import equinox as eqx
import jax.numpy as jnp
import pytest

import eqopt
from eqopt import select
from tests.helpers import mlp

MODEL, W, SGD = mlp(), jnp.ones(2), eqopt.SGD(0.1)
GRADS = eqx.filter(MODEL, eqx.is_array)
JOIN = eqopt.Chain(eqopt.Merge(jnp.add), SGD)


def freeze(selector, model=MODEL):
    return eqopt.Freeze(SGD, selector).init(model)


@pytest.mark.parametrize(
    ("call", "right", "wrong"),
    [
        (lambda: JOIN.step((W, W), W, JOIN.init((W, W))), "`Reorder`", "in a `Chain`"),
        (lambda: SGD.step((GRADS, GRADS), MODEL, SGD.init(MODEL)), "2 gradi", "(loss"),
        (lambda: SGD.step([W, W, W], W, SGD.init(W)), "3 gradients", "(loss"),
        (lambda: SGD.step((W.sum(), W), W, SGD.init(W)), "(loss, grads)", "2 gradi"),
        (lambda: eqopt.make_step(abs, SGD)(W, SGD.init(W)), "ensemble", "its mean"),
        (lambda: freeze(select.path("x"), W), "no paths", "''"),
        (lambda: freeze(select.where(lambda m: m.layers[0].bias[0])), "index", "_Leaf"),
    ],
)
def test_a_message_points_the_right_way(call, right, wrong):
    with pytest.raises((TypeError, ValueError)) as error:
        call()
    assert right in str(error.value) and wrong not in str(error.value)
