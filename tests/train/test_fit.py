import contextlib
import dataclasses
import itertools
import signal
import tracemalloc
from collections import UserDict
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import eqopt
from tests.helpers import assert_close, f32, mlp
from tests.train.dropout import KEY, by_hand, noisy

OPT = eqopt.ApplyIfFinite(eqopt.MultiSteps(eqopt.Adam(lambda n: 0.1 / (n + 1)), 2))


def fit(*args, **options):
    return eqopt.fit(*args, progress=False, **options)


def batch(step):
    return np.random.default_rng(step).normal(size=(8, 2)).astype("f4")


def square(w, target):
    return jnp.sum(abs(w - target) ** 2)


def test_it_equals_a_loop_written_with_optax_and_keeps_its_arguments():
    model, tx = mlp(), optax.MultiSteps(optax.adam(lambda n: 0.1 / (n + 1)), 2)
    given = OPT.init(model)
    trained, _, history = fit(noisy, model, OPT, batch, steps=6, key=KEY, state=given)
    assert given.inner_state.gradient_step == 0
    model, values = by_hand(tx, model, map(batch, range(6)))
    assert_close(history["loss"], values, 1e-5)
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
    assert eqx.tree_equal(history, whole)
    *again, history = train(**saving)
    assert eqx.tree_equal(again, unbroken) and eqx.tree_equal(history, whole)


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
    assert_close(history["aux"]["mean"][2], x.mean(0))
    assert history["skipped"].tolist() == [0, 1, 1]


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
        eqopt.MultiSteps(
            eqopt.SGD(0.1),
            2,
            True,
            partial(eqopt.skip_large_updates, max_squared_norm=1),
        ),
    ],
)
def test_it_stops_when_every_step_is_skipped(opt):
    with pytest.raises(FloatingPointError, match="step 50: the last 50 .* skipped"):
        fit(lambda w, _: jnp.sqrt(w), f32(0), opt, itertools.repeat(None, 99))


def test_it_stops_when_the_loss_is_lost():
    with pytest.raises(FloatingPointError, match="loss that was not finite"):
        fit(square, f32(0), eqopt.SGD(0.25), itertools.repeat(f32(np.nan)))


@pytest.mark.parametrize(
    ("opt", "bad", "message", "end"),
    [
        (eqopt.SGD(0.25), np.nan, "`w` holds NaN", 3),
        (eqopt.SGD(0.25), np.inf, "`w` holds inf", 3),
        (eqopt.MultiSteps(eqopt.SGD(0.25), 4), np.nan, "`acc_grads.w` holds NaN", 2),
    ],
)
def test_what_is_not_finite_does_not_replace_a_checkpoint(
    tmp_path, opt, bad, message, end
):
    def loss(model, target):
        return model["w"] ** 2 - 2 * model["w"] * target

    def train(*targets):
        options = dict(checkpoint=tmp_path / "run", checkpoint_every=1)
        model = {"mask": f32(-np.inf), "w": f32(0)}
        return fit(loss, model, opt, map(f32, targets), **options)[0]["w"]

    with pytest.raises(FloatingPointError, match=message):
        train(4, bad, 4)
    assert train(4, 4) == end


def test_a_nan_that_a_guard_will_drop_is_saved(tmp_path):
    opt = eqopt.MultiSteps(eqopt.ApplyIfFinite(eqopt.SGD(0.25)), 2)
    batches = [f32(x) for x in (np.nan, 4, 4, 4)]
    options = dict(checkpoint=tmp_path / "run", checkpoint_every=1)
    assert fit(square, f32(0), opt, batches, **options)[0] == 2


@pytest.mark.parametrize(
    ("opt", "where"),
    [(eqopt.SGD(0.1), "model"), (eqopt.ApplyIfFinite(eqopt.SGD(0.1)), "last gradient")],
)
def test_the_error_names_the_leaf_and_the_layer(opt, where):
    keys = jax.random.split(KEY, 3)
    model = {"blocks": eqx.filter_vmap(lambda k: eqx.nn.Linear(2, 2, key=k))(keys)}
    message = f"In the {where}, `blocks.bias`, in layer 2, holds NaN"
    with pytest.raises(FloatingPointError, match=message):
        fit(lambda m: m["blocks"].bias[2, 1] * np.nan, model, opt, steps=2, patience=2)


def test_a_skipped_step_logs_its_own_norm():
    opt = eqopt.ApplyIfFinite(eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.SGD(0.1)))
    history = fit(jnp.multiply, f32(0), opt, map(f32, (3, np.inf, 2)))[2]
    assert history["grad_norm"].tolist() == [3, np.inf, 2]


def test_an_open_window_is_applied_only_when_the_data_ends(tmp_path):
    def train(n, **options):
        opt = eqopt.MultiSteps(eqopt.SGD(1.0), 4)
        return fit(jnp.multiply, f32(0), opt, map(f32, range(1, n + 1)), **options)[0]

    assert train(3, checkpoint=tmp_path / "run") == -2
    assert train(5, checkpoint=tmp_path / "run") == train(5) == -2.5 - 5
    assert train(5, steps=3) == 0


def test_it_warns_when_it_trains_less_than_was_asked(tmp_path):
    train = partial(fit, square, f32(0), eqopt.SGD(0.25), [f32(4)] * 4)
    with pytest.warns(UserWarning, match="`steps` is 12, .* after 4") as caught:
        train(steps=12)
    assert caught[0].filename == __file__
    _, state, _ = train(checkpoint=tmp_path / "run")
    with pytest.warns(UserWarning, match="took no step.*`epochs`"):
        train(checkpoint=tmp_path / "run", state=state)


def test_the_key_seeds_the_optimizers_noise():
    def train(seed):
        opt, key = eqopt.NoisySGD(0.1), jax.random.key(seed)
        return fit(loss, f32(0), opt, steps=2, key=key)[0]

    def loss(w, key):
        return w

    assert train(0) == train(0) != train(1)


def test_each_epoch_is_validated_on_the_averaged_weights():
    def log(w, state, logs):
        seen.extend([logs["step"]] * ("validation" in logs))
        return logs["step"] == 6

    opt, seen = eqopt.EMA(eqopt.SGD(1.0), 0.5, debias=False), []
    train = partial(fit, jnp.multiply, f32(0), opt, [f32(1)] * 2, validate=abs)
    history = train(epochs=2)[2]
    assert history["validation"].tolist() == [1.25, 3.0625]
    history = train(epochs=9, validate_every=3, callback=log)[2]
    assert history["validation_step"].tolist() == seen == [2, 3, 4, 6]


class Tensor:
    """What `fit` can see of PyTorch's."""

    __hash__ = None

    def __init__(self, data):
        self.data = data

    def __array__(self, dtype=None, copy=None):
        return self.data


def test_a_loader_may_give_tensors_of_changing_shape_in_one_buffer():
    def loader():
        buffer = np.zeros(3)
        for i, size in enumerate([3, 3, 3, 2, 3]):
            buffer[:] = i
            yield [Tensor(buffer[:size])]

    def loss(w, batch):
        return w * batch[0].sum(), (batch[0], "note")

    w, _, history = fit(loss, f32(0), eqopt.SGD(1.0), loader(), has_aux=True)
    assert w == -(3 + 6 + 6 + 12) and history["aux"][1].tolist() == ["note"] * 5
    assert [x.tolist() for x in history["aux"][0][2:4]] == [[2, 2, 2], [3, 3]]


def test_it_reads_no_batch_beyond_a_callback_or_the_end():
    batches, seen = map(f32, itertools.count()), []
    fit(
        square,
        f32(0),
        eqopt.SGD(0.25),
        (seen.append("batch") or x for x in batches),
        steps=5,
        log_every=3,
        callback=lambda *_: seen.append("call"),
    )
    assert seen == ["batch"] * 3 + ["call"] + ["batch"] * 2 + ["call"]


def test_a_large_model_takes_the_same_steps_one_at_a_time():
    opt, batches = eqopt.SGD(0.25), [f32(4)] * 3
    w, _, history = fit(square, jnp.zeros(2**20 + 1), opt, batches, log_every=2)
    assert (w == 3.5).all() and history["step"].tolist() == [1, 2, 3]
    assert_close(history["loss"] / w.size, [16, 4, 1], 1e-3)


def test_memory_grows_by_the_history_alone():
    def note(w, state, logs):
        sizes[logs["step"]] = tracemalloc.get_traced_memory()[0]

    sizes, batches = {}, itertools.repeat(np.float32(4), 22_000)
    fit(square, f32(0), eqopt.SGD(0.25), [np.float32(4)], log_every=2000)  # compiles
    tracemalloc.start()
    try:
        fit(square, f32(0), eqopt.SGD(0.25), batches, callback=note, log_every=2000)
    finally:
        tracemalloc.stop()
    assert sizes[22_000] - sizes[2000] < 32 * 20_000


def test_frozen_weights_may_stay_out_of_the_file(tmp_path):
    def train(steps, **options):
        return fit(loss, model, opt, steps=steps, **options)[0]

    def loss(model):
        return square(model["adapter"], model["base"])

    model = {"adapter": np.zeros(2), "base": np.ones(2)}  # float64, which JAX narrows
    opt = eqopt.Freeze(eqopt.Adam(0.1), eqopt.select.path("base"))
    saving = dict(checkpoint=tmp_path / "run", checkpoint_frozen=False)
    train(2, **saving)
    assert [x for x in load_file(tmp_path / "run") if "model" in x] == ["model.adapter"]
    assert eqx.tree_equal(train(4, **saving), train(4))


def test_a_path_that_cannot_be_written_fails_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    train = partial(fit, pytest.fail, f32(0), eqopt.SGD(0.1), steps=1)
    with pytest.raises(OSError, match="`checkpoint` .* cannot be written"):
        train(checkpoint=tmp_path / "file" / "run")
    with pytest.raises(IsADirectoryError):
        train(checkpoint=tmp_path)
    with pytest.raises(ValueError, match="Orbax"):
        train(checkpoint="gs://bucket/run")


@pytest.mark.parametrize("dies", [False, True])
def test_a_signal_reaches_the_programs_handler_after_a_save(tmp_path, dies):
    def batches(step):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)
            if dies:
                raise RuntimeError("the loader's worker was killed")
        return f32(4)

    def handler(number, frame):
        saved.append(load_file(tmp_path / "run")["step"])

    saved, old = [], signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(RuntimeError) if dies else contextlib.nullcontext():
            options = dict(steps=6, checkpoint=tmp_path / "run")
            assert (
                len(fit(square, f32(0), eqopt.SGD(0.25), batches, **options)[2]["step"])
                == 6
            )
    finally:
        assert signal.signal(signal.SIGTERM, old) is handler
    assert saved == [3 if dies else 4]


def test_it_refuses_what_would_train_nothing_or_not_in_private():
    with pytest.raises(ValueError, match="Nothing is trainable"):
        fit(lambda m, x: m["k"] * x, {"k": 0.0}, eqopt.SGD(0.1), [f32(1)])
    w, tx = jnp.zeros((2, 2)), optax.contrib.dpsgd(1.0, 1.0, 0.0, 0)
    with pytest.raises(ValueError, match="per_example=True"):
        fit(square, w, tx, [jnp.ones((3, 2, 2))])
    assert_close(
        fit(square, w, tx, [jnp.ones((3, 2, 2))], per_example=True)[0], w + 0.5
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(batches=batch), ValueError, "`steps` must say"),
        (dict(batches={"x": 1}), TypeError, "is a dict"),
        (dict(batches=batch, steps=1, epochs=2), ValueError, "no `epochs`"),
        (dict(batches=iter([]), epochs=2), TypeError, "only once"),
        (dict(validate_every=2), ValueError, "no `validate`"),
        (dict(early_stop=2), ValueError, "no `validate`"),
        (dict(resume=True), ValueError, "no `checkpoint`"),
        (dict(log_every=0), ValueError, "`log_every`"),
        (dict(steps=-1), ValueError, "`steps`"),
        (dict(has_aux=True), TypeError, "must return `value, aux`"),
    ],
)
def test_wrong_arguments(options, error, message):
    with pytest.raises(error, match=message):
        fit(square, f32(0), eqopt.SGD(0.1), **{"batches": [f32(1)]} | options)


def test_a_count_that_is_not_whole_gets_one_line():
    with pytest.raises(TypeError, match="steps") as caught:
        fit(noisy, mlp(), OPT, batch, steps=1e3)
    assert "\n" not in str(caught.value).strip() and len(str(caught.value)) < 200


def test_an_optax_transformations_key_stays_valid():
    key, w, batches = jax.random.key(0), jnp.zeros(2), [jnp.ones((3, 2))]
    fit(square, w, optax.noisy_sgd(0.1, key=key), [w])
    fit(square, w, optax.contrib.dpsgd(1.0, 1.0, 0.1, key), batches, per_example=True)
    assert key == jax.random.key(0)


def test_each_call_sees_what_the_loss_closes_over_now(tmp_path, caplog):
    def loss(w):
        return (w - target) ** 2

    def train(**options):
        return fit(loss, f32(0), eqopt.SGD(0.5), steps=1, **options)[0]

    for target in 1.0, 2.0, np.float32(3), f32(4):
        assert train() == target
    with jax.log_compiles():
        train()
    assert "Compiling" not in caplog.text


def test_the_frugal_steps_are_those_of_make_step():
    def layer(block, x, ids):
        return jnp.tanh(block @ x)

    model = {"table": jnp.ones((5, 2)), "blocks": jnp.full((3, 2, 2), 0.3)}
    loss = eqopt.Layerwise(
        eqopt.select.path("blocks"),
        lambda model, ids: model["table"][ids].sum(0),
        layer,
        lambda model, x, ids: x.sum(),
    )
    opt, batches = eqopt.Adam(0.1), [np.array([0, 1]), np.array([2, 1])]
    rows = {eqopt.select.path("table"): lambda ids: ids}
    for options in dict(in_backward=True), dict(rows=rows):
        step = eqopt.make_step(loss, opt, donate=False, **options)
        expected = model, opt.init(model)
        for ids in batches:
            expected = step(*expected, ids)[:2]
        assert_close(fit(loss, model, opt, batches, **options)[:2], expected)


def test_a_batch_may_be_any_mapping_but_no_opaque_class():
    class Plain:
        x = np.ones(2)

    @dataclasses.dataclass(frozen=True)
    class Frozen:
        x: np.ndarray

    def train(*batches):
        return fit(lambda w, b: w * b["x"].sum(), f32(0), eqopt.SGD(1.0), batches)[0]

    assert train(*(UserDict(x=Tensor(np.full(2, x))) for x in (1.0, 2.0))) == -6
    with pytest.raises(TypeError, match="A batch is a Plain.*NamedTuple"):
        train(Plain())
    with pytest.raises(TypeError, match="has a Frozen at `x`"):
        train({"x": Frozen(np.ones(2))})


def test_it_does_not_return_without_data_or_with_nan():
    class Once:
        batches = iter([f32(1)] * 2)

        def __iter__(self):
            return self.batches

    train = partial(fit, square, f32(0), eqopt.SGD(0.25))
    with pytest.raises(ValueError, match="gave no batch. "):
        train([])
    with pytest.raises(ValueError, match="no batch in epoch 2"):
        train(Once(), epochs=2)
    with pytest.raises(FloatingPointError, match="last step, 3, .* NaN") as caught:
        train([f32(4), f32(4), f32(np.nan)])
    assert caught.value.history["loss"][:2].tolist() == [16, 4]
    assert train([], steps=0)[2]["step"].size == 0


@pytest.mark.parametrize(
    ("answer", "steps"),
    [(f32(0.5), 3), (1, 3), (jnp.ones(2, bool), 3), (True, 1), (np.array(True), 1)],
)
def test_only_true_ends_the_run(answer, steps):
    options = dict(callback=lambda *_: answer, log_every=1)
    history = fit(square, f32(0), eqopt.SGD(0.25), [f32(4)] * 3, **options)[2]
    assert len(history["step"]) == steps


def test_validation_may_return_other_keys_on_some_calls():
    def validate(w):
        return {"w": w} | ({"text": "late", "pair": (w, w)} if w > 2 else {})

    train = partial(fit, square, f32(0), eqopt.SGD(0.25), [f32(4)], epochs=2)
    w, _, history = train(validate=validate)
    found = history["validation"]
    assert w == 3 and found["w"].tolist() == [2, 3]
    np.testing.assert_equal(found["pair"], ([np.nan, 3],) * 2)
    assert found["text"].tolist() == [None, "late"]
    assert train(validate=lambda w: {"w": w} if w > 2 else w)[0] == 3


@pytest.mark.parametrize("kind", [list, lambda x: (y for y in x)])
def test_the_last_reports_see_the_last_window(kind):
    seen, opt = [], eqopt.MultiSteps(eqopt.SGD(1.0), 4)
    w, _, history = fit(
        jnp.multiply,
        f32(0),
        opt,
        kind([f32(x) for x in (1, 1, 1, 1, 10, 10)]),
        validate=lambda w: w,
        validate_every=3,
        callback=lambda w, *_: seen.append(float(w)),
    )
    assert w == -11 and history["validation"].tolist() == seen == [0, -11]


@pytest.mark.parametrize("inner", [eqopt.SGD(0.01), eqopt.EMA(eqopt.SGD(0.01), 0.9)])
def test_an_unfinished_ascent_is_undone(inner):
    opt = eqopt.SAM(inner)
    (w, state, _), (before, old, _) = (
        fit(jnp.square, f32(1), opt, steps=steps) for steps in (21, 20)
    )
    assert w == before and state.steps_since_sync == 0
    assert eqopt.eval_params(opt, state, w) == eqopt.eval_params(opt, old, before)


def test_it_warns_once_when_it_trains_on_at_a_rate_of_zero():
    def train(rates):
        opt = eqopt.SGD(lambda n: jnp.array(rates)[n])
        fit(jnp.square, f32(1), opt, steps=len(rates), log_every=2)

    train([0.0, 0.0, 0.1, 0.0, 0.1, 0.0])
    with pytest.warns(UserWarning, match="been 0 since .* step 3") as caught:
        train([0.1] * 2 + [0.0] * 6)
    assert len(caught) == 1
