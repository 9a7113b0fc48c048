import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt

from ..helpers import assert_close

SGD = eqopt.SGD(1.0)
SCALED = eqopt.LossScale(SGD)
A = eqopt.select.path("a")


def test_the_scale_rises_falls_and_stops_at_its_minimum():
    opt = eqopt.LossScale(eqopt.SGD(1.0, 0.0), 8.0, growth_interval=2, min_scale=3.0)
    w = jnp.zeros((), jnp.float16)
    state, seen = opt.init(w), []
    for grad in 1, 1, 1, np.inf, 1, np.nan, np.inf, np.inf, 1, 1:
        old = state.inner_state
        w, state = opt.step(jnp.float16(grad * float(state.scale)), w, state)
        assert np.isfinite(grad) or eqx.tree_equal(old, state.inner_state)
        seen.append((state.scale, state.good_steps, state.notfinite_count, -w))
    expected = [
        [8, 16, 16, 8, 8, 4, 3, 3, 3, 6],
        [1, 0, 1, 0, 1, 0, 0, 0, 1, 0],
        [0, 0, 0, 1, 0, 1, 2, 3, 0, 0],
        [1, 2, 3, 3, 4, 4, 4, 4, 5, 6],
    ]
    np.testing.assert_array_equal(np.float32(seen).T, expected)
    assert state.total_skipped == 4
    assert eqopt.metrics(opt, state)["loss_scale"] == 6


def test_the_scale_never_overflows():
    opt, w = eqopt.LossScale(SGD, 2.0**126, growth_interval=1), jnp.zeros(())
    w, state = opt.step(jnp.float32(2.0**126), w, opt.init(w))
    assert (w, state.scale) == (-1, 2.0**126)


def test_a_clip_inside_sees_unscaled_gradients():
    opt = eqopt.LossScale(eqopt.Chain(eqopt.ClipByGlobalNorm(10.0), SGD), 1024.0)
    w = jnp.zeros(2, jnp.float16)
    assert_close(opt.step(jnp.float16([3072, 4096]), w, opt.init(w))[0], [-3, -4])


def tiny(w):
    return 2.0**-30 * w["a"].astype(jnp.float32)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda opt: opt,
        lambda opt: eqopt.MultiSteps(opt, 1),
        lambda opt: eqopt.Route((A, eqopt.Chain(eqopt.Kahan(opt))), default=None),
        lambda opt: eqopt.Freeze(eqopt.EMA(opt), ~A),
    ],
    ids=["outermost", "accumulated", "routed", "averaged"],
)
def test_make_step_saves_gradients_that_would_underflow(wrap):
    opt = wrap(eqopt.LossScale(eqopt.SGD(2.0**28)))
    w = {"a": jnp.ones((), jnp.float16), "b": jnp.ones((), jnp.float16)}
    assert jax.grad(tiny)(w)["a"] == 0
    assert eqopt.loss_scale(opt, opt.init(w)) == 2**15
    w, _, loss = eqopt.make_step(tiny, opt)(w, opt.init(w))
    assert (w["a"], loss) == (0.75, 2.0**-30)


def test_extra_arguments_are_unscaled():
    def record(updates, state, params, *, value, grad, value_fn):
        return updates, jnp.stack([value, grad, value_fn(params), updates])

    spy = optax.GradientTransformationExtraArgs(lambda _: jnp.zeros(4), record)
    opt, w = eqopt.LossScale(spy), jnp.array(3.0)
    step = eqopt.make_step(lambda w: (w**2, w), opt, has_aux=True)
    _, state, (loss, aux) = step(w, opt.init(w))
    assert_close(state.inner_state, [9, 6, 9, 6])
    assert (loss, aux) == (9, 3)


def test_without_a_loss_scale_it_is_one():
    tx = optax.sgd(0.1)
    assert eqopt.loss_scale(tx, tx.init(jnp.ones(2))) == 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: eqopt.Chain(eqopt.Clip(1.0), SCALED), "Clip cannot go outside"),
        (lambda: eqopt.Chain(SCALED, eqopt.Trace(0.9)), "Trace cannot go outside"),
        (lambda: eqopt.Route((A, SCALED), default=SGD), "SGD cannot go outside"),
        (lambda: eqopt.Route((A, SCALED), default=SCALED), "LossScale cannot go out"),
        (lambda: eqopt.ApplyIfFinite(SCALED), "hide overflows"),
        (
            lambda: eqopt.MultiSteps(SCALED, 2, True, eqopt.skip_not_finite),
            "hide overflows",
        ),
    ],
)
def test_a_misplaced_loss_scale_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    "argument",
    [
        {"init_scale": 0.5},
        {"init_scale": np.inf},
        {"factor": 0.5},
        {"growth_interval": 0},
        {"min_scale": 0.0},
    ],
)
def test_bad_arguments(argument):
    with pytest.raises(ValueError, match=next(iter(argument))):
        eqopt.LossScale(SGD, **argument)
