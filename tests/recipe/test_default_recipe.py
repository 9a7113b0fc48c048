"""`default_recipe` needs no setting for the units, the dtype or the size of a model."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import default_recipe, schedules
from tests.helpers import assert_close

X = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
TRUTH = {"w": np.arange(-6.0, 6).reshape(3, 4) / 4, "b": np.array([1.0, -2, 3])}
START = {"w": np.cos(np.arange(12.0)).reshape(3, 4), "b": np.array([0.3, 0.1, -0.2])}


def error(model, truth, factor):
    w, b = (model[k].astype(jnp.float32) - truth[k] for k in "wb")
    return factor * jnp.mean((X @ w.T + b[None]) ** 2)


@eqx.filter_jit
def train(opt, model, truth, factor, steps):
    def step(_, carry):
        return opt.step(jax.grad(error)(carry[0], truth, factor), *carry)

    model, state = jax.lax.fori_loop(0, steps, step, (model, opt.init(model)))
    return eqopt.eval_params(opt, state, model), state


def fitted(opt, start=1.0, truth=1.0, factor=1.0, steps=600, dtype=jnp.float32):
    """A linear model's weights, in units of the truth, and the state."""
    model = {k: jnp.asarray(start * x, dtype) for k, x in START.items()}
    target = {k: jnp.float32(truth * x) for k, x in TRUTH.items()}
    model, state = train(opt, model, target, jnp.float32(factor), jnp.int32(steps))
    return {k: x.astype(jnp.float32) / truth for k, x in model.items()}, state


def distance(model):
    return max(np.abs(model[k] - TRUTH[k]).max() for k in TRUTH)


@pytest.mark.parametrize("steps", [600, None])
@pytest.mark.parametrize(
    "scales",
    [
        {},
        {"factor": 1e-10},
        {"factor": 1e10},
        {"truth": 1e3},
        {"start": 0.0},
        {"start": 1e-4, "truth": 1e-4},
        {"start": 1e4, "truth": 1e4},
    ],
    ids=str,
)
def test_it_finds_the_minimum_at_any_scale(steps, scales):
    # Without a length the result is an average, which takes time to forget the start.
    model, _ = fitted(default_recipe(steps), **scales, steps=steps or 3000)
    assert distance(model) < 0.05


def test_units_do_not_change_the_steps():
    opt, unit = default_recipe(600), 2.0**-10
    other = fitted(opt, unit, unit, factor=2.0**40, steps=40)[0]
    assert_close(other, fitted(opt, steps=40)[0], 1e-4)


def test_a_gradient_that_is_not_finite_is_skipped():
    opt = default_recipe(600)
    model, state = fitted(opt, factor=np.nan, steps=3)
    assert_close(model, jax.tree.map(jnp.float32, START), 0)
    assert eqopt.metrics(opt, state)["skipped"] == 3


def test_bfloat16_weights_are_trained():
    assert distance(fitted(default_recipe(600), dtype=jnp.bfloat16)[0]) < 0.05


@pytest.mark.parametrize("steps", [1, 2, 3, 19, 20, np.int64(21)])
def test_a_short_run_has_a_rate_to_its_last_step(steps):
    rate = default_recipe(steps).inner.stages[1].inner.inner.learning_rate
    assert 0 < rate(int(steps) - 1) <= 0.18 and rate(int(steps)) == 0


def test_a_model_may_be_one_number():
    opt = default_recipe(300)
    w, _, _ = eqopt.run(lambda w: (w + 50) ** 2, jnp.zeros(()), opt, steps=300)
    assert w == pytest.approx(-50, rel=0.01)


@pytest.mark.parametrize("steps", [100, None])
def test_it_prints_as_a_call_and_its_settings_can_be_replaced(steps):
    opt, settings = default_recipe(steps), {"learning_rate": 0.5, "weight_decay": 0.25}
    assert eqx.tree_equal(
        eval(repr(opt), {k: getattr(eqopt, k) for k in dir(eqopt)}), opt
    )
    changed = eqopt.replace(opt, **settings)
    assert eqx.tree_equal(changed, default_recipe(steps, **settings))


def test_long_sides_and_tables_get_no_square_factor():
    def layers(key):
        table = eqx.nn.Embedding(50_000, 768, key=key)
        return (
            table,
            eqx.nn.Linear(768, 3072, key=key),
            eqx.nn.Linear(8192, 8192, key=key),
        )

    for layer in eqx.filter_eval_shape(layers, jax.random.key(0)):
        state = eqx.filter_eval_shape(default_recipe(1000).init, layer)
        assert sum(x.size for x in jax.tree.leaves(state)) < 2.6 * layer.weight.size


def test_an_unknown_layout_asks_for_a_trace():
    with pytest.raises(ValueError, match="trace_layout"):
        default_recipe(100).init({"w": jnp.ones((2, 3, 4))})


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"steps": 0}, "steps"),
        ({"steps": 3e-4}, "steps"),
        ({"learning_rate": schedules.Constant(0.1)}, "learning_rate"),
        ({"learning_rate": -1.0}, "learning_rate"),
        ({"weight_decay": -1.0}, "weight_decay"),
    ],
)
def test_a_bad_argument_is_named(arguments, name):
    with pytest.raises((TypeError, ValueError), match=name):
        default_recipe(**arguments)


@pytest.mark.parametrize("steps", [100, None])
def test_it_tells_a_model_that_has_been_trained_from_a_new_one(steps):
    def loss(model):
        return jnp.mean((jax.vmap(model)(X) - np.sin(X)) ** 2)

    model = eqx.nn.MLP(4, 4, 32, 2, key=jax.random.key(0))
    trained = eqopt.run(loss, model, eqopt.AdamW(0.01), steps=300)[0]
    opt = default_recipe(steps)
    states = (eqopt.run(loss, x, opt, steps=2)[1] for x in (model, trained))
    assert [eqopt.metrics(opt, x)["pretrained"] for x in states] == [False, True]
