"""Settings and gradients under which training used to stall or climb."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import SGD, Chain
from eqopt import schedules as s
from tests.helpers import assert_close, f32, run


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: s.WarmupCosine(0.0, 1e-3, 100, 1000),
            "`warmup_steps` must be a whole",
        ),
        (lambda: s.WarmupCosine(0.0, 1.0, 100, 1000), "Optax's order"),
        (lambda: s.WarmupStableDecay(1.0, 10, 100, 0.2), "`decay_steps`"),
        (lambda: s.WarmupConstant(0.0, 100, 1e-3), "`warmup_steps`"),
        (lambda: s.Linear(1.0, 100, np.float32(0.5)), "`transition_steps`"),
        (lambda: s.Polynomial(1.0, 0.0, 2, 9, 0.5), "`transition_begin`"),
        (lambda: s.Cosine(1000, 1e-3), "`decay_steps`"),
        (lambda: s.Exponential(1.0, 0.9, 100), "`transition_steps`"),
        (lambda: s.OneCycle(1e-3, 1000), "`transition_steps`"),
        (lambda: s.Piecewise(1.0, {0.5: 0.1}), "whole steps"),
        (lambda: s.Join([s.Constant(1.0)] * 2, [0.5]), "whole steps"),
        (lambda: eqopt.AdEMAMix(0.1, warmup_steps=0.1), "`warmup_steps`"),
        (lambda: eqopt.Average(SGD(0.1), start_step=0.75), "`start_step`"),
    ],
)
def test_a_count_of_steps_must_be_whole(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_whole_count_may_be_a_float():
    assert_close(s.WarmupCosine(1.0, 0.07 * 100, 1e3)(7), 1)


@pytest.mark.parametrize("scales", [(1e-3, 1e-3), (1e-20, 1e-20), (1e15, 1e15)])
def test_upgrad_is_the_same_at_any_scale(scales):
    opt, w = Chain(eqopt.UPGrad(), SGD(1.0)), jnp.zeros(2)
    grads = np.float32(np.diag(scales) @ [[1, 0], [-3, 1]])
    # The two projections are [0.1, 0.3] and [0, 1].
    assert_close(run(opt, w, [grads])[0] / scales[0], [-0.05, -0.65], 3e-3)


@pytest.mark.parametrize("short", [1e-2, 1e-6])
def test_upgrad_raises_no_loss_whose_gradient_is_short(short):
    opt, w = Chain(eqopt.UPGrad(), SGD(1.0)), jnp.zeros(2)
    step, _ = run(opt, w, [f32([[short, 0], [-3, 1]])])
    assert step[0] < 1e-3 and step[1] < -0.49


@pytest.mark.parametrize("zero_at", [0, 4])
def test_low_rank_outlives_a_zero_gradient_on_a_renewal(zero_at):
    opt, w = eqopt.LowRank(SGD(1.0), rank=2, every=4), jnp.zeros((6, 5))
    grad = f32(np.outer(np.arange(1, 7), [0, 0, 1, 2, 3]))
    grads = [grad * float(t != zero_at) for t in range(8)]
    assert_close(run(opt, w, grads)[0], -7 * grad, 1e-4)


def idle(opt, w, state, steps):
    def step(carry, _):
        return opt.step(jnp.zeros_like(w), *carry, conjugate=False), None

    return jax.lax.scan(step, (w, state), length=steps)[0]


@pytest.mark.parametrize(("before", "after"), [(1, 1.005), (-300 + 2j, -299 + 2.004j)])
def test_a_long_average_keeps_moving(before, after):
    opt, w = eqopt.Average(SGD(1.0)), jnp.array([before, after]) * 1.0
    _, state = idle(opt, w[0], opt.init(w[0]), 100_000)
    _, state = idle(opt, w[1], state, 100_000)
    error = eqopt.eval_params(opt, state, w[1]) - w.mean()
    assert abs(error) < 1e-3 * abs(after - before)


@pytest.mark.parametrize(("decay", "move"), [(0.9999, 5e-4), (0.99999, -2e-3)])
def test_a_slow_moving_average_follows_a_small_move(decay, move):
    opt, w = eqopt.EMA(SGD(1.0), decay, debias=False), f32(1.5)
    w, state = idle(opt, w, opt.init(w), 1)
    w, state = idle(opt, w + move, state, 50_000)
    followed = (eqopt.eval_params(opt, state, w) - 1.5) / move
    assert abs(followed - (1 - decay**50_000)) < 5e-3


def test_the_average_of_schedule_free_keeps_moving():
    opt, w = eqopt.ScheduleFree(SGD(1.0)), f32(1)
    w, state = idle(opt, w, opt.init(w), 100_000)
    w, state = idle(opt, *opt.step(f32(-0.005), w, state), 99_999)
    assert_close(eqopt.eval_params(opt, state, w), 1.0025, 5e-6)


def test_adadelta_without_a_rate_is_only_a_direction():
    with pytest.raises(ValueError, match="Maximize"):
        eqopt.run(jnp.sum, jnp.ones(2), eqopt.Adadelta(), steps=1)
    opt = Chain(eqopt.Adadelta(), eqopt.ScaleByLearningRate(1.0))
    assert (eqopt.run(jnp.sum, jnp.ones(2), opt, steps=1)[0] < 1).all()


def test_polyak_does_not_climb_to_its_bound():
    w, *_ = eqopt.run(lambda w: w**2 - 100, f32(1), eqopt.PolyakSGD(), steps=3)
    assert w == 1


def test_rprop_refuses_a_schedule_that_it_would_ignore():
    with pytest.raises(ValueError, match="first step size"):
        eqopt.Rprop(s.WarmupCosine(0.1, 10, 100))
