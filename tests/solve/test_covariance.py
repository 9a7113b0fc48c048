import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eqopt import LBFGS, Freeze, GaussNewton, SumOfSquares, covariance, solve
from tests.helpers import assert_close
from tests.solve import decay

pytestmark = pytest.mark.usefixtures("x64")
X = np.linspace(5, 6, 20)
Y = 2 * X + 1 + np.random.default_rng(0).normal(0, 0.1, 20)
LINE, MATRIX = np.polyfit(X, Y, 1, cov=True)


def test_it_is_scipys_in_any_units():
    loss = SumOfSquares(lambda p, units: decay.residuals(p * units, decay.Y))
    fit = decay.reference()
    unscaled = np.linalg.inv(fit.jac.T @ fit.jac)
    for units in np.array([[1, 1, 1], [1e-9, 1e9, 1]]):
        for absolute, variance in (False, 2 * fit.cost / 27), (True, 1):
            found = covariance(loss, fit.x / units, args=(units,), absolute=absolute)
            matrix = found.matrix * np.outer(units, units)
            np.testing.assert_allclose(matrix, variance * unscaled, 1e-9)
            assert_close(found.stderr * units, np.diag(matrix) ** 0.5, 1e-12)


def test_a_likelihood_gives_the_inverse_hessian_under_vmap():
    def surprise(p, y):
        return jnp.sum((y - p["mean"]) ** 2 / (2 * p["sd"] ** 2) + jnp.log(p["sd"]))

    def errors(y):
        return covariance(surprise, {"mean": y.mean(), "sd": y.std()}, args=(y,)).stderr

    ys = np.stack([Y, 1e6 * X])
    expected = {"mean": ys.std(1) / 20**0.5, "sd": ys.std(1) / 40**0.5}
    assert_close(jax.vmap(errors)(ys), expected, 1e-9)


def test_the_report_of_a_line():
    loss = SumOfSquares(lambda p: p[0] * X + p[1] - Y)
    a, errors = LINE[0], np.diag(MATRIX) ** 0.5
    lines = [line.split() for line in str(covariance(loss, LINE)).splitlines()]
    assert lines[1] == ["[0]", f"{a:.6g}", f"{errors[0]:.3g}", f"({errors[0] / a:.2%})"]
    assert lines[-1] == ["[0]", "and", "[1]:", f"{MATRIX[0, 1] / errors.prod():+.4f}"]


def test_the_reports_give_the_digits_that_a_small_error_warrants():
    data = 5.0003149e9 + 1e3 * np.random.default_rng(0).normal(size=50)
    loss = SumOfSquares(lambda p: p["f0"] - data)
    fit = solve(loss, {"f0": 5e9})
    mean, error = f"{data.mean():.0f}", f"{data.std(ddof=1) / 50**0.5:.0f}"
    assert str(fit).split()[-2:] == ["f0", mean]
    assert str(covariance(loss, fit.model)).split()[-3:] == ["f0", mean, error]


@pytest.mark.parametrize("is_squares", [True, False])
def test_what_the_data_do_not_determine_is_named_and_the_rest_is_right(is_squares):
    squares = SumOfSquares(lambda p: p["a"] * p["b"] * X + p["c"] - Y)
    loss = squares if is_squares else lambda p: squares(p)
    model = {"a": 4.0, "b": LINE[0] / 4 + 1e-11, "c": LINE[1], "unused": jnp.ones(1)}
    found = covariance(loss, model)
    assert found.undetermined == ["a", "b", "unused[0]"]
    assert "The data do not determine a, b, unused[0]." in str(found)
    matrix = np.polyfit(X, Y, 1, cov=is_squares or "unscaled")[1]
    assert_close(found.stderr["c"], matrix[1, 1] ** 0.5)


def test_too_few_data_and_a_maximum_give_no_errors():
    found = covariance(SumOfSquares(lambda w: w - 1), jnp.ones(2))
    assert found.undetermined == ["[0]", "[1]"]
    assert "not at a minimum" in str(covariance(jnp.cos, 0.0))


def test_a_robust_error_is_hubers():
    y = np.array([-0.5, 0.5, 0, -0.2, 0.2, 90, -70])
    loss = SumOfSquares(lambda mean: mean - y, robust="huber")
    variance = np.sum(np.clip(y, -1, 1) ** 2) / 6 / (5 / 7) ** 2
    assert_close(covariance(loss, 0.0).stderr, (variance / 7) ** 0.5, 1e-12)
    with pytest.raises(ValueError, match="Drop `absolute`"):
        covariance(loss, 0.0, absolute=True)


def test_a_robust_error_is_the_scatter_of_fits_with_outliers():
    loss = SumOfSquares(lambda mean, y: mean - y, robust="cauchy")

    def fitted(y):
        mean = solve(loss, jnp.median(y), args=(y,)).model
        return mean, covariance(loss, mean, args=(y,)).stderr

    rng, shape = np.random.default_rng(0), (4000, 100)
    ys = rng.normal(size=shape) * np.where(rng.random(shape) < 0.04, 20, 1)
    means, errors = jax.vmap(fitted)(ys)
    assert abs(errors.mean() / means.std() - 1) < 0.04


@pytest.mark.parametrize("is_squares", [True, False])
def test_what_a_fit_held_is_held_in_its_errors(is_squares):
    def residuals(p):  # The slope in `power` is NaN.
        return jnp.polyval(p["w"], -((-X) ** p["power"])) - Y

    squares = (
        SumOfSquares(residuals, forward=True) if is_squares else SumOfSquares(residuals)
    )
    loss = squares if is_squares else lambda p: squares(p)
    frozen = {"power": True, "w": np.array([True, False, False])}
    solver = Freeze(GaussNewton() if is_squares else LBFGS(), frozen)
    fit = solve(loss, {"power": 1.0, "w": jnp.zeros(3)}, solver)
    matrix = np.pad(np.polyfit(X, Y, 1, cov=is_squares or "unscaled")[1], (2, 0))
    found = jax.jit(lambda fit: covariance(loss, fit))(fit)
    assert_close(found.matrix, matrix)
    assert_close(found.stderr, {"power": 0.0, "w": np.diag(matrix)[1:] ** 0.5})
    for report in fit, found:
        held = {x.split()[0] for x in str(report).splitlines() if x.endswith("held")}
        assert held == {"power", "w[0]"}
