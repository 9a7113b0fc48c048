"""The benchmarks still run. No time that they measure is checked."""

import importlib
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import compiled
import eqopt
import harness
import hlo
import steps
from tests.helpers import assert_close, problem

GUARDED, TIMED = "finite check, clip, AdamW", ["eqopt.AdamW", "optax.adamw"]
FACTORS = ["none", "a number for each group", "a rate for each layer", "and a decay"]
# Of each table in a trial run, the names of the rows, or how many there are.
TABLES = {
    "compiled": [[GUARDED], 1, ["Prodigy"], FACTORS, ["Muon"]],
    "leaves": [
        [*TIMED, "eqopt.Flatten", "optax.flatten"],
        [*TIMED, "eqopt.Flatten", "x + 1"],
        1,
    ],
    "loops": [8],
    "matrix": [["Muon", "accumulate 8, Muon"]],
    "memory": [["float32 AdamW"], 1],
    "precision": [["float32", "bfloat16 state", "int8 state", "optax.adamw"]],
    "precision_loss": [["float32", "Kahan"]],
    "steps": [list(steps.recipes()), 1, 1],
    "sweep_speed": [3],
    "watching": [4, ["AdamW", "Monitor(every=10)", "Monitor(every=1)"]],
    "zoo": [2],
}
MAY_BE_ZERO = "temp|branches|skipped|compile s|collectives|from them"


def figures(cell):
    """The numbers that a cell opens with, as in `1.5 / 2` or `0.3 (+2%)`."""
    found = (
        re.match(r"([\d.,e+-]+|nan|inf)x?( |$)", x) for x in str(cell).split(" / ")
    )
    return [float(x[1].replace(",", "")) for x in found if x]


@pytest.mark.parametrize("name", TABLES)
def test_a_trial_run_prints_its_tables(name, monkeypatch, capsys):
    monkeypatch.setattr(harness, "show", show := mock.Mock(wraps=harness.show))
    importlib.import_module(name).main(["--quick"])
    printed = capsys.readouterr().out
    assert printed.count(jax.__version__) == len(TABLES[name])
    assert not re.search(r"\b(nan|inf)\b", printed)
    for call, expected in zip(show.call_args_list, TABLES[name], strict=True):
        _, columns, rows, *_ = call.args
        assert expected in (len(rows), [row[0] for row in rows])
        for row in rows:
            cells = dict(zip(columns, map(figures, row), strict=True))
            assert any(cells.values())
            for column, found in cells.items():
                is_allowed = re.search(MAY_BE_ZERO, column)
                assert all(0 < x < np.inf or x == 0 and is_allowed for x in found)


def test_factors_add_no_pass_over_memory():
    stacked, opts = compiled.multiplied(harness.shapes(64, 3, 64))
    moved = [compiled.figures(x, stacked, jax.devices()[:1])[0] for x in opts.values()]
    assert moved == pytest.approx([moved[0]] * len(opts), abs=0.05)


def test_a_program_is_charged_for_what_it_reads_and_writes():
    def counts(fn, path=max):
        x = jnp.ones((4, 1000))
        found = hlo.Program(jax.jit(fn).lower(x, x, 0).compile()).counts(path)
        return round(found["bytes"] / x.nbytes, 2), found["branches"]

    def branch(x, y, i):
        return jax.lax.cond(i > 0, jnp.add, lambda x, y: -x, x, y)

    assert counts(lambda x, y, i: x * y + x) == (3, 0)
    assert counts(lambda x, y, i: x[0] + y[1]) == (0.75, 0)
    assert (counts(branch), counts(branch, min)) == ((3, 1), (2, 1))


GRAFT = eqopt.Graft(eqopt.Adam(1e-3), eqopt.SGD(0.1)), steps.hand_written_graft()
PAIRS = {name: x[:2] for name, x in steps.recipes().items()} | {"Graft": GRAFT}


@pytest.mark.parametrize("name", PAIRS)
def test_both_sides_compute_the_same(name, x64):
    params, grads = problem(8)
    ends = []
    for opt in PAIRS[name]:
        step, carry = jax.jit(harness.stepper(opt)), (params, opt.init(params))
        for grad in grads:
            carry = step(grad, *carry)
        ends.append(carry[0])
    assert_close(*ends, 1e-7)
