"""The table of `fits`, and error against seconds on three scientific problems.

The clock is the process's CPU time, so run it on one core, as with `taskset -c 0`.
"""

import functools
import itertools
import math
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optax
import optimistix
import scipy.optimize
from jax.flatten_util import ravel_pytree
from matplotlib.figure import Figure

import eqopt
import equations
import fits
import harness

FLOOR = 1e-12  # errors below this differ only by rounding
OURS = "SSBroyden", "GaussNewton"


def loss_of(problem, vmap=jax.vmap):
    residuals = functools.partial(problem.residuals, vmap=vmap)
    return eqopt.SumOfSquares(residuals, forward=problem.is_ode)


def in_chunks(init, advance, chunks=10**9):
    """A runner, from two functions of `(weights, state)`, which it compiles.

    A runner takes the first weights and `is_over`. It passes its weights to that now
    and then, and stops when told to.
    """
    advance = jax.jit(advance, donate_argnums=0)

    @jax.jit
    def start(weights):
        # With no weak type, for which `advance` would be compiled a second time.
        return jax.tree.map(lambda x: jnp.array(x, x.dtype), (weights, init(weights)))

    def runner(weights, is_over):
        carry = start(weights)
        for _ in range(chunks):
            carry = advance(carry)
            if is_over(carry[0]):
                return

    return runner


def repeated(step, n):
    return lambda carry: jax.lax.fori_loop(0, n, lambda _, x: step(*x), carry)


def with_eqopt(opt, loss, n):
    def advance(carry):
        return eqopt.run(loss, carry[0], opt, steps=n, state=carry[1])[:2]

    return in_chunks(opt.init, advance)


def with_adam(loss, n, rate, steps):
    tx = optax.adam(optax.cosine_decay_schedule(rate, steps))

    def step(w, state):
        updates, state = tx.update(jax.grad(loss)(w), state)
        return optax.apply_updates(w, updates), state

    return in_chunks(tx.init, repeated(step, n), steps // n)


def with_lbfgs(loss, n, memory):
    tx = optax.lbfgs(memory_size=memory)

    def step(w, state):
        value, grad = optax.value_and_grad_from_state(loss)(w, state=state)
        updates, state = tx.update(
            grad, state, w, value=value, grad=grad, value_fn=lambda w: loss(w)
        )
        return optax.apply_updates(w, updates), state

    return in_chunks(tx.init, repeated(step, n))


def with_scipy(loss, like):
    unravel = ravel_pytree(like)[1]
    both = jax.jit(jax.value_and_grad(lambda x: loss(unravel(x))))
    unravel = jax.jit(unravel)

    def runner(weights, is_over):
        def callback(x):
            if is_over(lambda: unravel(x)):
                raise StopIteration

        start, options = ravel_pytree(weights)[0], {"gtol": 0, "maxiter": 10**9}
        scipy.optimize.minimize(
            lambda x: jax.device_get(both(x)),
            np.array(start),
            method="BFGS",
            jac=True,
            callback=callback,
            options=options,
        )

    return runner


def with_optimistix(solver, fn, like, n):
    """On one vector, which is faster there than a tree."""
    vector, unravel = ravel_pytree(like)
    paired = eqx.filter_closure_convert(lambda x, _: (fn(unravel(x)), None), vector, ())
    shapes, tags = jax.eval_shape(paired, vector, ()), frozenset()
    first, static = eqx.partition(
        solver.init(paired, vector, (), {}, *shapes, tags), eqx.is_array
    )

    def init(w):
        state = solver.init(paired, ravel_pytree(w)[0], (), {}, *shapes, tags)
        return jax.tree.leaves(eqx.filter(state, eqx.is_array))

    def step(x, arrays):
        state = eqx.combine(jax.tree.structure(first).unflatten(arrays), static)
        x, state, _ = solver.step(paired, x, (), {}, state, tags)
        return x, jax.tree.leaves(eqx.filter(state, eqx.is_array))

    def advance(carry):
        x, arrays = repeated(step, n)((ravel_pytree(carry[0])[0], carry[1]))
        return unravel(x), arrays

    return in_chunks(init, advance)


def runners(problem, like, steps):
    """For each solver, a runner for each of the settings that it is tuned over."""
    # How many cheap steps, and how many dear ones, lie between readings.
    n, m = (2, 1) if problem.is_ode else (min(50, steps), 2)
    loss, squares = loss_of(problem), loss_of(problem, eqopt.pointwise)
    return {
        "Adam": [with_adam(loss, n, x, steps) for x in (1e-2, 3e-2, 1e-1, 3e-1)],
        "Optax L-BFGS": [with_lbfgs(loss, n, memory) for memory in (10, 50)],
        "SciPy BFGS": [with_scipy(loss, like)],
        "Optimistix BFGS": [with_optimistix(optimistix.BFGS(0, 0), loss, like, n)],
        "Optimistix LM": [
            with_optimistix(
                optimistix.LevenbergMarquardt(0, 0, linear_solver=solver),
                functools.partial(problem.residuals, vmap=vmap),
                like,
                m,
            )
            for solver in (lineax.QR(), lineax.Normal(lineax.Cholesky()))
            for vmap in (jax.vmap, eqopt.pointwise)[: 1 if problem.is_ode else 2]
        ],
        "SSBroyden": [with_eqopt(eqopt.SSBroyden(), loss, n)],
        "GaussNewton": [with_eqopt(eqopt.GaussNewton(), squares, m)],
    }


def curve(runner, weights, error, seconds):
    """Rows of seconds and error. The clock stops while an error is measured."""
    rows = [(0.0, float(error(weights)))]

    def is_over(found):
        nonlocal start
        jax.block_until_ready(found)
        spent = rows[-1][0] + time.process_time() - start
        found = float(error(found() if callable(found) else found))
        rows.append((spent, math.inf if math.isnan(found) else max(found, FLOOR)))
        start = time.process_time()
        return spent >= seconds or found <= FLOOR

    start = time.process_time()
    runner(weights, is_over)
    return np.array(rows)


def race(problem, seeds, steps):
    """Each solver's curve for each seed, in the time that Adam needs for `steps` steps.

    A solver has the setting that is best on the first seed, and they take turns.
    """
    starts, error = [problem.start(i) for i in range(seeds)], jax.jit(problem.error)

    @functools.cache
    def typical(runner, seed, seconds):
        """The median of a few runs, if one is so short that its time is noisy."""
        curves = [curve(runner, starts[seed], error, seconds)]
        if curves[0][-1, 0] < 0.1:
            curves += [curve(runner, starts[seed], error, seconds) for _ in range(8)]
        return sorted(curves, key=lambda x: x[-1, 0])[len(curves) // 2]

    def best(candidates, seconds):
        for runner in candidates:
            curve(runner, starts[0], error, 0)  # which compiles it
        return min(candidates, key=lambda x: tuple(typical(x, 0, seconds)[-1, ::-1]))

    field = runners(problem, starts[0], steps)
    adam = best(field.pop("Adam"), math.inf)
    seconds = typical(adam, 0, math.inf)[-1, 0]
    entries = {"Adam": (adam, math.inf)}
    entries |= {name: (best(x, seconds), seconds) for name, x in field.items()}
    rounds = [
        {name: typical(x, seed, limit) for name, (x, limit) in entries.items()}
        for seed in range(seeds)
    ]
    return {name: [curves[name] for curves in rounds] for name in entries}


def arrival(curve, error):
    """The first time at which the error is at most `error`."""
    return min(curve[curve[:, 1] <= error, 0], default=math.inf)


def tabulate(title, curves):
    def share(ours, theirs):
        found = [
            arrival(a, b[-1, 1]) / max(arrival(b, b[-1, 1]), b[1, 0])
            for a, b in zip(ours, theirs, strict=True)
        ]
        return f"{np.median(found):.2g} ({max(found):.2g})".replace("inf", "never")

    rows = []
    for name, own in curves.items():
        error = np.median([x[-1, 1] for x in own])
        seconds = np.median([arrival(x, x[-1, 1]) for x in own])
        shares = ["" if name in OURS else share(curves[x], own) for x in OURS]
        rows.append([name, f"{error:.1e}", float(seconds), *shares])
    harness.show(
        f"{title}: each final error, and eqopt's time to it over the solver's own. "
        "The median seed, and in brackets the worst",
        ["solver", "error", "seconds", *OURS],
        rows,
    )


def plot(results, path):
    """Of each solver's runs, the one with the median final error."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (title, curves) in zip(panels, results.items(), strict=True):
        for name, own in curves.items():
            median = sorted(own, key=lambda x: tuple(x[-1, ::-1]))[len(own) // 2]
            style = {"linewidth": 2} if name in OURS else {"linewidth": 1, "ls": "--"}
            axes.loglog(*median[1:].T, label=name, **style)
        axes.set(title=title, xlabel="CPU seconds")
    panels[0].set_ylabel("relative error")
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)


def accuracies(steps):
    """Print each solver's error on the Poisson problem, after its number of `steps`."""
    solvers = {
        "SSBroyden": (eqopt.SSBroyden(), jax.vmap),
        "GaussNewton": (eqopt.GaussNewton(), eqopt.pointwise),
    }
    rows = []
    for bits, name in itertools.product((64, 32), steps):
        with jax.enable_x64(bits == 64):
            problem, (opt, vmap) = equations.poisson(), solvers[name]
            loss, starts = loss_of(problem, vmap), map(problem.start, range(5))
            ends = (eqopt.run(loss, w, opt, steps=steps[name])[0] for w in starts)
            found = [float(problem.error(weights)) for weights in ends]
        spread = (f"{f(found):.1e}" for f in (np.median, min, max))
        rows.append([name, steps[name], bits, *spread])
    columns = ["solver", "steps", "bits", "median", "least", "largest"]
    harness.show("The Poisson problem's error over five seeds", columns, rows)


def main(argv=None, path="solvers.png"):
    quick = harness.is_quick(__doc__, argv)
    fits.main(quick)
    accuracies({"GaussNewton": 1} if quick else {"SSBroyden": 3000, "GaussNewton": 500})
    problems = {
        "Poisson": equations.poisson,
        "Burgers": equations.burgers,
        "Lotka-Volterra": equations.lotka_volterra,
    }
    seeds, steps, results = (1, 2, {}) if quick else (3, 10_000, {})
    with jax.enable_x64():
        for title in ["Lotka-Volterra"] if quick else problems:
            results[title] = race(problems[title](), seeds, steps)
            tabulate(title, results[title])
    plot(results, path)


if __name__ == "__main__":
    main()
