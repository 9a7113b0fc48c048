"""Each step beside the trajectories that `record.py` took from PyTorch packages."""

from pathlib import Path

import jax
import numpy as np
import pytest

import eqopt
from eqopt import Muon

RECORDED = dict(np.load(Path(__file__).with_name("trajectories.npz")))
ALL = "tall", "wide", "square"
DECAY = dict(weight_decay=0.1)

# The optimizer, the error allowed as a share of the distance moved, and the shapes.
CASES = {
    "torch-Muon": (Muon(0.02, **DECAY), 2e-2, ALL),  # it iterates in bfloat16
    "Muon": (Muon(0.02, **DECAY), 2e-5, ALL),
    "Muon-spectral": (Muon(0.02, nesterov=False, scale="spectral", **DECAY), 2e-5, ALL),
    "Muon-match_adamw": (Muon(0.02, scale="match_adamw", **DECAY), 2e-5, ALL),
    "Muon-PolarExpress": (
        Muon(0.02, orthogonalize=eqopt.PolarExpress(), **DECAY),
        2e-5,
        ALL,
    ),
    "Muon-ExactPolar": (
        Muon(0.02, orthogonalize=eqopt.ExactPolar(), **DECAY),
        2e-5,
        ALL,
    ),
    # The reference keeps its statistics along the longer side, not for each neuron.
    "NorMuon": (eqopt.NorMuon(0.02, **DECAY), 2e-5, ["tall", "square"]),
    "Hyperball": (eqopt.Hyperball(Muon(0.02)), 2e-5, ALL),
    "Scion": (eqopt.Scion(0.02, 0.95, radius=3.0), 2e-5, ALL),
    # An oblong matrix's first factor has a null space, with no preferred basis.
    "SOAP": (eqopt.SOAP(0.02, precondition_every=3), 1e-4, ["square"]),
    # The reference leaves the fit's damping noise, 2**-11.5, in its direction.
    "Kron": (eqopt.Kron(0.02, update_probability=0.5, **DECAY), 1e-3, ALL),
    "AdamMini": (eqopt.AdamMini(0.02, **DECAY), 2e-5, ALL),
    "MARS": (eqopt.MARS(0.02, **DECAY), 2e-5, ["tall"]),
    "AdEMAMix": (eqopt.AdEMAMix(0.02, warmup_steps=8), 2e-5, ["tall"]),
    "StableAdamW": (eqopt.StableAdamW(0.02, **DECAY), 2e-5, ["tall"]),
    "AdamAtan2": (eqopt.AdamAtan2(0.02), 2e-5, ["tall"]),
    "ScheduleFree": (
        eqopt.ScheduleFree(
            eqopt.AdamW(eqopt.schedules.Linear(0.004, 0.02, 4), b1=0.0, **DECAY)
        ),
        2e-5,
        ["tall"],
    ),
}


@pytest.mark.parametrize(
    ("name", "shape"), [(name, shape) for name in CASES for shape in CASES[name][2]]
)
def test_matches(name, shape, monkeypatch):
    (opt, tol, _), (start, noise, *grads) = CASES[name], RECORDED[f"inputs/{shape}"]
    monkeypatch.setattr(jax.random, "normal", lambda *_: noise)
    expected = RECORDED[f"{name}/{shape}"]
    w, state, moved = start, opt.init(start), np.linalg.norm(expected[-1] - start)
    for grad, theirs in zip(grads, expected, strict=True):
        w, state = opt.step(grad, w, state)
        assert np.linalg.norm(w - theirs) < tol * moved
