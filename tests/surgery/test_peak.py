"""A number that `replace` is given for a schedule becomes the schedule's peak."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from eqopt import SGD, Adam, replace
from eqopt import schedules as s

STEPS = jnp.arange(40)
SCHEDULES = [
    s.Constant(2.0),
    s.Cosine(2.0, 30, alpha=0.1),
    s.OneCycle(30, 2.0),
    s.WarmupConstant(0.5, 2.0, 5),
    s.WarmupCosine(2.0, 5, 30, end_value=0.2),
    s.WarmupInverseSqrt(2.0, 5, 10),
    s.WarmupStableDecay(2.0, 5, 30, 10),
    s.Linear(0.0, 2.0, 10),
    s.Piecewise(1.0, {5: 2.0, 20: 0.1}),
    s.Join([s.Linear(0.0, 2.0, 5), s.Cosine(2.0, 20)], [5]),
    4.0 * s.Cosine(0.5, 30),
    optax.warmup_cosine_decay_schedule(0.0, 2.0, 5, 30),
]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda x: type(x).__name__)
def test_the_shape_is_kept(schedule, usual_promotion):
    def rates(*peaks):
        opt = SGD(schedule)
        for peak in peaks:
            opt = replace(opt, learning_rate=peak)
        return opt.learning_rate(STEPS)

    expected = schedule(STEPS) / 2 * 0.01
    for found in rates(0.01), rates(0.0, jnp.zeros(()), 0.01), jax.jit(rates)(0.01):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-9)


def test_a_schedule_replaces_a_schedule():
    opt = replace(SGD(s.Cosine(1.0, 9)), learning_rate=s.Constant(0.5))
    assert opt == SGD(s.Constant(0.5))


def test_the_peak_and_a_length_change_together():
    opt = replace(SGD(s.WarmupCosine(1.0, 2, 9)), learning_rate=0.5, warmup_steps=3)
    assert opt == SGD(s.WarmupCosine(0.5, 3, 9))
    opt = replace(SGD(s.Piecewise(1.0, {2: 0.5})), init_value=4.0)
    assert opt.learning_rate(2) == 2


def test_refusals(usual_promotion):
    with pytest.raises(ValueError, match=r"`b1` must be in \[0, 1\)"):
        replace(Adam(0.1, b1=s.Linear(0.8, 0.9, 9)), b1=1.5)
    with pytest.raises(ValueError, match="rises for ever"):
        replace(SGD(lambda count: 0.1 * count), learning_rate=0.5)
