"""The rows of docs/pytorch.md, beside the runs that `record_pytorch.py` took."""

import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import Chain, MultiSteps, schedules
from tests.helpers import assert_close, run

from .pytorch_tables import FILE, GRADS, LETTERS, LOSSES, SPOILT, START, STEPS, rows

pytestmark = pytest.mark.usefixtures("usual_promotion")

RECORDED, LR = dict(np.load(FILE)), LETTERS["lr"]
SGD = eqopt.SGD(LR)
NAMES = LETTERS | {
    "jnp": jnp,
    "first": schedules.Linear(0.1 * LR, LR, LETTERS["k"]),
    "second": schedules.Exponential(LR, 1, LETTERS["gamma"]),
}


@pytest.mark.parametrize(("theirs", "ours"), rows("Schedulers").items())
def test_a_schedule(theirs, ours):
    schedule = eval(ours, NAMES | vars(schedules))
    assert_close(schedule(jnp.arange(STEPS)), RECORDED[theirs], 1e-7)


@pytest.mark.parametrize(("theirs", "ours"), rows("Optimizers").items())
def test_an_optimizer(theirs, ours):
    used = {x: getattr(eqopt, x) for x in dir(eqopt) if f"{x}(" in ours}
    error = run(eval(ours, NAMES | used), START, GRADS)[0] - RECORDED[theirs]
    share = 2e-2 if "Muon" in ours else 1e-4  # PyTorch's Muon iterates in bfloat16
    assert np.linalg.norm(error) < share * np.linalg.norm(RECORDED[theirs] - START)


AROUND = {
    "summed": MultiSteps(SGD, 4, use_grad_mean=False),
    "divided": MultiSteps(SGD, 4),
    "clipped": Chain(eqopt.ClipByGlobalNorm(1.0), SGD),
    "maximized": eqopt.Maximize(eqopt.SGD(LR, LETTERS["m"])),
    "mean": eqopt.Average(SGD),
    "ema": eqopt.EMA(SGD, 0.9, debias=False, start_step=1),
}


@pytest.mark.parametrize("name", AROUND)
def test_what_goes_around_an_optimizer(name):
    w, state = run(AROUND[name], START, GRADS)
    assert_close(eqopt.eval_params(AROUND[name], state, w), RECORDED[name], 1e-5)


def test_a_gradient_of_none():
    grads = [None if step in SPOILT else grad for step, grad in enumerate(GRADS)]
    assert_close(run(eqopt.Adam(LR), START, grads)[0], RECORDED["skipped"], 1e-5)


def test_reduce_on_plateau_counts_one_more():
    opt = Chain(SGD, eqopt.ReduceOnPlateau(patience=2 + 1))
    state = opt.init(START)
    for loss, scale in zip(LOSSES, RECORDED["plateaus"], strict=True):
        _, state = opt.step(START, START, state, value=loss)
        assert_close(state[1].scale / scale, 1, 1e-5)


def test_the_loss_scale():
    opt = eqopt.LossScale(SGD, init_scale=2.0**16, growth_interval=4)
    state = opt.init(START)
    for step, scale in enumerate(RECORDED["scales"]):
        _, state = opt.step(START * np.inf if step in SPOILT else START, START, state)
        assert state.scale == scale
