"""The edges of the record's wrappers, which its trajectories do not reach."""

import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import schedules, select
from tests.helpers import assert_close, problem, run


def test_a_tail_average_is_the_records_readout():
    params, grads = problem(9)
    tail = dict(start_step=4, blend=0.6, only=select.path("w"))
    opt = eqopt.EMA(eqopt.SGD(0.1), 0.8, False, **tail)
    w = average = np.float64(params["w"])
    for t, grad in enumerate(grads, 1):
        w = w - 0.1 * np.float64(grad["w"])
        average = w if t <= 4 else average + (w - average) / 5
    trained, state = run(opt, params, grads)
    found = eqopt.eval_params(opt, state, trained)
    assert_close(found["w"], 0.4 * w + 0.6 * average)
    assert state.average["b"] is None and all(found["b"] == trained["b"])


def test_a_matrix_of_zeros_grows_under_the_brake():
    grad = -jnp.eye(2)
    w, _ = run(eqopt.RadialBrake(eqopt.SGD(0.1)), jnp.zeros((2, 2)), [grad] * 3)
    # The second step finds a matrix too small to brake, and the third is halved.
    assert_close(w, (0.1 + 0.05) * np.eye(2), 1e-4)


def test_all_leaves_look_ahead_at_the_pace_of_the_chosen_one():
    falling = eqopt.SGD(schedules.Linear(1.0, 0.0, 4))
    inner = eqopt.Route((select.path("a"), falling), default=eqopt.SGD(1.0))
    w = {"a": jnp.zeros(()), "b": jnp.zeros(())}
    for pace, share in (None, 1.0), (select.path("a"), 0.5):
        _, state = run(eqopt.EMANesterov(inner, 0.3, start=0, pace=pace), w, [w] * 3)
        assert_close(state.lead, {"a": 0.15, "b": 0.3 * share})


def test_wrong_settings_are_refused():
    with pytest.raises(ValueError, match="`stop` is 5, before `start`"):
        eqopt.EMANesterov(eqopt.SGD(0.1), stop=5)
    with pytest.raises(ValueError, match="`fraction` must be in"):
        eqopt.Dion2(fraction=0)
    with pytest.raises(ValueError, match="Put wrappers and other stages outside"):
        eqopt.LowRank(eqopt.Cautious(eqopt.Adam(0.1)))
