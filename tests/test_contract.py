import inspect

import pytest

import eqopt
from eqopt.extend import within

from .catalog import OPTIMIZERS


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_contract(name):
    eqopt.testing.check_optimizer(OPTIMIZERS[name])


def test_no_export_is_left_out():
    exported = {
        cls
        for _, cls in inspect.getmembers(eqopt, inspect.isclass)
        if issubclass(cls, eqopt.AbstractOptimizer) and not inspect.isabstract(cls)
    }
    # It breaks point 8 on purpose, and its own tests check the others.
    covered = {eqopt.ShardState, *map(type, within(OPTIMIZERS))}
    assert sorted(cls.__name__ for cls in exported - covered) == []
