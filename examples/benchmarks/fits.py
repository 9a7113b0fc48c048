"""`solve` and `covariance` on standard problems, beside SciPy and Optimistix.

eqopt has its default settings, but for `max_steps`. On NIST's problems the others get
exact derivatives and tight tolerances, and SciPy also `x_scale="jac"`.
"""

import collections
import functools
import importlib.util
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize

import eqopt
import harness
import nist

LIBRARIES = "eqopt", "SciPy", "Optimistix"
STEPS = 10_000


def fitters(residuals, dtype):
    """For each library, a function from a start and units to a fit and its verdict."""
    tolerance = 1e-13 if dtype is np.float64 else 1e-6
    fn, jacobian = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))

    @jax.jit
    def ours(start, units):
        loss = eqopt.SumOfSquares(residuals)
        fit = eqopt.solve(loss, start, args=(units,), max_steps=STEPS, throw=False)
        return fit.model, fit.converged

    def scipys(start, units):
        fit = scipy.optimize.least_squares(
            lambda b: np.array(fn(b.astype(dtype), units), float),
            start.astype(float),
            lambda b: np.array(jacobian(b.astype(dtype), units), float),
            x_scale="jac",
            max_nfev=STEPS,
            **dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15),
        )
        return fit.x, fit.success

    @jax.jit
    def optimistixs(start, units):
        solver = optimistix.LevenbergMarquardt(tolerance, tolerance**2)
        fit = optimistix.least_squares(
            residuals, solver, start, units, max_steps=STEPS, throw=False
        )
        return fit.value, fit.result == optimistix.RESULTS.successful

    return dict(zip(LIBRARIES, (ours, scipys, optimistixs), strict=True))


def standard_errors(residuals, found):
    """Each library's, at its own fit. SciPy's are those of `curve_fit`."""
    ours = eqopt.covariance(eqopt.SumOfSquares(residuals), found["eqopt"]).stderr
    fn, jacobian = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))
    zeros = np.zeros(len(fn(found["SciPy"])))
    _, matrix = scipy.optimize.curve_fit(
        lambda _, *b: np.array(fn(np.array(b))),
        zeros,
        zeros,
        found["SciPy"],
        jac=lambda _, *b: np.array(jacobian(np.array(b))),
    )
    return {"eqopt": ours, "SciPy": np.diag(matrix) ** 0.5}


def certified(names):
    """Rows that count NIST's problems which each library gets right."""
    rng, counts = np.random.default_rng(0), collections.defaultdict(dict)

    def count(row, library, is_so):
        counts[row].setdefault(library, []).append(bool(is_so))

    for name in names:
        problem, found = nist.PROBLEMS[name], {}
        starts, truth = (
            np.array([problem["start1"], problem["start2"]]),
            problem["certified"],
        )
        draws, ones = 10 ** rng.uniform(-6, 6, (4, len(truth))), np.ones(len(truth))
        for library, fit in fitters(nist.residuals(name), np.float64).items():
            for start in starts:
                found[library], converged = fit(start, ones)
                is_right = nist.digits(found[library], truth) >= 6
                count("NIST, both starts, six digits", library, is_right)
                count("wrong verdicts among those", library, converged != is_right)
            for units in draws:
                b = fit(starts[1] / units, units)[0] * units
                count("random units, six digits", library, nist.digits(b, truth) >= 6)
        for library, errors in standard_errors(nist.residuals(name), found).items():
            is_right = nist.digits(errors, problem["certified_sd"]) >= 4
            count("standard errors, four digits", library, is_right)
        with jax.enable_x64(False):
            narrow = fitters(nist.residuals(name, np.float32), np.float32)
            for library, fit in narrow.items():
                b, _ = fit(np.float32(starts[1]), np.float32(ones))
                count("float32, three digits", library, nist.digits(b, truth) >= 3)
        jax.clear_caches()
    return [
        [row, *(f"{sum(x[k])} of {len(x[k])}" if k in x else "" for k in LIBRARIES)]
        for row, x in counts.items()
    ]


def bounded_runs(problem):
    """The loss and the evaluations of `solve`, and of L-BFGS-B at two settings."""

    def loss(y):
        return problem.objective(y, problem.args)

    start, *bounds = (np.array(x, float) for x in (problem.y0, *problem.bounds))
    fit = eqopt.solve(loss, start, bounds=bounds, max_steps=STEPS, throw=False)
    runs, both = [(fit.value, fit.evaluations)], jax.jit(jax.value_and_grad(loss))
    for options in {}, {"ftol": 1e-16, "gtol": 0}:
        result = scipy.optimize.minimize(
            lambda y: jax.device_get(both(y)),
            start,
            method="L-BFGS-B",
            jac=True,
            bounds=scipy.optimize.Bounds(*bounds),
            options=options | {"maxiter": STEPS},
        )
        runs.append((result.fun, result.nfev))
    jax.clear_caches()
    return runs


def cutest():
    """CUTEst's bounded problems of up to 24 variables, as `sif2jax` has them."""
    # Its two outer packages build every other problem too, which takes many minutes.
    for name in "sif2jax", "sif2jax.cutest":
        sys.modules[name] = importlib.util.module_from_spec(
            importlib.util.find_spec(name)
        )
    from sif2jax.cutest._bounded_minimisation import bounded_minimisation_problems

    return [
        p
        for p in bounded_minimisation_problems
        if jax.eval_shape(lambda p=p: p.y0).size <= 24
    ]


def bounded():
    values, evaluations = np.array([*map(bounded_runs, cutest())], float).T
    least = np.nanmin(values, 0)
    is_solved = values - least <= 1e-6 * np.maximum(abs(least), 0.01)
    rows, solved = [], [f"{x.sum()} of {len(x)}" for x in is_solved]
    for i, setting in enumerate(["its defaults", "rounding"], 1):
        both = is_solved[0] & is_solved[i]
        ours, theirs = evaluations[0, both], evaluations[i, both]
        ratio = np.exp(np.log(ours / theirs).mean())
        rows += [
            [f"bounded CUTEst, L-BFGS-B to {setting}", solved[0], solved[i], ""],
            ["evaluations where both succeed", int(ours.sum()), int(theirs.sum()), ""],
            ["their ratio's geometric mean", float(ratio), 1, ""],
        ]
    return rows


T, START = np.linspace(0, 4, 30), np.array([1, 1, 0.1])


def decay(p, y, exp=jnp.exp):
    return p[0] * exp(-p[1] * T) + p[2] - y


def decays(n):
    rng = np.random.default_rng(0)
    truths = rng.uniform([1, 0.5, 0], [3, 2, 1], (n, 3))
    return np.stack([decay(p, rng.normal(0, 0.05, len(T)), np.exp) for p in truths])


def batched(n):
    """Rows for `n` fits of a decay. SciPy's time is that of a tenth, times ten."""

    def ours(y):
        fit = eqopt.solve(eqopt.SumOfSquares(decay), START, args=(y,))
        return fit.model, fit.evaluations

    def optimistixs(y):
        solver = optimistix.LevenbergMarquardt(1e-8, 1e-8)
        fit = optimistix.least_squares(decay, solver, jnp.array(START), y, throw=False)
        return fit.value, fit.stats["num_steps"]

    def jacobian(p, y, exp):
        fall = exp(-p[1] * T)
        return np.stack([fall, -p[0] * T * fall, np.ones_like(T)], 1)

    def scipys(jacobian, ys):
        fit = functools.partial(scipy.optimize.least_squares, decay, START, jacobian)
        fits = [fit(args=(y, np.exp)) for y in ys[: n // 10]]
        return np.stack([x.x for x in fits]), np.array([x.nfev for x in fits])

    runs = {
        "eqopt": jax.jit(jax.vmap(ours)),
        "SciPy": functools.partial(scipys, "2-point"),
        "Optimistix": jax.jit(jax.vmap(optimistixs)),
        "SciPy with a Jacobian": functools.partial(scipys, jacobian),
    }
    ys, times, results = decays(n), collections.defaultdict(list), {}
    for _ in range(6):
        for name, run in runs.items():
            start = time.process_time()
            results[name] = jax.block_until_ready(run(ys))
            factor = n / len(results[name][0])
            times[name].append(factor * (time.process_time() - start))
    for found, _ in results.values():
        np.testing.assert_allclose(found[: n // 10], results["SciPy"][0], atol=1e-4)
    *seconds, by_hand = (float(np.median(x[1:])) for x in times.values())
    return [
        [f"{n:,} fits, CPU seconds", *seconds],
        ["with a Jacobian written by hand", "", by_hand, ""],
        ["evaluations of the slowest", *(int(results[x][1].max()) for x in LIBRARIES)],
    ]


def derivatives():
    """Rows with the largest gap between a fit's derivatives and finite differences."""
    (y,), h = decays(1), 1e-4

    def gap(fit):
        def moved(x):
            return fit(y + x[0] + x[1] * np.sin(T))

        moved, steps = jax.jit(moved), h * np.eye(2)
        expected = np.stack([(moved(d) - moved(-d)) / (2 * h) for d in steps], 1)
        found = (mode(moved)(np.zeros(2)) for mode in (jax.jacfwd, jax.jacrev))
        return f"{max(abs(x - expected).max() for x in found):.0e}"

    def ours(solver, y):
        return eqopt.solve(eqopt.SumOfSquares(decay), START, solver, args=(y,)).model

    def theirs(solver, y):
        return optimistix.least_squares(
            decay, solver(1e-12, 1e-12), jnp.array(START), y
        ).value

    pairs = [
        (eqopt.GaussNewton(), optimistix.LevenbergMarquardt),
        (eqopt.LBFGS(), optimistix.LBFGS),
        (eqopt.SSBroyden(), optimistix.BFGS),
    ]
    return [
        [
            f"a derivative's error, {type(own).__name__}",
            gap(functools.partial(ours, own)),
            "",
            gap(functools.partial(theirs, peer)),
        ]
        for own, peer in pairs
    ]


def main(quick=False):
    with jax.enable_x64(), np.errstate(all="ignore"):
        rows = certified(["Misra1a"] if quick else nist.PROBLEMS)
        rows += batched(10 if quick else 10_000)
        if not quick:
            rows += derivatives() + bounded()
    harness.show("Fits", ["", *LIBRARIES], rows)


if __name__ == "__main__":
    main(harness.is_quick(__doc__))
