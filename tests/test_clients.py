"""Optax as a client of `to_optax`. Other libraries are in `clients/`."""

import jax
import jax.numpy as jnp
import optax
import pytest

import eqopt
from eqopt import select
from tests.helpers import lenient

from .helpers import assert_close, problem


def composed(rate=0.1):
    """Masks, groups, accumulation and a guard. It freezes leaves called `frozen`."""
    groups = eqopt.Route(
        (select.matrices, eqopt.AdamW(rate, mask=select.matrices)),
        default=eqopt.SGD(rate, 0.5),
    )
    opt = eqopt.MultiSteps(eqopt.Chain(eqopt.ClipByGlobalNorm(10.0), groups), 2)
    return eqopt.Freeze(eqopt.ApplyIfFinite(opt), select.path("*frozen*"))


def weights():
    return problem(0, {"w": (4, 3), "b": (3,), "frozen": (2,)})[0]


def loss(params):
    return sum(jnp.sum((x - 1) ** 2) for x in jax.tree.leaves(params))


@lenient
def train(tx, params, steps, state=None):
    def step(carry, _):
        params, state = carry
        value, grad = jax.value_and_grad(loss)(params)
        updates, state = tx.update(
            grad, state, params, value=value, grad=grad, value_fn=loss
        )
        return (optax.apply_updates(params, updates), state), None

    state = tx.init(params) if state is None else state
    return jax.lax.scan(step, (params, state), length=steps)[0]


def test_a_chain_passes_extra_arguments_to_both_sides():
    def runs(step, *, value, **_):
        return value > 1

    def chain(inner):
        return optax.chain(inner, optax.scale_by_backtracking_linesearch(10))

    ours = eqopt.to_optax(eqopt.ConditionallyMask(eqopt.Adam(0.5), runs, True))
    theirs = optax.conditionally_mask(optax.adam(0.5), runs, True)
    actual, expected = (train(chain(tx), weights(), 15)[0] for tx in (ours, theirs))
    assert loss(actual) < 0.2 * loss(weights())
    assert_close(actual, expected, 1e-4)


def test_a_composed_optimizer_trains_in_a_chain():
    plateau = optax.contrib.reduce_on_plateau(patience=50)
    params, _ = train(optax.chain(eqopt.to_optax(composed()), plateau), weights(), 200)
    assert_close(params["frozen"], weights()["frozen"], 0)
    assert loss([params["w"], params["b"]]) < 1e-2


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.masked(tx, {"w": True, "b": False, "frozen": True}),
        lambda tx: optax.partition(
            {0: tx, 1: optax.sgd(0.1)}, {"w": 0, "b": 1, "frozen": 1}
        ),
        lambda tx: optax.MultiSteps(tx, 2),
    ],
)
def test_inside_optaxs_wrappers(wrap):
    ours = eqopt.to_optax(eqopt.AdamW(0.1, weight_decay=0.5, mask=select.matrices))
    theirs = optax.adamw(
        0.1, weight_decay=0.5, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
    )
    actual, expected = (train(wrap(tx), weights(), 4)[0] for tx in (ours, theirs))
    assert_close(actual, expected, 1e-4)


def test_inject_hyperparams():
    tx = optax.inject_hyperparams(lambda rate: eqopt.to_optax(composed(rate)))(0.1)
    expected, _ = train(eqopt.to_optax(composed()), weights(), 6)
    assert_close(train(tx, weights(), 6)[0], expected)


def test_tree_map_params_resets_the_moments_in_mid_run():
    tx = optax.chain(optax.clip(5.0), eqopt.to_optax(composed()))
    params, state = train(tx, weights(), 5)
    shapes = []

    def reset(x):
        shapes.append(x.shape)
        return jnp.zeros_like(x)

    state = optax.tree_map_params(tx, reset, state)
    # Two moments, one momentum, and an accumulator for each leaf that trains.
    assert sorted(shapes) == [(3,)] * 2 + [(4, 3)] * 3
    assert state[1].inner_state.gradient_step == 2
    assert loss(train(tx, params, 20, state)[0]) < loss(params)
