"""Windows with weights, and windows that end early."""

import jax
import jax.numpy as jnp
import optax
import pytest

import eqopt
from eqopt import SGD, MultiSteps, flush
from tests.helpers import assert_close, f32, problem, run


def test_weights_give_the_mean_over_tokens():
    def loss(w, y, mask):
        return jnp.sum(mask * (w - y) ** 2) / mask.sum()

    opt, w = MultiSteps(MultiSteps(eqopt.PolyakSGD(10.0), 2), 2), f32(0)
    step, state = eqopt.make_step(loss, opt, weight=lambda y, m: m.sum()), opt.init(w)
    for y, mask in (9, [0, 0]), (1, [1, 0]), (4, [1, 1]), (-1, [1, 1]):
        w, state, _ = step(w, state, f32(y), f32(mask))
    value, grad = (1 + 2 * 16 + 2) / 5, -2 * (1 + 8 - 2) / 5
    assert_close(w, -value / grad)


def test_a_weight_is_a_scalar():
    opt, w = MultiSteps(SGD(1.0), 2), jnp.ones(2)
    with pytest.raises(ValueError, match="`weight` must be a scalar"):
        opt.step(w, w, opt.init(w), weight=w)


def inner():
    return eqopt.AdamW(0.1, weight_decay=0.5)


AROUND = {
    "alone": lambda opt: opt,
    "guards": lambda opt: eqopt.LossScale(eqopt.SkipSpikes(opt), 1.0),
    "clip": lambda opt: eqopt.Chain(eqopt.ZClip(), opt, eqopt.Scale(0.5)),
    "flat": eqopt.Flatten,
    "frozen": lambda opt: eqopt.Freeze(opt, eqopt.select.path("b")),
    "bridge": lambda opt: eqopt.from_optax(optax.chain(eqopt.to_optax(opt))),
}


@pytest.mark.parametrize("name", AROUND)
def test_a_flushed_window_is_a_shorter_one(name):
    opt, short = (AROUND[name](MultiSteps(inner(), k)) for k in (5, 2))
    w, grads = problem(4)
    expected, state = run(short, w, grads)[0], None
    for half in grads[:2], grads[2:]:
        w, state = flush(opt, *run(opt, w, half, state))
    assert_close(w, expected)
    assert_close(flush(opt, w, state), (w, state), 0)


@pytest.mark.parametrize(("calls", "expected"), [(2, 1.5), (3, 2)])
def test_nested_windows_end_together(calls, expected):
    opt = MultiSteps(MultiSteps(SGD(1.0), 4), 2)
    w, state = run(opt, f32(0), map(f32, range(1, calls + 1)))
    w, state = jax.jit(lambda *x: flush(opt, *x))(w, state)
    assert (w, state.mini_step, state.inner_opt_state.mini_step) == (-expected, 0, 0)


def test_leaves_outside_a_window_stay_and_the_loss_is_the_windows():
    pooled = MultiSteps(eqopt.PolyakSGD(10.0), 4)
    opt = eqopt.Route((eqopt.select.path("a"), pooled), default=inner())
    w, grads = {"a": f32(0), "b": f32(1)}, {"a": f32(2), "b": f32(1)}
    w, state = run(opt, w, [grads], value=8.0)
    assert flush(opt, w, state)[0] == {"a": -4, "b": w["b"]}


def test_a_careful_write_outside_stores_the_step():
    opt, w = eqopt.MasterWeights(MultiSteps(SGD(1e-3), 4)), jnp.bfloat16(1)
    assert_close(flush(opt, *run(opt, w, [w]))[1].master, 0.999)
