"""What a model is called, and where a stage stands, must not change a result."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import SGD, extend, select
from tests.helpers import assert_close, run


class LayerState(NamedTuple):
    w: jax.Array
    b: jax.Array


class Layer(NamedTuple):
    w: jax.Array
    b: jax.Array


@pytest.mark.parametrize("rule", [eqopt.Adam(0.1), optax.rmsprop(0.1)])
def test_a_model_may_be_named_like_a_state(rule):
    def results(cls):
        w, opt = cls(jnp.ones((32, 32)), jnp.ones(2)), eqopt.MultiSteps(rule, 1)
        _, state = run(opt, w, [w, cls(w.w, None)])
        packed = eqopt.CompressState(rule, "int8").init(w)
        fresh = eqopt.reset(opt, state, w, select.path("w"))
        return jax.tree.leaves((state, fresh, packed))

    assert_close(results(LayerState), results(Layer))


class NoiseState(extend.AbstractCountedState):
    inner_state: extend.OptState
    key: extend.Random = None


class Noisy(extend.AbstractWrapper):
    keeps_key: bool = False

    def init_state(self, inner_state, context):
        return (NoiseState if self.keeps_key else extend.WrapperState)(inner_state)

    def wrap(self, grads, state, context):
        return context.run(grads + jax.random.normal(context.key, grads.shape)), state


@pytest.mark.parametrize("key", [None, jax.random.key(3)])
@pytest.mark.parametrize("keeps_key", [False, True])
def test_nested_wrappers_draw_independent_noise(keeps_key, key):
    opt, w = Noisy(Noisy(SGD(1.0), keeps_key), keeps_key), jnp.zeros(4000)
    assert abs(opt.step(w, w, opt.init(w, key=key))[0].var() - 2) < 0.2


@pytest.mark.parametrize("opt", [eqopt.NoisySGD(1.0), eqopt.Flatten(eqopt.SGLD(1.0))])
def test_one_stage_in_two_routes_draws_independent_noise(opt):
    both = eqopt.Route((select.path("a"), opt), default=opt)
    w = {"a": jnp.zeros(4000), "b": jnp.zeros(4000)}
    w, _ = run(both, w, [w])
    assert abs(np.corrcoef(w["a"], w["b"])[0, 1]) < 0.06


@pytest.mark.parametrize("opt", [eqopt.SGLD(0.1), eqopt.EMA(eqopt.SGLD(0.1))])
def test_chains_from_different_starts_do_not_merge(opt):
    def chain(w):
        return eqopt.run(lambda w: w**2 / 2, w, opt, steps=200)[0]

    assert abs(jax.vmap(chain)(jnp.linspace(-1, 1, 256)).std() - 1) < 0.2


@pytest.mark.parametrize("rate", [0.05, 0.3])
def test_replace_leaves_the_radius_of_sam_alone(rate):
    found = eqopt.replace(eqopt.SAM(SGD(rate)), learning_rate=0.001)
    assert repr(found) == repr(eqopt.SAM(SGD(0.001)))


def test_factors_for_one_selector_multiply():
    w = {"a": jnp.zeros(())}
    opt = eqopt.Multiply(SGD(1.0), [(select.path("a"), 2), (select.path("a"), 3)])
    assert run(opt, w, [{"a": jnp.ones(())}])[0]["a"] == -6
    assert repr(opt).count("select.path") == 2


def test_flush_passes_through_make_step():
    opt, w = eqopt.SkipSpikes(eqopt.MultiSteps(SGD(1.0), 8)), jnp.zeros(())
    step, state = eqopt.make_step(jnp.multiply, opt, extra=["flush"]), opt.init(w)
    for slope, flush in (1.0, False), (np.nan, True), (3.0, True):
        w, state, _ = step(w, state, np.float32(slope), flush=flush)
    assert w == -2
    with pytest.raises(TypeError, match="`flush` must be Python's"):
        step(w, state, np.float32(1), flush=jnp.array(True))


@pytest.mark.parametrize("opt", [SGD(0.5), eqopt.SAM(SGD(0.5), opaque_mode=True)])
def test_each_call_sees_what_the_loss_closes_over(opt):
    def loss(w):
        return jnp.sum((w - targets) ** 2) * factor

    targets, w = np.zeros(2, np.float32), jnp.zeros(2)
    for targets[:], factor in (1, 1.0), (2, 1.0), (2, 0.5):
        expected = [targets[0] * factor] * 2
        step = eqopt.make_step(loss, opt, donate=False)
        assert_close(step(w, opt.init(w))[0], expected, 0.04)
        assert_close(eqopt.run(loss, w, opt, steps=1)[0], expected, 0.04)
