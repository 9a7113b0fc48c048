import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from tests.helpers import lenient

from ..helpers import arrays, assert_close, f32, mlp

KEY = jax.random.key(3)
OPT = eqopt.ApplyIfFinite(eqopt.MultiSteps(eqopt.Adam(lambda n: 0.1 / (n + 1)), 2))


def fit(*args, **options):
    return eqopt.fit(*args, progress=False, **options)


def batch(step):
    return np.random.default_rng(step).normal(size=(8, 2)).astype("f4")


def noisy(model, x, key):
    x = eqx.nn.Dropout(0.2)(x, key=key)
    return jnp.mean((jax.vmap(model)(x)[:, 0] - x.sum(1)) ** 2)


def square(w, target):
    return jnp.sum(abs(w - target) ** 2)


def test_it_equals_a_loop_written_with_optax_and_keeps_its_arguments():
    model, tx = mlp(), optax.MultiSteps(optax.adam(lambda n: 0.1 / (n + 1)), 2)
    given = OPT.init(model)
    trained, _, history = fit(noisy, model, OPT, batch, steps=6, key=KEY, state=given)
    assert given.inner_state.gradient_step == 0

    @eqx.filter_jit
    def step(model, state, x, key):
        value, grads = eqx.filter_value_and_grad(noisy)(model, x, key)
        updates, state = lenient(tx.update)(grads, state)
        return eqx.apply_updates(model, updates), state, value

    state = tx.init(arrays(model))
    for i in range(6):
        model, state, value = step(model, state, batch(i), jax.random.fold_in(KEY, i))
        assert_close(history["loss"][i], value, 1e-5)
    assert_close(trained, model, 1e-5)
    assert history["step"].tolist() == [1, 2, 3, 4, 5, 6]
    assert_close(history["learning_rate"][1::2], [0.1, 0.05, 0.1 / 3])


@pytest.mark.parametrize(
    "batches",
    [
        lambda: batch,
        lambda: [batch(i) for i in range(9)],
        lambda: map(batch, itertools.count()),
    ],
)
def test_resuming_after_a_crash_is_bit_for_bit(tmp_path, batches):
    def crash(model, state, logs):
        raise KeyboardInterrupt

    def train(**options):
        return fit(noisy, mlp(), OPT, batches(), steps=7, key=KEY, **options)

    saving = dict(checkpoint=tmp_path / "run", checkpoint_every=3)
    with pytest.raises(KeyboardInterrupt):
        train(callback=crash, log_every=5, **saving)
    *resumed, history = train(**saving)
    *unbroken, whole = train()
    assert eqx.tree_equal(resumed, unbroken)
    assert history["loss"].tolist() == whole["loss"][3:].tolist()
    *again, history = train(**saving)
    assert eqx.tree_equal(again, unbroken) and history["loss"].size == 0


def test_batch_norm_with_aux_survives_a_bad_batch_and_a_resume(tmp_path):
    def loss(model, x, state):
        axes = dict(in_axes=(0, None), out_axes=(0, None), axis_name="batch")
        y, state = jax.vmap(model, **axes)(x, state)
        return jnp.mean((y - 1) ** 2), state, {"mean": x.mean(0)}

    def train(batches, **options):
        return fit(loss, pair, opt, batches, has_aux=True, **options)

    pair = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="ema")
    opt, x = eqopt.ApplyIfFinite(eqopt.SGD(0.1)), batch(0) + 5
    batches = [x, x * np.nan, x]
    train(batches[:1], checkpoint=tmp_path / "run")
    (model, state), _, history = train(batches, checkpoint=tmp_path / "run")
    assert eqx.tree_equal((model, state), train([x, x])[0])
    assert_close(state.get(model.ema_state_index)[0], x.mean(0))
    assert_close(history["aux"]["mean"][1], x.mean(0))
    assert history["skipped"].tolist() == [1, 1]


def test_the_callback_logs_and_stops():
    seen = []

    def log(w, state, logs):
        seen.append((int(logs["step"]), float(w), float(logs["loss"])))
        return logs["loss"] < 0.01

    def train(n):
        return fit(square, f32(0), opt, [f32(4)] * n, callback=log, log_every=2)

    opt = optax.sgd(0.25)
    train(3)
    assert seen == [(2, 3.0, 4.0), (3, 3.5, 1.0)]
    assert len(train(100)[2]["loss"]) == 8


def test_complex_weights_descend():
    z, _, _ = fit(square, jnp.array(0j), eqopt.SGD(0.5), [jnp.array(1 + 2j)])
    assert_close(z, 1 + 2j)


def test_the_bar_shows_loss_and_metrics(capsys):
    eqopt.fit(square, f32(0), eqopt.SGD(0.25), [f32(4)] * 3)
    shown = capsys.readouterr().out
    assert "3/3" in shown and "loss 1\n" in shown and "learning_rate 0.25" in shown


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.ApplyIfFinite(eqopt.SGD(0.1)),
        eqopt.LossScale(eqopt.SGD(0.1)),
        eqopt.MultiSteps(eqopt.SGD(0.1), 2, True, eqopt.skip_not_finite),
    ],
)
def test_it_stops_when_every_step_is_skipped(opt):
    with pytest.raises(FloatingPointError, match="step 50: the last 50 .* skipped"):
        fit(lambda w, _: jnp.sqrt(w), f32(0), opt, itertools.repeat(None))


def test_it_stops_when_the_loss_is_lost():
    with pytest.raises(FloatingPointError, match="loss that was not finite"):
        fit(square, f32(0), eqopt.SGD(0.25), itertools.repeat(f32(np.nan)))


def test_nan_weights_do_not_replace_a_checkpoint(tmp_path):
    def train(*targets):
        options = dict(checkpoint=tmp_path / "run", checkpoint_every=1)
        return fit(square, f32(0), eqopt.SGD(0.25), map(f32, targets), **options)[0]

    with pytest.raises(FloatingPointError, match="holds NaN"):
        train(4, np.nan)
    assert train(4, 4) == 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(batches=batch), ValueError, "`steps` must say"),
        (dict(batches={"x": 1}), TypeError, "is a dict"),
        (dict(log_every=0), ValueError, "`log_every`"),
        (dict(steps=-1), ValueError, "`steps`"),
        (dict(has_aux=True), TypeError, "must return `value, aux`"),
    ],
)
def test_wrong_arguments(options, error, message):
    with pytest.raises(error, match=message):
        fit(square, f32(0), eqopt.SGD(0.1), **{"batches": [f32(1)]} | options)
