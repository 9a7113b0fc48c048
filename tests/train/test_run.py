import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import SGD, run
from tests.helpers import assert_close, f32, mlp
from tests.train.dropout import KEY, by_hand, noisy

X = np.random.default_rng(0).normal(size=(5, 8, 2)).astype("f4")


def bowl(w):
    return (w - 4) ** 2


@pytest.mark.parametrize("batches", [X, lambda i: jnp.asarray(X)[i]], ids=["x", "fn"])
def test_it_equals_a_loop_written_with_optax(batches):
    model, tx = mlp(), optax.adam(0.1)
    trained, _, history = run(noisy, model, eqopt.Adam(0.1), batches, steps=4, key=KEY)
    model, values = by_hand(tx, model, X[:4])
    assert_close(history["loss"], values, 1e-5)
    assert_close(trained, model, 1e-5)
    assert history["step"].tolist() == history["steps"].tolist() == [1, 2, 3, 4]


def test_vmap_sweeps_16_rates_and_each_stops_by_itself():
    def train(rate):
        w, _, history = run(bowl, f32(0), SGD(rate), steps=30, until=is_flat)
        return w, history["step"][-1]

    def is_flat(logs):
        return logs["grad_norm"] < 0.1

    rates = np.linspace(0.02, 0.4, 16, dtype="f4")
    w, steps = jax.vmap(train)(rates)
    shrink = 1 - 2 * rates
    expected = np.minimum(np.ceil(np.log(0.1 / 8) / np.log(shrink)) + 1, 30)
    assert steps.tolist() == expected.tolist()
    assert_close(w, 4 - 4 * shrink**expected, 1e-5)


@pytest.mark.parametrize("until", [None, lambda logs: logs["step"] == 6])
def test_its_derivative_matches_finite_differences(until, x64):
    @jax.jit
    def final(x):
        def loss(w):
            return jnp.sum(jnp.cosh(w - x[1]))

        w, _, _ = run(loss, jnp.arange(2.0), eqopt.Adam(x[0]), steps=9, until=until)
        return jnp.sum(w**2)

    x, h = np.array([0.1, 0.7]), 1e-6
    slopes = [(final(x + d) - final(x - d)) / (2 * h) for d in h * np.eye(2)]
    assert_close(jax.grad(final)(x), slopes)


def test_it_goes_on_from_a_state_with_layers_aux_and_microbatches():
    def loss(model, x, layers):
        axes = dict(in_axes=(0, None), out_axes=(0, None), axis_name="batch")
        y, layers = jax.vmap(model, **axes)(x, layers)
        return jnp.mean((y - 1) ** 2), layers, x.mean()

    def train(pair, x, state=None):
        return run(loss, pair, opt, x, state=state, has_aux=True, microbatches=2)

    opt = eqopt.Adam(0.1)
    pair = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="ema")
    half, state, _ = train(pair, X[:2], opt.init(pair[0]))
    resumed, _, _ = train(half, X[2:4], state)
    whole, _, history = train(pair, X[:4])
    assert_close(resumed, whole)
    assert_close(history["aux"], X[:4].mean((1, 2)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`steps` must say"),
        (dict(steps=-1), "at least 0"),
        (dict(batches=X, steps=6), "only 5 rows"),
        (dict(batches={"x": X, "y": X[1:]}), "5 at `x` and 4 at `y`"),
        (dict(batches=iter(X)), "use `fit`"),
        (dict(steps=1, until=lambda logs: jnp.ones(2)), "one bool"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(bowl, f32(0), SGD(0.1), **options)


@pytest.mark.parametrize(
    ("opt", "reuses"),
    [
        (eqopt.Freeze(eqopt.LBFGS(), eqopt.select.path("b")), True),
        (eqopt.Chain(eqopt.LBFGS(), eqopt.Scale(0.5)), False),
        (eqopt.LBFGS(weight_decay=0.1), False),
    ],
)
def test_a_line_searchs_last_evaluation_starts_the_next_step(opt, reuses, x64):
    def loss(w):
        jax.debug.callback(lambda: calls.append(None))
        return jnp.sum(
            jnp.logspace(-2, 0, 40) * abs(w["z"] - jax.lax.complex(w["b"], 1.0)) ** 2
        )

    w, calls = {"z": jnp.zeros(40, complex), "b": jnp.ones(())}, []
    found, _, history = run(loss, w, opt, steps=30)
    jax.effects_barrier()
    evaluations, calls[:] = len(calls), []
    expected, _, every = run(lambda w, _: loss(w), w, opt, jnp.zeros(30))
    jax.effects_barrier()
    assert_close((found, history["loss"]), (expected, every["loss"]), 1e-9)
    assert len(calls) - evaluations == (29 if reuses else 0)
    assert not reuses or evaluations <= 32


def test_a_projection_after_a_line_search_is_refused():
    box = eqopt.Project(optax.projections.projection_non_negative)
    with pytest.raises(ValueError, match="LBFGS .* Project"):
        eqopt.Chain(eqopt.LBFGS(), box)


def test_the_history_has_the_gradient_norm_that_until_saw():
    def until(logs):
        return logs["grad_norm"] < 3

    _, _, history = run(bowl, f32(0), SGD(0.25), steps=4, until=until)
    assert history["grad_norm"].tolist() == [8, 4, 2, 2]


def test_a_batch_of_runs_ends_with_its_slowest():
    def loss(w):
        jax.debug.callback(lambda: calls.append(None))
        return bowl(w)

    def train(rate):
        _, _, history = run(loss, f32(0), SGD(rate), steps=50, until=is_flat)
        return history["step"][-1]

    def is_flat(logs):
        return logs["grad_norm"] < 0.1

    calls = []
    steps = jax.vmap(train)(f32([0.5, 0.25, 0.4]))
    jax.effects_barrier()
    assert steps.tolist() == [2, 8, 4] and len(calls) == 8


def test_no_rows_give_an_empty_history():
    model, _, history = run(noisy, mlp(), eqopt.Adam(0.1), X[:0], key=KEY)
    assert_close(model, mlp(), 0)
    assert history["loss"].shape == history["step"].shape == (0,)
