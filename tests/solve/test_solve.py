"""`solve`: its answers, its verdicts, and what it takes for a model."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
import nist
from eqopt import LBFGS, GaussNewton, SSBroyden, SumOfSquares, solve
from tests.helpers import assert_close, sampled
from tests.solve import decay, known

pytestmark = pytest.mark.usefixtures("x64")
SOLVERS = [GaussNewton(), LBFGS(), SSBroyden()]
# SSBroyden shares all but its matrix with LBFGS.
TWO = [*SOLVERS[:2], pytest.param(SOLVERS[2], marks=pytest.mark.whole)]
MATRIX_FREE = pytest.param(GaussNewton(matrix_free=True), marks=pytest.mark.whole)


@pytest.mark.parametrize("solver", [*SOLVERS, MATRIX_FREE], ids=repr)
def test_no_unit_changes_the_fit_and_bad_data_are_no_fit(solver):
    loss = SumOfSquares(lambda p, u, k, y: k * decay.residuals(p * u, y))

    @jax.jit
    def fitted(start, units, factor, y):
        return solve(loss, start / units, solver, args=(units, factor, y), throw=False)

    for start in decay.START, decay.START * [1, 1, 0], decay.best():
        for units in np.array([[1, 1, 1], [1e-6, 1, 1], [1e9, 1e-8, 1e-7]]):
            for factor in 1.0, 1e-12, 1e12:
                fit, case = (
                    fitted(start, units, factor, decay.Y),
                    (start, units, factor),
                )
                assert fit.converged, case
                np.testing.assert_allclose(
                    fit.model * units, decay.best(), 1e-7, 0, err_msg=str(case)
                )
                assert fit.steps < 10 or solver is not SOLVERS[0], case
    fit = fitted(decay.START, np.ones(3), 1.0, np.where(decay.T > 3, np.nan, decay.Y))
    assert not fit.converged and fit.reason == "non-finite" and fit.evaluations == 1


def freudenstein_roth(w):
    x, y = w
    return x - 13 + ((5 - y) * y - 2) * y, x - 29 + ((y + 1) * y - 14) * y


MINIMA = known.PROBLEMS | {
    "singular at its minimum": (freudenstein_roth, [0.5, -2], None, 24.4921268396),
    "a square that would be negative": (lambda w: w**2 + 1, [3], None, 0.5),
    "zero is best": (lambda w: jnp.sinh(w), [3, -1], None, 0),
    "a time stamp": (lambda w: jnp.tanh(w - 1e9), [1e9 + 0.5], None, 0),
    "from almost zero": (lambda w: w - 5, [1e-12, 0], [5, 5], 0),
}


@pytest.mark.whole
@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
def test_known_minima_are_found_and_called_converged(solver):
    branches = [known.as_branch(fn, start) for fn, start, *_ in MINIMA.values()]
    loss = SumOfSquares(lambda w, i: jax.lax.switch(i, branches, w))
    fitted = jax.jit(lambda w, i: solve(loss, w, solver, args=(i,), throw=False))
    for i, (name, (_, start, best, least)) in enumerate(MINIMA.items()):
        w = np.pad(np.array(start, float), (0, 4 - len(start)))
        fit = fitted(w, i)
        assert fit.converged, (name, fit)
        first = branches[i](w) @ branches[i](w)
        assert abs(fit.value - least) < 1e-11 * (first + least), (name, fit)
        if best is not None:
            np.testing.assert_allclose(fit.model[: len(best)], best, 1e-7, err_msg=name)
        assert best is None or fitted(fit.model, i).converged, name


@jax.custom_jvp
def misleading(w):
    return w


misleading.defjvps(lambda t, *_: -t)


def with_nan_gradient(w):
    return jnp.where(w > 5, jnp.sqrt(w - 5), w - 3)


@pytest.mark.parametrize("solver", TWO, ids=repr)
def test_each_fit_of_a_batch_has_its_own_verdict(solver):
    cases = [
        (lambda w: jnp.exp(w) - 3, "converged"),
        (lambda w: jnp.exp(-w), "max_steps"),
        (lambda w: misleading(w) - 3, "stalled"),
        (lambda w: abs(w - 3) + 1 + (w - 3) / 3, "stalled"),
        (lambda w: jnp.where(w < 2.5, w - 3, jnp.nan), "non-finite"),
    ]
    loss = SumOfSquares(lambda w, i: jax.lax.switch(i, [fn for fn, _ in cases], w))

    def fitted(i):
        return solve(
            loss, jnp.arange(1.0, 3), solver, args=(i,), max_steps=100, throw=False
        )

    fits = jax.vmap(fitted)(jnp.arange(len(cases)))
    assert [str(x) for x in fits.reason] == [reason for _, reason in cases]
    assert fits.converged.tolist() == [True, False, False, False, False]
    assert str(fits) == "5 fits: 1 converged, 2 stalled, 1 non-finite, 1 max_steps."


@pytest.mark.parametrize("solver", TWO[1:], ids=repr)
def test_the_verdicts_on_losses_that_are_no_squares(solver):
    cases = [
        (lambda w: -w[0] + w[1] ** 2, "unbounded"),
        (lambda w: -w @ w, "unbounded"),
        (lambda w: -jnp.exp(w).sum(), "unbounded"),
        (lambda w: -jnp.log(w).sum(), "unbounded"),
        (lambda w: jnp.sum(with_nan_gradient(w) ** 2), "non-finite"),
        (lambda w: 1e9 + jnp.cosh(w - 3).sum(), "converged"),
        (lambda w: jnp.sum(w**2 - 6 * w + 9), "converged"),
        (lambda w: jnp.sum((w - 3) ** 2) - 1e-3, "converged"),
    ]

    def loss(w, i):
        return jax.lax.switch(i, [fn for fn, _ in cases], w)

    fitted = jax.jit(lambda w, i: solve(loss, w, solver, args=(i,), throw=False))
    for i, (_, reason) in enumerate(cases):
        fit = fitted(jnp.arange(1.0, 3), i)
        assert fit.reason == reason, (i, fit)
        if fit.converged:
            assert_close(fit.model, [3, 3], 1e-7)


def test_a_failure_raises_with_its_reason_and_a_plateau_is_one():
    def fitted(centre):
        return solve(peak, centre).model

    peak = SumOfSquares(
        lambda c: jnp.exp(-((decay.T - c) ** 2)) - np.exp(-(decay.T**2))
    )
    assert_close(fitted(jnp.array(0.5)), 0)
    with pytest.raises(RuntimeError, match="stalled.*another start"):
        fitted(jnp.array(100.0))
    with pytest.raises(RuntimeError, match="NaN in the data"):
        jax.block_until_ready(eqx.filter_jit(jax.vmap(fitted))(jnp.array([1, jnp.nan])))


@pytest.mark.parametrize(("solver",), sampled([(x,) for x in SOLVERS], 1), ids=repr)
def test_a_batch_takes_the_evaluations_of_its_slowest_fit(solver):
    def residuals(p, y):
        jax.debug.callback(lambda: calls.append(None))
        return decay.residuals(p, y)

    def fitted(y):
        return solve(SumOfSquares(residuals), decay.START, solver, args=(y,))

    calls, ys = [], decay.Y + np.random.default_rng(1).normal(0, 0.1, (20, 30))
    fits = jax.vmap(fitted)(ys)
    jax.effects_barrier()
    assert_close(fits.model, np.stack([decay.best(y) for y in ys]))
    assert fits.evaluations.min() < fits.evaluations.max() < 40
    assert len(calls) == fits.evaluations.max()


@pytest.mark.parametrize(
    ("robust",), sampled([("huber",), ("soft_l1",), ("cauchy",)], 1)
)
def test_a_robust_loss_is_scipys(robust):
    y = decay.Y + 3 * (np.arange(30) % 9 == 4)
    loss = SumOfSquares(decay.residuals, robust=robust, scale=0.05)
    fit = solve(loss, decay.START, args=(y,))
    expected = decay.reference(y, loss=robust, f_scale=0.05)
    assert_close((fit.model, fit.value), (expected.x, expected.cost))
    assert_close(loss(fit.model, y), expected.cost, 1e-12)


def test_a_robust_loss_in_a_run_leaves_aux_alone():
    loss = SumOfSquares(lambda w: (w - jnp.array([0.0, 0, 9]), 9.0), robust="huber")
    w, _, history = eqopt.run(loss, jnp.ones(()), GaussNewton(), steps=30, has_aux=True)
    assert_close((w, history["aux"][0]), (0.5, 9))


@pytest.mark.parametrize(("name",), sampled([(name,) for name in nist.PROBLEMS], 1))
def test_nists_certified_values_and_standard_errors(name):
    problem, loss = nist.PROBLEMS[name], SumOfSquares(nist.residuals(name))
    for start in "start1", "start2":
        fit = solve(loss, np.array(problem[start]))
        assert nist.digits(fit.model, problem["certified"]) >= 6
    errors = eqopt.covariance(loss, fit.model).stderr
    # The residuals of Lanczos1 are 1e-13, of which float64 keeps three digits.
    assert nist.digits(errors, problem["certified_sd"]) >= 4 - 2 * (name == "Lanczos1")


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_narrow_valley_that_bends_is_followed_to_its_end(dtype):
    problem, residuals = nist.PROBLEMS["Bennett5"], nist.residuals("Bennett5", dtype)
    with jax.enable_x64(dtype is np.float64):
        fit = solve(SumOfSquares(residuals), dtype(problem["start1"]), max_steps=200)
    exact = nist.residuals("Bennett5")
    found, least = (exact(np.float64(b)) for b in (fit.model, problem["certified"]))
    assert found @ found < 1.02 * (least @ least)


def test_python_floats_are_fitted_and_the_report_names_them():
    class Line(eqx.Module):
        slope: jax.Array
        power: float

    def residuals(m):
        line, (offset, fixed) = m["line"], m["rest"]
        return line.slope.astype(float) * decay.T**line.power + offset + fixed - decay.Y

    model = {"line": Line(jnp.zeros((), "float32"), 1.0), "rest": (0.0, 2.0), "id": "a"}
    solver = eqopt.Freeze(GaussNewton(), eqopt.select.path("rest.1"))
    fit = solve(SumOfSquares(residuals), model, solver)
    slope, offset = np.polyfit(decay.T, decay.Y - 2, 1)
    assert_close(fit.model, {**model, "line": Line(slope, 1.0), "rest": (offset, 2.0)})
    assert fit.model["line"].slope.dtype == "float32"
    assert str(fit).splitlines()[0] == "The fit has converged."
    assert f"rest.0      {fit.model['rest'][0]:.10g}" in str(fit)
    assert str(fit).split()[-3:] == ["rest.1", "2", "held"]


@pytest.mark.whole
def test_complex_parameters_and_a_frozen_element():
    solver = eqopt.Freeze(LBFGS(), np.array([False, True]))
    fit = solve(lambda z: abs(z.prod() - 2j) ** 2, jnp.array([1 + 0j, 2]), solver)
    assert_close(fit.model, [1j, 2])


def test_a_second_solve_sees_a_changed_variable_and_compiles_only_for_new_code(caplog):
    def loss(w):
        return jnp.sum((w - data) ** power)

    data, power = np.array([1.0, 2, 6]), 2
    assert_close(solve(loss, 0.0).model, 3)
    data = data + 1
    with jax.log_compiles():
        assert_close(solve(loss, 0.0).model, 4)
    assert "Compiling" not in caplog.text
    power = 4
    assert_close(np.sum((solve(loss, 0.0).model - data) ** 3), 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(model=(1, 1.0)), "integer at `0`"),
        (dict(model=jnp.ones(2, "bfloat16")), "bfloat16 .* float32"),
        (dict(model={}), "no floating-point array"),
        (dict(loss=jnp.sin), "one real number.*SumOfSquares"),
        (dict(solver=eqopt.Adam(0.1)), "use `run`"),
        (dict(solver=GaussNewton()), "SumOfSquares"),
        (dict(solver=LBFGS(weight_decay=0.1)), "ignore `weight_decay`"),
        (dict(solver=SSBroyden(), bounds=(0, 1)), "SSBroyden takes no `bounds`"),
        (dict(solver=SSBroyden(max_size=1)), "max_size"),
        (dict(bounds=(1, 0)), "above its upper bound"),
        (dict(bounds=[(0, 1)] * 2), "a list of pairs"),
        (dict(bounds={"a": (0, 9)}), r"bounds=\({'a': 0}, {'a': 9}\)"),
        (dict(model={"a": 1.0}, bounds=([0], [1])), "is a list, but `model` is a dict"),
        (dict(args=np.ones(2)), r"write `args=\(y,\)`"),
        (dict(model=(1.0, eqx.nn.State(None))), "State` at `1`"),
        (dict(bounds=(np.zeros(3), None)), r"shape \(3,\)"),
        (dict(bounds=({"a": 0}, None)), "`a`, which `model` lacks"),
        (dict(model=1j, bounds=(0, None)), "complex"),
        (dict(max_steps=-1), "max_steps"),
        (dict(rtol=-1.0), "rtol"),
    ],
)
def test_mistakes(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        solve(**dict(loss=jnp.sum, model=np.ones(2)) | options)


def test_a_large_frozen_leaf_does_not_hide_the_fitted_ones():
    model = {"a": jnp.ones(40, "bfloat16"), "b": 0.0}
    solver = eqopt.Freeze(GaussNewton(), eqopt.select.path("a"))
    fit = solve(SumOfSquares(lambda p: p["b"] - 3), model, solver)
    rows = [line.split() for line in str(fit).splitlines()]
    assert rows[3:5] == [["b", "3"], ["a[0]", "1", "held"]]
    assert rows[-1] == ["and", "11", "more"]
