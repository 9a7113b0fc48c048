import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import eqopt
from eqopt import select
from tests.helpers import assert_close, f32, mlp, problem, random_like, run, run_optax

SGD = eqopt.SGD(1.0)


def trained(opt, params, grads):
    params, state = run(opt, params, grads)
    return params, eqopt.eval_params(opt, state, params)


@pytest.mark.parametrize("options", [{}, dict(b1=0.6, weight_lr_power=1.0)])
def test_schedule_free_matches_optax(options, x64):
    params, grads = problem()
    tx = contrib.schedule_free_adamw(0.1, weight_decay=0.2, **options)
    opt = eqopt.ScheduleFree(eqopt.AdamW(0.1, b1=0.0, weight_decay=0.2), **options)
    y, state = run_optax(tx, params, grads)
    x = contrib.schedule_free_eval_params(state, y)
    assert_close(trained(opt, params, grads), (y, x), 1e-9)


def test_schedule_free_weights_by_each_groups_own_rate():
    rising = eqopt.SGD(lambda t: 0.1 * (t + 1))
    opt = eqopt.ScheduleFree(eqopt.Route((select.path("a"), rising), default=SGD))
    w, g = {"a": f32(0), "b": f32(0)}, {"a": f32(1), "b": f32(1)}
    assert_close(trained(opt, w, [g] * 3)[1], {"a": -0.4786, "b": -2.0}, 1e-4)


def test_schedule_free_with_a_scheduled_b1_and_a_rate_from_zero():
    opt = eqopt.ScheduleFree(
        eqopt.SGD(lambda t: jnp.minimum(t, 1.0)), b1=lambda t: 0.5 + 0.1 * t
    )
    assert_close(trained(opt, f32(0), [f32(1)] * 4), (0.8 * -2 + 0.2 * -3, -2.0))


@pytest.mark.parametrize("reset_state", [False, True])
def test_lookahead_matches_optax(reset_state, x64):
    params, grads = problem()
    tx = optax.lookahead(optax.adam(0.1), 3, 0.4, reset_state)
    both, _ = run_optax(tx, optax.LookaheadParams.init_synced(params), grads)
    opt = eqopt.Lookahead(eqopt.Adam(0.1), 3, 0.4, reset_state)
    assert_close(trained(opt, params, grads), (both.fast, both.slow), 1e-9)


@pytest.mark.parametrize(
    "opt, weights",
    [
        (eqopt.EMA(SGD), [0, *0.999 ** np.arange(19, -1, -1)]),
        (
            eqopt.EMA(SGD, 0.8, debias=False),
            [5 * 0.8**20, *0.8 ** np.arange(19, -1, -1)],
        ),
        (eqopt.Average(SGD), np.arange(21) > 0),
        (eqopt.Average(SGD, 15), np.arange(21) > 15),
        (eqopt.Average(SGD, 50), np.arange(21) == 20),
    ],
)
def test_averages_are_weighted_means(opt, weights, x64):
    params, grads = problem()
    w, grads = params["w"], [g["w"] for g in grads]
    path = np.cumsum([w, *(-np.array(grads))], axis=0)
    new, average = trained(opt, w, grads)
    assert_close(new, path[-1], 1e-9)
    assert_close(average, np.average(path, 0, np.array(weights, float)), 1e-9)


def test_a_skipped_step_leaves_the_average_alone():
    opt = eqopt.MultiSteps(eqopt.EMA(SGD, 0.5, debias=False), 2)
    assert_close(trained(opt, f32(0), [f32(1)] * 3), (-1.0, -0.5))


def test_an_average_of_16_bit_weights_moves_by_less_than_their_precision():
    opt, w = eqopt.EMA(SGD, 0.999, debias=False), jnp.bfloat16(1)
    w, state = run(opt, w, [w])
    assert_close(state.average, 0.999)
    assert eqopt.eval_params(opt, state, w).dtype == jnp.bfloat16


HALF = eqopt.EMA(SGD, 0.5, debias=False)


@pytest.mark.parametrize(
    "opt, a, b",
    [
        (eqopt.Chain(eqopt.Clip(1.0), eqopt.ScheduleFree(SGD)), -1.5, -1.5),
        (eqopt.ApplyIfFinite(eqopt.Freeze(HALF, select.path("b"))), -2.5, 0.0),
        (eqopt.Route((select.path("a"), HALF), default=SGD), -2.5, -4.0),
        (eqopt.Freeze(eqopt.Flatten(HALF), select.path("a")), 0.0, -2.5),
        (eqopt.Flatten(eqopt.ScheduleFree(SGD)), -3.0, -3.0),
        (eqopt.Average(HALF), -3.0, -3.0),
        (eqopt.SAM(HALF), -1.0, -1.0),
        (eqopt.MasterWeights(eqopt.ScheduleFree(SGD)), -3.0, -3.0),
    ],
)
def test_eval_params_at_any_depth(opt, a, b):
    w, g = {"a": f32(0), "b": f32(0)}, {"a": f32(2), "b": f32(2)}
    assert_close(trained(opt, w, [g, g])[1], {"a": a, "b": b})


def test_eval_params_without_an_average_is_the_model():
    model = mlp()
    assert eqopt.eval_params(SGD, SGD.init(model), model) is model


def test_eval_params_outlives_the_state():
    model, state = run(HALF, mlp(), [random_like(mlp(), 0)])
    average = eqopt.eval_params(HALF, state, model)
    expected = jax.tree.map(np.array, state.average)
    jax.tree.map(lambda x: x.delete(), state)
    assert average.activation is model.activation
    assert_close(eqx.filter(average, eqx.is_array), expected, 0)


def test_leaves_frozen_further_in_have_no_copy():
    inner, w = eqopt.Freeze(SGD, select.path("b")), {"a": f32(0), "b": f32(0)}
    assert eqopt.EMA(inner).init(w).average["b"] is None
    assert eqopt.ScheduleFree(inner).init(w).z["b"] is None
    assert eqopt.Lookahead(inner, 2, 0.5).init(w).slow["b"] is None


@pytest.mark.parametrize(
    "build, word",
    [
        (lambda: eqopt.ScheduleFree(SGD, b1=0.0), "b1"),
        (lambda: eqopt.Lookahead(SGD, 0, 0.5), "sync_period"),
        (lambda: eqopt.Chain(HALF, eqopt.Scale(2.0)), "EMA"),
        (lambda: eqopt.eval_params(HALF, SGD.init(f32(0)), f32(0)), "state"),
    ],
)
def test_mistakes(build, word):
    with pytest.raises(ValueError, match=word):
        build()
