"""Fitting through Diffrax, and the benchmark whose peers are these packages."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
import solvers

from ..helpers import assert_close
from ..test_docs import ROOT, blocks


@pytest.fixture(autouse=True)
def _as_its_users_run_it(x64, usual_promotion):
    yield
    jax.config.update("jax_enable_x64", False)  # which the manual turns on


def test_the_manuals_fit_runs():
    (block,) = blocks(ROOT / "docs/science.md", 'python title="fit_ode.py"')
    exec(block, run := {})
    assert_close(run["found"]["friction"], 0.3, 1e-9)


@pytest.mark.parametrize("opt", [eqopt.GaussNewton(), eqopt.SSBroyden()], ids=repr)
def test_the_default_adjoint_and_a_trial_at_which_the_solve_fails(opt):
    """The solution is 1 / (1 - kt), which blows up unless k < 1."""
    times, failed = np.linspace(0, 1, 5), []

    def residuals(k):
        jax.debug.callback(lambda k: failed.append(k >= 1), k)
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: k * y**2),
            diffrax.Tsit5(),
            t0=0.0,
            t1=1.0,
            dt0=None,
            y0=1.0,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(1e-8, 1e-8),
            max_steps=128,
            throw=False,
        )
        return solution.ys - 1 / (1 - 0.95 * times)

    k, *_ = eqopt.run(eqopt.SumOfSquares(residuals), jnp.zeros(()), opt, steps=20)
    assert_close(k, 0.95, 1e-6)
    assert any(failed)


@pytest.mark.whole
def test_a_trial_run_of_the_benchmark_prints_a_table_and_plots(tmp_path, capsys):
    solvers.main(["--quick"], tmp_path / "solvers.png")
    assert "Optimistix LM" in capsys.readouterr().out
    assert (tmp_path / "solvers.png").read_bytes().startswith(b"\x89PNG")
