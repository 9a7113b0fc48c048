import inspect
import itertools

import pytest

import eqopt
from eqopt.extend import within

from .catalog import OPTIMIZERS
from .helpers import in_sample, sampled

POINTS = range(1, 14)
# Every entry meets these: `step` under transformations, donation, extreme gradients,
# checkpoints, wrong calls and three laws. They share their compiled steps.
MAIN = 1, 4, 5, 7, 9, 10, 11, 12
# One of each base meets the other points too. The rest do so in a sample.
BASES = "AdamW", "Muon", "Prodigy", "ClipByGlobalNorm", "MultiSteps-skip"
REFUSED = {("Flatten", 2): ["a gradient of None"], ("Offload", 6): ["hypergradients"]}
# The derivative of a search is the implicit one, which only `solve` gives.
REFUSED |= {(name, 6): ["hypergradients"] for name in ("LBFGS", "GaussNewton")}
REFUSED |= {(f"CompressState{x}", 6): ["hypergradients"] for x in ("", "-int4")}


def required(name, point):
    return [(name, point)] if point in MAIN or name in BASES else []


SAMPLE = sampled(list(itertools.product(OPTIMIZERS, POINTS)), 30, required)


@pytest.mark.parametrize(("name", "point"), SAMPLE)
def test_contract(name, point):
    refused = eqopt.testing.check_optimizer(OPTIMIZERS[name], points=[point])
    assert refused == REFUSED.get((name, point), [])


def test_in_the_sample_every_entry_meets_the_main_points():
    assert set(itertools.product(OPTIMIZERS, MAIN)) <= set(in_sample(SAMPLE))


def test_no_export_is_left_out():
    exported = {
        cls
        for _, cls in inspect.getmembers(eqopt, inspect.isclass)
        if issubclass(cls, eqopt.AbstractOptimizer) and not inspect.isabstract(cls)
    }
    # Their own tests check these: one is exempt from point 8, three fit one model.
    covered = {
        eqopt.ShardState,
        eqopt.MuP,
        eqopt.QKClip,
        eqopt.WithLayout,
        *map(type, within(OPTIMIZERS)),
    }
    assert sorted(cls.__name__ for cls in exported - covered) == []
