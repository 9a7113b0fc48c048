"""What `repr` and `help` show."""

import inspect
import re
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import SGD, schedules, select
from tests.catalog import OPTIMIZERS

NAMES = {name: getattr(eqopt, name) for name in eqopt.__all__}
CLASSES = [
    x
    for module in (eqopt, schedules)
    for x in (getattr(module, name) for name in module.__all__)
    if inspect.isclass(x) and issubclass(x, eqopt.extend.AbstractChecked)
    if not x.__name__.startswith("Abstract")
]


def is_large(x):
    return x.size > 9


MORE = {
    "arrays": eqopt.Adam(jnp.float32(1e-3), np.float32(0.8), eps=np.array(1e-9)),
    "key": eqopt.AddNoise(0.1, 0.5, key=jax.random.key(3)),
    "infinity": eqopt.Clip(float("inf")),
    "schedules": SGD(
        schedules.Join(
            [
                0.5 * schedules.Piecewise(1.0, {3: 0.5}, "linear"),
                schedules.Restarts([schedules.WarmupCosine(1.0, 2, 9)]),
                schedules.Piecewise(1.0),
            ],
            [5, 8],
        )
    ),
    "selectors": eqopt.Route(
        (select.type(eqx.nn.Linear, required=False) & ~select.leaf(is_large), None),
        rows=((~select.path("a"))[1:, [0, 2]], SGD(1.0)),
    ),
    "trees": eqopt.Partition(
        {"x": eqopt.Freeze(SGD(1.0), {"a": [None, np.arange(9) > 3]}), "y": None},
        {"a": "x", "b": ["y", "x"]},
    ),
    "factors": eqopt.Multiply(SGD(1.0), {select.matrices: jnp.linspace(0.1, 1, 7)}),
    "base": eqopt.MuP(eqopt.Stacked(SGD(1.0), 1), {"a": [jnp.ones((2, 3))]}),
    "views": eqopt.Muon(
        0.1,
        orthogonalize=eqopt.NewtonSchulz(dtype=jnp.bfloat16),
        views={select.path("qkv"): eqopt.View(split=3)},
    ),
}


@pytest.mark.parametrize("name", [*OPTIMIZERS, *MORE])
def test_a_repr_evaluates_back(name):
    opt = (OPTIMIZERS | MORE)[name]
    if "<lambda>" in repr(opt) or "<a transformation>" in repr(opt):
        assert name not in MORE
        return
    catalog = (x for key, x in sys.modules.items() if key.startswith("tests.catalog."))
    scope = {key: x for module in catalog for key, x in vars(module).items()}
    scope |= NAMES | globals()
    assert eqx.tree_equal(eval(repr(opt), scope), opt, typematch=True)


def test_a_repr_reads_as_it_was_written():
    text = "Chain(Clip(1.0), AdamW(schedules.Cosine(0.1, 9), mask=select.matrices))"
    assert repr(eval(text, dict(NAMES))) == text


def test_a_class_with_its_own_constructor_shows_its_fields():
    class Halved(eqopt.extend.AbstractChecked):
        rate: float

        def __init__(self, twice):
            self.rate = twice / 2

    assert repr(Halved(1.0)).endswith("Halved(rate=0.5)")


def test_a_signature_is_readable():
    text = str(inspect.signature(eqopt.AdamW))
    assert text.startswith("(learning_rate: ") and "[Hyper, at least 0]" in text
    assert len(text) < 400


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_every_argument_is_documented(cls):
    documented = re.findall(r"^    \**(\w+):", inspect.getdoc(cls), re.M)
    assert set(inspect.signature(cls).parameters) <= set(documented)
