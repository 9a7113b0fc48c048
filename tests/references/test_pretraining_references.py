"""Each step beside the trajectories that `record_pretraining.py` took."""

from pathlib import Path

import jax
import numpy as np
import pytest

import eqopt
from eqopt._optimizers.matrix import orthogonalize

HERE = Path(__file__).parent
RECORDED = {**np.load(HERE / "trajectories.npz"), **np.load(HERE / "pretraining.npz")}
ALL = "tall", "wide", "square"

SLOW = eqopt.NewtonSchulz(12, coefficients=(2, -1.5, 0.5))
FALLING = eqopt.schedules.Polynomial(0.0375, 0.0, 1.2, 12)
# nanochat and Dion2 take Polar Express with another margin of safety than its paper.
THEIR_QUINTICS = [
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
]
MARGINS = {"nanochat": 1.01, "Dion2": 1.02}


def nanochat(rows, columns):
    polar = eqopt.PolarExpress(equilibrate=True, renormalize=True)
    decay = 0.28 * max(1, rows / columns) ** 0.5
    muon = eqopt.NorMuon(
        0.02, b2=0.9, weight_decay=decay, orthogonalize=polar, statistics="longer"
    )
    return eqopt.CautiousWeightDecay(muon)


CASES = {
    "RadialBrake": eqopt.RadialBrake(eqopt.Muon(0.0375, orthogonalize=SLOW)),
    "SOAPMuon": eqopt.RadialBrake(eqopt.SOAPMuon(orthogonalize=SLOW)),
    "EMANesterov": eqopt.EMANesterov(
        eqopt.RadialBrake(eqopt.Muon(FALLING, orthogonalize=SLOW)), 0.5, 0.8, 2, 9
    ),
    "DiLoCo": eqopt.DiLoCo(eqopt.Adam(0.02), 3, 0.7, 0.5),
    "nanochat": None,
    "Dion2": eqopt.Dion2(fraction=0.4),
    "LowRank": eqopt.LowRank(eqopt.Adam(0.02, eps=1e-12), rank=3, scale=0.25),
    "APOLLO": eqopt.APOLLO(0.02, 3, every=5, eps=1e-12),
    "APOLLO-mini": eqopt.APOLLO(0.02, 1, every=5, scale=4.0, eps=1e-12, mini=True),
}
# An oblong matrix's first factor has a null space, with no preferred basis.
PAIRS = [(x, shape) for x in CASES for shape in (ALL[2:] if x == "SOAPMuon" else ALL)]


@pytest.mark.parametrize(("name", "shape"), PAIRS)
def test_matches(name, shape, monkeypatch):
    start, noise, *grads = RECORDED[f"inputs/{shape}"]
    monkeypatch.setattr(
        jax.random, "normal", lambda _, size: noise.flat[: np.prod(size)].reshape(size)
    )
    if name in MARGINS:
        first = np.divide(THEIR_QUINTICS[0], MARGINS[name] ** np.array([1, 3, 5]))
        quintics = tuple(first.tolist()), *THEIR_QUINTICS[1:]
        monkeypatch.setattr(orthogonalize, "_POLAR_EXPRESS", quintics)
    opt, expected = CASES[name] or nanochat(*start.shape), RECORDED[f"{name}/{shape}"]
    w, state, moved = start, opt.init(start), np.linalg.norm(expected[-1] - start)
    # Each step also rounds the weights, which are far larger than their movement.
    rounding = len(grads) ** 0.5 * np.finfo(start.dtype).eps * np.linalg.norm(start)
    for grad, theirs in zip(grads, expected, strict=True):
        w, state = opt.step(grad, w, state)
        ours = eqopt.eval_params(opt, state, w) if name == "EMANesterov" else w
        assert np.linalg.norm(ours - theirs) < 1e-5 * moved + rounding
