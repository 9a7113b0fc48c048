"""The benchmarks still run. No time that they measure is checked."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
import harness
import hlo
import race
import steps
from tests.helpers import assert_close, problem

NAMES = ["leaves", "matrix", "precision", "precision_loss", "race", "steps", "zoo"]


@pytest.mark.parametrize("name", [*NAMES, "compiled", "loops", "watching"])
def test_a_trial_run_prints_a_table(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"):  # for Optax
        importlib.import_module(name).main(["--quick"])
    assert "JAX" in capsys.readouterr().out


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


@pytest.mark.parametrize("start", [0.25, 4.0, 64.0])
def test_the_search_finds_the_best_rate_from_either_side(start):
    assert race.search(lambda rate: abs(np.log(rate / 5)), start) == 4


def test_arrival_interpolates():
    curve = np.array([[10, 1, 3.0], [20, 3, 2.0]])
    assert race.arrival(curve, 2.5).tolist() == [15, 2]
    assert np.isnan(race.arrival(curve, 1.0)).all()
