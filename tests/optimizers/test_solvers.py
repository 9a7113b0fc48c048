"""SSBroyden and GaussNewton: single updates, known minima, and composition."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
import equations
from eqopt import GaussNewton, SSBroyden, SumOfSquares
from tests.helpers import assert_close, sampled
from tests.solve import decay
from tests.solve.known import PROBLEMS, as_branch, only_forward, rank_one, rosenbrock

pytestmark = pytest.mark.usefixtures("x64")
SOLVERS = {"SSBroyden": SSBroyden(), "GaussNewton": GaussNewton()}


def curved(n, size):
    """Residuals, and the same with their Jacobian in NumPy, and a start."""
    rng = np.random.default_rng(1)
    a, y = rng.normal(size=(n, size)), rng.uniform(-0.9, 0.9, n)

    def by_hand(w):
        return np.tanh(a @ w) - y, a / np.cosh(a @ w)[:, None] ** 2

    loss = SumOfSquares(lambda w: jnp.tanh(jnp.asarray(a) @ w) - y)
    return loss, by_hand, jnp.asarray(rng.normal(size=size))


def broyden(variant, inverse, g, s, y, length):
    z = inverse @ y
    p, q = y @ s, y @ z
    h, b = q / p, -length * (s @ g) / p
    phi, tau = 1, 1 if variant == "bfgs" else min(1, 1 / b)
    if variant == "broyden":
        a = b * h - 1
        rho = min(1, h * (1 - np.sqrt(abs(a) / (1 + a))))
        theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
        sigma = 1 + a * theta
        phi, e = (1 - theta) / sigma, abs(sigma) ** (1 / (1 - len(s)))
        tau = min(tau * e, sigma) if theta <= 0 else tau * min(e, 1 / theta)
    v = s / p - z / q
    rest = inverse - np.outer(z, z) / q + phi * q * np.outer(v, v)
    return rest / tau + np.outer(s, s) / p


@pytest.mark.parametrize("variant", ["broyden", "ssbfgs", "bfgs"])
def test_each_broyden_step_meets_wolfe_and_updates_as_in_numpy(variant):
    (loss, by_hand, w), opt = curved(9, 5), SSBroyden(variant)
    step, state = eqopt.make_step(loss, opt, donate=False), opt.init(w)
    for _ in range(10):
        new, after, _ = step(w, state)
        (r, jacobian), (r1, jacobian1) = by_hand(np.array(w)), by_hand(np.array(new))
        g, g1, s = r @ jacobian, r1 @ jacobian1, np.array(new - w)
        inverse, length = np.array(state.root @ state.root.T), float(after.length)
        assert_close(s, -length * inverse @ g, 1e-12)
        assert r1 @ r1 / 2 <= r @ r / 2 + 1e-4 * s @ g and abs(s @ g1) <= -0.9 * s @ g
        expected = broyden(variant, inverse, g, s, g1 - g, length)
        assert_close(after.root @ after.root.T, expected, 1e-9)
        w, state = new, after


def damped(jacobian, e, damping, scale=1):
    diagonal = damping * scale**2 * np.eye(jacobian.shape[1])
    return np.linalg.solve(jacobian.T @ jacobian + diagonal, e @ jacobian)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((9, 5), dict(chunk_size=2)),
        ((5, 9), dict(chunk_size=2)),
        ((9, 5), dict(matrix_free=True)),
    ],
)
def test_levenberg_marquardt_steps_as_in_numpy(shape, options):
    loss, by_hand, start = curved(*shape)
    start *= 2  # far enough for a step to be rejected
    found, _, history = eqopt.run(loss, start, GaussNewton(**options), steps=6)
    w, damping, dampings, scale = np.array(start), 1e-3, [], 0
    for _ in range(6):
        r, jacobian = by_hand(w)
        scale = np.maximum(scale, np.linalg.norm(jacobian, axis=0))
        while sum(by_hand(w - damped(jacobian, r, damping, scale))[0] ** 2) >= r @ r:
            damping *= 2
        w, damping = w - damped(jacobian, r, damping, scale), damping / 3
        dampings.append(damping)
    assert max(dampings) > 1e-3 / 3, "a step is to be rejected"
    assert_close(history["damping"], dampings, 1e-12)
    assert_close(found, w, 1e-8)


def test_spring_steps_as_in_numpy():
    loss, by_hand, start = curved(5, 9)
    opt = GaussNewton(0.1, 0.8, learning_rate=0.5, max_norm=0.4)
    w, u = np.array(start), np.zeros(9)
    for _ in range(6):
        r, jacobian = by_hand(w)
        u = 0.8 * u + damped(jacobian, r - 0.8 * jacobian @ u, 0.1)
        w = w - u * min(0.5, 0.4 / np.linalg.norm(u))
    assert_close(eqopt.run(loss, start, opt, steps=6)[0], w, 1e-12)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_solver_finds_known_minima_and_stays_there(solver):
    branches = [as_branch(fn, start) for fn, start, *_ in PROBLEMS.values()]
    loss = SumOfSquares(lambda w, i: jax.lax.switch(i, branches, w))
    opt = SOLVERS[solver]
    for i, (name, (_, start, best, least)) in enumerate(PROBLEMS.items()):
        w, which = (
            jnp.asarray(np.pad(start, (0, 4 - len(start))), float),
            jnp.full(500, i),
        )
        w, state, history = eqopt.run(loss, w, opt, which, state=opt.init(w))
        arrays, scale = jax.tree.leaves((history, state)), min(1, history["loss"][0])
        assert all(np.isfinite(x).all() for x in arrays), name
        assert abs(loss(w, i) - least) < 1e-14 * (scale + least), name
        if best is not None:
            np.testing.assert_allclose(w[: len(best)], best, 1e-7, err_msg=name)
            later, *_ = eqopt.run(loss, w, opt, which, state=state)
            assert np.array_equal(later, w), name


def fit_line(model, x, y):
    return {"fit": model["slope"] * x + model["offset"] - y}


X = np.linspace(0, 1, 8)
Y = 2 * X + np.cos(7 * X)
NESTINGS = {
    "Flatten": eqopt.Flatten,
    "ApplyIfFinite": eqopt.ApplyIfFinite,
    "LossScale": eqopt.LossScale,
    "bridged": lambda opt: optax.chain(eqopt.to_optax(opt)),
    "Route": lambda opt: eqopt.Route((True, opt)),
}


def line():
    return {"slope": jnp.zeros(()), "offset": jnp.ones(())}


@pytest.mark.parametrize(
    ("solver", "nesting"), sampled([(s, n) for s in SOLVERS for n in NESTINGS], 2)
)
def test_a_solver_works_inside_a_wrapper(solver, nesting):
    loss = SumOfSquares(lambda m: fit_line(m, X, Y))
    opt = NESTINGS[nesting](SOLVERS[solver])
    model, *_ = eqopt.run(loss, line(), opt, steps=10)
    assert_close(jnp.stack([model["slope"], model["offset"]]), np.polyfit(X, Y, 1))


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_frozen_fit_in_microbatches_resumes_from_its_checkpoint(solver, tmp_path):
    opt = eqopt.Freeze(SOLVERS[solver], eqopt.select.path("offset"))
    loss = SumOfSquares(lambda m, batch: fit_line(m, *batch))
    for steps in 1, 6:
        model, state, history = eqopt.fit(
            loss,
            line(),
            opt,
            [(X, Y)] * 6,
            steps=steps,
            microbatches=2,
            checkpoint=tmp_path / "run",
        )
    assert state.count == 6 and model["offset"] == 1
    assert_close(model["slope"], X @ (Y - 1) / (X @ X), 1e-7)


@pytest.mark.parametrize(("solver",), sampled([(s,) for s in SOLVERS], 1))
def test_a_frozen_part_of_a_leaf_is_held_while_the_rest_is_solved(solver):
    opt = eqopt.Freeze(SOLVERS[solver], np.array([False, True]))
    loss = SumOfSquares(lambda w: w[0] * X + w[1] - Y)
    w, *_ = eqopt.run(loss, jnp.ones(2), opt, steps=6)
    assert w[1] == 1
    assert_close(w[0], X @ (Y - 1) / (X @ X), 1e-7)


def test_a_run_stops_on_its_gradient_norm():
    _, state, history = eqopt.run(
        SumOfSquares(rosenbrock),
        jnp.array([-1.2, 1]),
        SSBroyden(),
        steps=200,
        until=lambda logs: logs["grad_norm"] < 1e-8,
    )
    assert state.count == history["step"][-1] < 60 and history["loss"][-1] < 1e-15


def test_broyden_recovers_from_a_failed_search():
    opt, w = SSBroyden(), jnp.array([-1.2, 1])
    blind = eqx.tree_at(lambda s: s.root, opt.init(w), jnp.zeros((2, 2)))
    w, _, history = eqopt.run(SumOfSquares(rosenbrock), w, opt, steps=60, state=blind)
    assert history["failures"][:2].tolist() == [1, 0]
    assert history["loss"][0] == history["loss"][1]
    assert_close(w, [1, 1])


def test_an_undamped_singular_system_gives_no_nan():
    w, *_ = eqopt.run(SumOfSquares(rank_one), jnp.ones(3), GaussNewton(0.0), steps=3)
    assert_close(SumOfSquares(rank_one)(w), 5 / 11, 1e-9)


@jax.custom_vjp
def only_reverse(x):
    return jnp.exp(x)


only_reverse.defvjp(lambda x: (jnp.exp(x),) * 2, lambda y, t: (y * t,))


@pytest.mark.parametrize(
    ("exp", "solver"),
    [
        (only_reverse, "GaussNewton"),
        (only_forward, "GaussNewton"),
        (only_forward, "SSBroyden"),
    ],
)
def test_residuals_may_have_only_one_mode_of_derivative(exp, solver):
    def residuals(k):
        return exp(k * X) - np.exp(2 * X)

    loss = SumOfSquares(residuals, forward=exp is only_forward)
    assert_close(eqopt.run(loss, jnp.ones(()), SOLVERS[solver], steps=12)[0], 2)


def test_pointwise_is_vmap_with_the_same_derivatives():
    def everything(vmap):
        def fn(w, x):
            return vmap(lambda x, i: {"a": jnp.sin(w * x), "b": w @ w + i})(x, counts)

        args, counts = (jnp.array([1.0, 2.0]), X), np.arange(8.0)
        second = jax.hessian(lambda *args: fn(*args)["a"].sum())
        return jax.jit(
            lambda: [f(*args) for f in (fn, jax.jacfwd(fn, (0, 1)), second)]
        )()

    assert_close(everything(eqopt.pointwise), everything(jax.vmap), 1e-14)


def test_residuals_may_have_layer_state():
    def residuals(w, layers):
        return w - 3, layers

    opt, pair = GaussNewton(0.0), (jnp.ones(2), eqx.nn.State(None))
    step = eqopt.make_step(SumOfSquares(residuals), opt, donate=False)
    assert_close(step(pair, opt.init(pair[0]))[0][0], [3, 3])


def test_complex_weights_and_residuals_are_pairs_of_reals():
    loss = SumOfSquares(lambda z: (z * z - 2j, {"size": abs(z)}))
    found, *_ = eqopt.run(loss, jnp.array(2 + 1j), GaussNewton(), steps=30)
    assert_close(found, 0.75**0.5 * (1 + 1j))


def test_a_derivative_through_gauss_newton_is_that_of_the_solution():
    def slope(scale):
        loss = SumOfSquares(lambda m: fit_line(m, X, scale * Y))
        return eqopt.run(loss, line(), GaussNewton(1e-9), steps=2)[0]["slope"]

    assert_close(jax.grad(slope)(1.0), np.polyfit(X, Y, 1)[0])


EVERY = [GaussNewton(), SSBroyden(), eqopt.LBFGS()]


@pytest.mark.parametrize("opt", EVERY, ids=repr)
def test_a_derivative_through_a_search_is_refused(opt):
    def offset(shift):
        loss = SumOfSquares(lambda p: decay.curve(p) - decay.Y - shift)
        return eqopt.run(loss, decay.START, opt, steps=30)[0][2]

    with pytest.raises(ValueError, match=f"{type(opt).__name__} .*`eqopt.solve`"):
        jax.grad(offset)(0.0)


@pytest.mark.parametrize("opt", EVERY, ids=repr)
def test_a_run_fits_at_any_scale_of_the_loss_and_never_hides_a_nan(opt):
    loss = SumOfSquares(lambda p, factor: factor * (decay.curve(p) - decay.Y))
    for factor in 1, 1e-9, 1e-12, 1e12, np.nan:
        found, *_ = eqopt.run(loss, decay.START, opt, np.full(60, float(factor)))
        expected = decay.best() * factor / factor
        np.testing.assert_allclose(found, expected, 1e-6, err_msg=str(factor))


@pytest.mark.parametrize(
    "matrix_free", [False, pytest.param(True, marks=pytest.mark.whole)]
)
def test_gauss_newton_takes_the_same_steps_in_any_units(matrix_free):
    loss = SumOfSquares(lambda p, units: decay.curve(p * units) - decay.Y)
    opt = GaussNewton(matrix_free=matrix_free)
    for units in np.array([[1e-6, 1, 1], [1e9, 1e-8, 1e3]]):
        found, *_ = eqopt.run(loss, decay.START / units, opt, np.tile(units, (9, 1)))
        assert_close(found * units, decay.best())


def test_gauss_newton_fits_nanovolts_over_nanoseconds():
    t = np.linspace(0, 2e-8, 30)
    loss = SumOfSquares(lambda p: p[0] * jnp.exp(-p[1] * t) - 3e-9 * np.exp(-2e8 * t))
    found, *_ = eqopt.run(loss, jnp.array([2e-9, 1e8]), GaussNewton(), steps=9)
    np.testing.assert_allclose(found, [3e-9, 2e8], 1e-10)


def test_a_jacobian_that_is_too_large_is_refused_with_its_size():
    loss, w = SumOfSquares(jnp.sin), jnp.ones(50_000)
    with pytest.raises(ValueError, match="60 GB with 50,000 residuals"):
        eqopt.run(loss, w, GaussNewton(), steps=1)
    with pytest.raises(ValueError, match="60 GB with 50,000 residuals"):
        eqopt.solve(loss, w)


def test_residuals_may_come_with_aux():
    opt = eqopt.SGD(0.5)
    loss = SumOfSquares(lambda w: ((w - 1, 2 * w), {"mean": w.mean()}))
    w, _, (value, aux) = eqopt.make_step(loss, opt, has_aux=True)(
        jnp.ones(2), opt.init(jnp.ones(2))
    )
    assert (w.tolist(), value, aux) == ([-1, -1], 4, {"mean": 1})


@pytest.mark.parametrize(
    ("loss", "build", "words"),
    [
        (jnp.sum, GaussNewton, "SumOfSquares"),
        (SumOfSquares(lambda w: w > 0), GaussNewton, "floating-point"),
        (None, lambda: eqopt.Chain(eqopt.Clip(1.0), GaussNewton()), "ignore"),
        (None, lambda: eqopt.SAM(GaussNewton(), opaque_mode=True), "ignore"),
        (None, lambda: eqopt.Maximize(GaussNewton()), "Maximize .* GaussNewton"),
        (None, lambda: eqopt.Multiply(GaussNewton(), 2.0), "search"),
        (None, lambda: eqopt.Multiply(SSBroyden(), 2.0), "search"),
        (None, lambda: SSBroyden(max_size=2), "72 B .* LBFGS"),
        (None, lambda: GaussNewton(max_size=2), "matrix_free"),
    ],
)
def test_what_cannot_be_right_is_refused(loss, build, words):
    with pytest.raises((TypeError, ValueError), match=words):
        eqopt.run(loss or SumOfSquares(abs), jnp.ones(3), build(), steps=1)


def test_describe_states_the_memory_and_the_accuracy():
    def table(opt, dtype):
        return str(eqopt.describe(opt, jax.ShapeDtypeStruct((1000,), dtype)))

    assert "dense, 8 MB\n" in table(SSBroyden(), "float64")
    assert "4 MB; expect 4 or 5 digits" in table(SSBroyden(), "float32")
    assert "8 kB a residual" in table(GaussNewton(), "float64")
    free = GaussNewton(matrix_free=True, max_size=1)
    assert "matrix-free; expect" in table(free, "float32")


@pytest.fixture
def optimized():
    """For a test whose time is in running a program, not in compiling it."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.mark.whole
@pytest.mark.parametrize(
    ("solver", "steps", "bound"),
    [("SSBroyden", 3000, 1e-6), ("GaussNewton", 500, 3e-6)],
)
def test_the_median_error_on_the_poisson_problem(solver, steps, bound, optimized):
    problem = equations.poisson()
    vmap = eqopt.pointwise if solver == "GaussNewton" else jax.vmap
    loss = SumOfSquares(lambda w: problem.residuals(w, vmap))
    starts = map(problem.start, range(5))
    ends = [eqopt.run(loss, w, SOLVERS[solver], steps=steps)[0] for w in starts]
    assert np.median([problem.error(w) for w in ends]) <= bound


@pytest.mark.whole
def test_estimated_column_norms_follow_the_units_too():
    (loss, _, start), opt = curved(30, 12), GaussNewton(matrix_free=True)
    scaled = SumOfSquares(lambda w, units: loss.residuals(w * units))
    one, other = (
        eqopt.run(scaled, start / units, opt, np.tile(units, (4, 1)))[0] * units
        for units in (np.ones(12), np.geomspace(1e-6, 1e6, 12))
    )
    assert_close(one, other)
    assert loss(one) < loss(start)
