import inspect
import itertools

import pytest

import eqopt
from eqopt.extend import within

from .catalog import OPTIMIZERS
from .helpers import sampled

POINTS = range(1, 14)
# One of each base meets every point, and the others a sample, unless with `--whole`.
BASES = "AdamW", "Muon", "Prodigy", "ClipByGlobalNorm", "MultiSteps-skip"
OTHERS = [(name, i) for name in OPTIMIZERS if name not in BASES for i in POINTS]
REFUSED = {("Flatten", 2): ["a gradient of None"], ("Offload", 6): ["hypergradients"]}
# Point 11 stills a run by zeroing its gradients, but DoG's decay is one more gradient.
INSTEAD = {("DoG", 11): eqopt.replace(OPTIMIZERS["DoG"], weight_decay=0.0)}


@pytest.mark.parametrize(
    ("name", "point"), [*itertools.product(BASES, POINTS), *sampled(OTHERS, 100)]
)
def test_contract(name, point):
    opt = INSTEAD.get((name, point), OPTIMIZERS[name])
    refused = eqopt.testing.check_optimizer(opt, points=[point])
    assert refused == REFUSED.get((name, point), [])


def test_no_export_is_left_out():
    exported = {
        cls
        for _, cls in inspect.getmembers(eqopt, inspect.isclass)
        if issubclass(cls, eqopt.AbstractOptimizer) and not inspect.isabstract(cls)
    }
    # Their own tests check these: one is exempt from point 8, two fit one model.
    covered = {
        eqopt.ShardState,
        eqopt.MuP,
        eqopt.QKClip,
        *map(type, within(OPTIMIZERS)),
    }
    assert sorted(cls.__name__ for cls in exported - covered) == []
