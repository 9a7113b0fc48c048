import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import select
from tests.helpers import assert_close, f32, problem, run


def reference(w, grads, rate, masks_step, masks_decay):
    w, trace = np.array(w), 0
    for g in map(np.array, grads):
        u = trace = g + 0.9 * trace
        if masks_step:
            u = u * (u * g > 0) / max(np.mean(u * g > 0), 1e-3)
        w = w - rate * (u + 0.3 * w * (u * w >= 0 if masks_decay else 1))
    return w


@pytest.mark.parametrize("masks_step, masks_decay", [(1, 0), (0, 1), (1, 1)])
def test_against_numpy_with_a_rate_for_each_group(masks_step, masks_decay, x64):
    rates = {"w": 0.1, "b": 0.02}
    opt = eqopt.Route(
        *((select.path(k), eqopt.SGD(rates[k], 0.9, weight_decay=0.3)) for k in rates)
    )
    opt = eqopt.Cautious(opt) if masks_step else opt
    opt = eqopt.CautiousWeightDecay(opt) if masks_decay else opt
    params, grads = problem()
    expected = {
        k: reference(params[k], [g[k] for g in grads], rate, masks_step, masks_decay)
        for k, rate in rates.items()
    }
    assert_close(run(opt, params, grads)[0], expected, 1e-9)


def test_tiny_gradients_keep_their_sign():
    opt = eqopt.Cautious(eqopt.SGD(1e30))
    assert_close(run(opt, jnp.zeros(2), [f32([1e-30, 0])])[0], [-2, 0])


def test_inside_schedule_free():
    opt = eqopt.ScheduleFree(eqopt.Cautious(eqopt.SGD(1.0)))
    assert_close(run(opt, jnp.zeros(2), [f32([1, 0])])[0], [-2, 0])


def test_around_muon():
    muon, (params, grads) = eqopt.Muon(0.1), problem(1)
    w, g = params["w"], grads[0]["w"]
    update, _ = muon.update(g, muon.init(w), w)
    kept = (update * g < 0).astype(float)
    expected = w + update * kept / kept.mean()
    assert_close(run(eqopt.Cautious(muon), w, [g])[0], expected, 1e-5)


@pytest.mark.parametrize(
    "wrapper", [eqopt.Cautious, eqopt.CautiousWeightDecay, eqopt.ScheduleFree]
)
@pytest.mark.parametrize(
    "inner",
    [
        optax.adam(0.1),
        eqopt.MultiSteps(eqopt.SGD(0.1), 2),
        eqopt.EMA(eqopt.SGD(0.1)),
        eqopt.Route(default=eqopt.Chain(eqopt.SGD(0.1), eqopt.Clip(1.0))),
    ],
)
def test_an_inner_without_a_direction_is_refused_at_once(wrapper, inner):
    with pytest.raises(ValueError, match=wrapper.__name__):
        wrapper(inner)
