"""All that a stage learns about the loss is about the same data as its gradients."""

import jax.numpy as jnp
import optax
import pytest

import eqopt
from eqopt import SGD, Chain, MultiSteps, extend
from tests.helpers import assert_close, f32, run


def opaque(inner):
    return eqopt.SAM(inner, opaque_mode=True)


def train(loss, opt, w, batches):
    step, state = eqopt.make_step(loss, opt), opt.init(w)
    for batch in batches:
        w, state, _ = step(w, state, f32(batch))
    return w, state


def squared(w, y):
    return (w - y) ** 2


@pytest.mark.parametrize("inner", [eqopt.PolyakSGD(10.0), optax.polyak_sgd(10.0)])
@pytest.mark.parametrize("use_grad_mean", [True, False])
def test_a_window_steps_as_the_whole_batch_does(inner, use_grad_mean):
    opt = MultiSteps(inner, 2, use_grad_mean)
    assert_close(train(squared, opt, f32(0), [4, 0])[0], 2)


def test_a_condition_and_a_plateau_see_the_mean_loss():
    def is_mean(step, value, **_):
        return value == 51

    inner = eqopt.ConditionallyMask(
        Chain(SGD(1.0), eqopt.ReduceOnPlateau()), is_mean, True
    )
    w, state = train(lambda w, y: w + y, MultiSteps(inner, 2), f32(0), [100, 2])
    assert (w, state.inner_opt_state.inner_state[1].best_value) == (-1, 51)


@pytest.mark.parametrize("inner", [eqopt.LBFGS(), eqopt.Sophia(0.1), opaque(SGD(0.1))])
def test_a_stage_that_evaluates_the_loss_is_refused_in_a_window(inner):
    with pytest.raises(ValueError, match=f"{type(inner).__name__} .*microbatches"):
        MultiSteps(Chain(inner), 2)


def test_so_is_one_of_optax_before_it_steps():
    with pytest.raises(ValueError, match="MultiSteps pools the gradients"):
        train(squared, MultiSteps(optax.lbfgs(), 2), f32(1), [10])


def test_a_window_of_one_keeps_the_loss():
    assert_close(train(squared, MultiSteps(eqopt.LBFGS(), 1), f32(1), [5] * 3)[0], 5)


def test_a_gradient_of_its_own_is_clipped():
    opt = Chain(eqopt.ClipByGlobalNorm(1.0), opaque(SGD(0.1)))
    assert_close(train(lambda w, _: 1000 * w, opt, f32(0), [0])[0], -0.1)


def test_by_the_norm_of_the_whole_model():
    route = eqopt.Route((eqopt.select.path("a"), opaque(SGD(1.0))), default=SGD(1.0))
    opt, w = Chain(eqopt.ClipByGlobalNorm(1.0), route), {"a": f32(0), "b": f32(0)}
    new, _ = train(lambda w, _: 3 * w["a"] + 4 * w["b"], opt, w, [0])
    assert_close(new, {"a": -0.6, "b": -0.8})


@pytest.mark.parametrize("guard", [eqopt.ApplyIfFinite, eqopt.LossScale])
def test_a_gradient_of_its_own_is_guarded(guard):
    opt = guard(opaque(SGD(0.1)))
    w, state = train(lambda w, _: -jnp.sqrt(w), opt, f32(0.01), [0])
    assert w == f32(0.01) and eqopt.metrics(opt, state)["skipped"] == 1


def test_also_where_a_clip_would_hide_an_infinity():
    def loss(w, _):
        return w * jnp.where(w > 1, jnp.inf, 1.0)

    opt = eqopt.ApplyIfFinite(Chain(eqopt.Clip(1.0), opaque(SGD(0.1))))
    w, state = train(loss, opt, f32(1), [0])
    assert (w, state.total_notfinite) == (1, 1)


def test_a_gradient_of_its_own_is_scaled():
    opt = eqopt.LossScale(eqopt.MasterWeights(opaque(SGD(1e6))))
    _, state = train(lambda w, _: 1e-8 * f32(w), opt, jnp.float16(1), [0] * 10)
    assert_close(state.inner_state.master, 0.9, 1e-3)


def test_a_gradient_of_none_is_a_zero_in_its_window():
    pairs = (f32(1), None), (None, f32(10)), (f32(2), None), (None, f32(20))
    new, _ = run(MultiSteps(SGD(1.0), 2, False), (f32(0), f32(0)), pairs)
    assert new == (-3, -30)


def test_a_leaf_without_a_gradient_in_a_whole_window_stays_still():
    opt = MultiSteps(SGD(1.0, 0.5, weight_decay=0.5), 2)
    both, one = (f32(1), f32(1)), (f32(1), None)
    w, state = run(opt, (f32(0), f32(0)), [both, both, one, one])
    assert (w[1], state.inner_opt_state.trace[1]) == (-1, 1)


class Doubling(extend.AbstractWrapper):
    def wrap(self, grads, state, context):
        return context.run(extend.each(lambda g: 2 * g, grads)), state


def test_a_wrapper_that_changes_the_gradients_withdraws_the_loss():
    assert train(squared, Doubling(SGD(0.25)), f32(0), [1])[0] == 1
    with pytest.raises(ValueError, match="PolyakSGD needs `value`, but Doubling"):
        train(squared, Doubling(eqopt.PolyakSGD()), f32(0), [1])
