"""`sweep`, against closed forms and against one `fit` for each point."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import SGD, schedules
from eqopt._train.sweep import room

ZERO = np.zeros((), "float32")
TARGETS = np.array([4.0, 2.0, 3.0, 5.0], "float32")
RATES = {"learning_rate": [0.1, 0.5, 1.5]}
pytestmark = pytest.mark.filterwarnings("ignore:The best")


def pull(w, target=4.0):
    return jnp.mean((w - target) ** 2) / 2


def descended(rates, targets=TARGETS):
    w, rates = 0.0, np.array(rates)
    for target in targets:
        w = w - rates * (w - target)
    return w


def sweep(*args, **options):
    return eqopt.sweep(*args, **{"grid": RATES, "progress": False} | options)


def assert_close(found, expected, rtol=1e-5):
    np.testing.assert_allclose(found, expected, rtol)


def test_the_recipe_scores_as_in_separate_fits(usual_promotion):
    model = eqx.nn.MLP(2, "scalar", 4, 1, key=jax.random.key(0))
    x = np.random.default_rng(0).normal(size=(13, 8, 2)).astype("float32")

    def loss(model, x):
        return jnp.mean((jax.vmap(model)(x) - x.prod(1)) ** 2)

    def held_out(model):
        return float(loss(model, x[-1]))

    opt = eqopt.default_recipe(12)
    grid = {"learning_rate": [0.003, 0.03, 1e30], "b1": [0.8, 0.9]}
    found = sweep(loss, model, opt, x[:12], grid=grid, validate=held_out)
    assert found.best["learning_rate"] == 0.03 and np.isinf(found.scores[2]).all()
    rebuilt = eqopt.default_recipe(12, learning_rate=0.03)
    assert found.optimizer == eqopt.replace(rebuilt, b1=found.best["b1"])
    *_, history = eqopt.fit(
        loss, model, found.optimizer, x[:12], validate=held_out, progress=False
    )
    assert_close(found.scores.min(), history["validation"][-1], 1e-3)
    assert_close(found.losses[1, found.scores[1].argmin()], history["loss"], 1e-3)


def test_a_number_is_a_schedules_peak():
    opt = SGD(schedules.WarmupConstant(0.0, 9.0, 2))
    found = sweep(pull, ZERO, opt, steps=2, validate=lambda w: w)
    assert_close(found.scores, [0.2, 1.0, 3.0])  # one step, at half the peak


SOURCES = {
    "rows": lambda: (jnp.asarray(TARGETS), {}),
    "list": lambda: (list(TARGETS), {}),
    "generator": lambda: ((x for x in TARGETS), {}),
    "traceable": lambda: (lambda i: jnp.asarray(TARGETS)[i], {"steps": 4}),
    "stateful": lambda: (lambda _, xs=iter(TARGETS): next(xs), {"steps": 4}),  # noqa: B008
    "ragged": lambda: ([np.full(1 + i // 3, x) for i, x in enumerate(TARGETS)], {}),
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_chunk_gets_the_same_batches(name):
    batches, options = SOURCES[name]()
    found = sweep(pull, ZERO, SGD(1.0), batches, validate=abs, chunk_size=2, **options)
    assert_close(found.scores, descended(RATES["learning_rate"]))


@pytest.mark.parametrize("kind", [tuple, list])
@pytest.mark.parametrize("is_stacked", [True, False])
def test_a_tuple_or_list_is_read_as_the_loss_takes_it(kind, is_stacked):
    def loss(w, batch):
        x, y = batch
        return pull(w, x.reshape(3) * y.reshape(3))

    x, y = np.ones((4, 3), "float32"), TARGETS[:, None].repeat(3, 1)
    batches = kind((x, y) if is_stacked else zip(x, y, strict=True))
    found = sweep(loss, ZERO, SGD(1.0), batches, validate=abs, epochs=2, chunk_size=2)
    assert_close(found.scores, descended(RATES["learning_rate"], [*TARGETS] * 2))


def test_memory_decides_the_chunks(monkeypatch):
    sizes, real = [], room.chunks
    module = "eqopt._train.sweep.sweep.chunks"
    monkeypatch.setattr(module, lambda n, most: sizes.append(most) or real(n, most))
    monkeypatch.setattr(room, "_CPU_BYTES", 10**6)
    for n in 10, 10**5:  # whose weights, gradient and update are over a megabyte
        found = sweep(pull, jnp.zeros(n), SGD(1.0), steps=1, validate=jnp.sum)
        assert_close(found.scores, [0.4, 2.0, 6.0], 1e-3)
    assert sizes[0] >= 3 and sizes[1] == 1
    assert [len(x) for x in real(10, 7)] == [5, 5]


def test_values_that_cannot_be_traced():
    grid = {"momentum": [None, 0.5], "learning_rate": [0.5, schedules.Constant(0.25)]}
    found = sweep(pull, ZERO, SGD(1.0), steps=2, grid=grid, validate=abs)
    assert_close(found.scores, [[3.0, 1.75], [4.0, 2.25]])
    grid = {"nesterov": [False, True]}
    found = sweep(pull, ZERO, SGD(0.5, 0.5), steps=1, grid=grid, validate=abs)
    assert_close(found.scores, [2.0, 3.0])


def test_a_function_may_build_optax_optimizers():
    found = sweep(pull, ZERO, optax.sgd, list(TARGETS), validate=abs)
    assert_close(found.scores, descended(RATES["learning_rate"]))
    assert isinstance(found.optimizer, optax.GradientTransformation)


def test_the_score_is_of_the_average_also_without_validate():
    opt, grid = eqopt.EMA(SGD(1.0), 0.5, debias=False), {"decay": [0.75, 0.5]}
    assert_close(sweep(pull, ZERO, opt, steps=1, grid=grid).scores, [4.5, 2.0])


def test_an_open_window_is_applied():
    opt = eqopt.MultiSteps(SGD(1.0), 3)
    found = sweep(pull, ZERO, opt, TARGETS, validate=abs)
    assert_close(found.scores, descended(RATES["learning_rate"], [3.0, 5.0]))


class Net(eqx.Module):
    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    last: eqx.nn.Linear

    def __init__(self, key):
        self.first, self.last = (
            eqx.nn.Linear(2, 3, key=key),
            eqx.nn.Linear(3, 1, key=key),
        )
        self.norm = eqx.nn.BatchNorm(3, "batch", mode="batch")

    def __call__(self, x, state):
        x, state = self.norm(self.first(x), state)
        return self.last(x), state


def test_layer_state_keys_aux_and_frozen_weights(usual_promotion):
    def loss(model, x, state, *, key):
        x += jax.random.normal(key, x.shape)
        y, state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)
        return jnp.mean((y - 1) ** 2), state, {"y": y}

    def validate(pair):
        y = eqx.nn.inference_mode(pair[0])(jnp.ones(2), pair[1])[0]
        return {"loss": (y[0] - 1) ** 2, "y": y}

    model, x = eqx.nn.make_with_state(Net)(jax.random.key(0)), jnp.ones((3, 4, 2))
    opt = eqopt.Freeze(SGD(1.0), eqopt.select.path("last"))
    options = dict(key=jax.random.key(1), has_aux=True, validate=validate)
    found = sweep(loss, model, opt, x, score=lambda x: x["loss"], **options)
    opt = eqopt.replace(opt, learning_rate=0.5)
    *_, history = eqopt.fit(loss, model, opt, x, progress=False, **options)
    assert_close(found.validation["y"][1], history["validation"]["y"][-1], 1e-4)
    assert_close(found.scores, found.validation["loss"])


@pytest.mark.parametrize("guard", [lambda x: x, eqopt.ApplyIfFinite])
def test_a_diverged_run_loses_whatever_its_score(guard):
    grid = {"learning_rate": [1e30, 0.5]}
    found = sweep(
        pull, ZERO, guard(SGD(1.0)), steps=60, grid=grid, validate=lambda w: w == 4
    )
    assert found.scores.tolist() == [np.inf, 1] and "1 diverged" in str(found)
    assert_close(found.losses[1, :5], 8 * 0.25 ** np.arange(5))


def test_the_validation_of_a_diverged_run_is_nan():
    found = sweep(
        pull,
        ZERO,
        SGD(1.0),
        steps=3,
        grid={"learning_rate": [1e30, 1.0]},
        validate=lambda w: {"pair": (w, -w), "name": "text"},
        score=lambda result: result["pair"][0],
    )
    assert_close(found.validation["pair"], [[np.nan, 4], [np.nan, -4]])


def test_a_skipped_bad_batch_does_not_count():
    batches = np.array([4.0, np.nan], "float32")
    found = sweep(pull, ZERO, eqopt.ApplyIfFinite(SGD(1.0)), batches)
    assert_close(found.scores, [6.48, 2.0, 2.0])


@pytest.mark.parametrize(
    ("rates", "words"),
    [([0.2, 0.3, 0.1], "0.3, .* largest"), ([1.9, 1.2, 1.5], "1.2, .* smallest")],
)
def test_a_best_value_on_the_edge(rates, words):
    with pytest.warns(UserWarning, match=words) as caught:
        found = sweep(pull, ZERO, SGD(1.0), steps=1, grid={"learning_rate": rates})
    assert caught[0].filename == __file__ and "edge" in str(found)


@pytest.mark.filterwarnings("error")
def test_no_edge_inside_at_zero_or_in_a_tie():
    grid = {
        "learning_rate": [0.5, 1.0, 1.5],
        "weight_decay": [0, 0.1, 0.2],
        "max_norm": [10, 20, 30],
    }
    opt = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), SGD(1.0))
    found = sweep(pull, ZERO + 1, opt, steps=1, grid=grid, progress=True)
    assert found.best == {"learning_rate": 1.0, "weight_decay": 0, "max_norm": 10}
    assert "edge" not in str(found) and "and 7 more" in str(found)


PLATEAU = eqopt.Chain(SGD(1.0), eqopt.ReduceOnPlateau())


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (dict(grid={}), ValueError, "`grid` is empty"),
        (dict(grid={"learning_rate": 0.1}), TypeError, "list of values"),
        (dict(grid={"learning_rate": []}), ValueError, "no values"),
        (dict(grid={"learning_rat": [1]}), ValueError, "There is: learning_rate"),
        (dict(grid={"learning_rate": -jnp.ones(2)}), ValueError, "at least 0"),
        (dict(grid={"learning_rate": [np.nan]}), ValueError, "at least 0"),
        (dict(grid={"learning_rate": [1e30]}), FloatingPointError, "Every run"),
        (dict(opt=optax.sgd(1.0)), ValueError, "a function as `opt`"),
        (dict(opt=PLATEAU), ValueError, "accumulation_size"),
        (dict(batches=[]), ValueError, "no batch"),
        (dict(batches=None), ValueError, "`steps` must say"),
        (dict(steps=0), ValueError, "at least 1"),
        (dict(score=abs), ValueError, "no `validate`"),
        (dict(validate=lambda w: (w, w)), ValueError, "score=lambda"),
        (dict(validate=lambda w: np.nan), FloatingPointError, "in `validate`"),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        sweep(pull, ZERO, **dict(opt=SGD(1.0), batches=TARGETS) | options)
