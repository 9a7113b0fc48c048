"""`fit` goes on with its own run, from where it was, and with no other."""

import itertools
import signal
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file

import eqopt
from tests.helpers import assert_close, f32

DATA = np.random.default_rng(0).normal(size=(20, 2)).astype("f4")
ADAM = eqopt.Adam(0.1)


class Crash(Exception):
    pass


def square(w, x):
    return jnp.mean((w[None] - x) ** 2)


def split(size=4, data=DATA):
    return list(data.reshape(-1, size, 2))


def crash_at(step):
    def callback(model, state, logs):
        if logs["step"] == step:
            raise Crash

    return dict(callback=callback, log_every=1)


class Loader:
    """It shuffles each epoch, and counts what is read."""

    def __init__(self, seed=None, data=DATA, size=4, noise=0.0):
        self.rng, self.reads = np.random.default_rng(seed), 0
        self.data, self.size, self.noise = data, size, noise

    def __iter__(self):
        for x in split(self.size, self.rng.permutation(self.data)):
            self.reads += 1
            yield np.float32(x + self.noise * self.rng.normal())


class Stateful:
    """As torchdata's. It has moved on by the time that a batch fails."""

    def __init__(self, seed, fails_at=None, data=DATA):
        self.data = data
        self.state, self.fails_at, self.reads = {"seed": seed, "at": 0}, fails_at, 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

    def __iter__(self):
        rng = np.random.default_rng(self.state["seed"])
        batches = split(4, rng.permutation(self.data))
        for x in batches[self.state["at"] :]:
            self.state["at"] += 1
            self.reads += 1
            if self.reads == self.fails_at:
                raise Crash
            yield x
        self.state = {"seed": self.state["seed"] + 1, "at": 0}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.fixture
def fit(path):
    def train(batches=None, loss=square, model=None, opt=ADAM, **options):
        model = jnp.zeros(2) if model is None else model
        options = dict(checkpoint=path, progress=False) | options
        return eqopt.fit(loss, model, opt, batches or split(), **options)

    return train


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(model=jnp.full(2, 0.01)), "neither the run's first weights"),
        (dict(model=jnp.zeros(1)), "neither"),
        (dict(loss=lambda w, x: square(w, x) + 1e-2 * w @ w), "`loss` gives"),
        (dict(opt=eqopt.Adam(0.2)), "`opt.learning_rate` is 0.2, and was 0.1"),
        (dict(opt=eqopt.Lion(0.1)), "`opt` is Lion, and was Adam"),
        (dict(batches=split(2)), "an epoch has 10 batches, and had 5"),
        (
            dict(batches=split(4, DATA + (np.arange(20) == 9)[:, None])),
            "other examples",
        ),
        (dict(key=jax.random.key(0)), "`key`"),
        (dict(steps=9), "`steps` is 9, and it has taken 10"),
        (dict(epochs=1), "`epochs` is 1"),
    ],
)
def test_another_run_is_refused_and_its_files_are_kept(fit, path, change, message):
    fit(epochs=2)
    before = {x: x.read_bytes() for x in path.parent.iterdir()}
    for epochs in 2, 4:
        with pytest.raises(ValueError, match=f"(?s)another run.*{message}.*resume=Tr"):
            fit(**{"epochs": epochs} | change)
    assert {x: x.read_bytes() for x in path.parent.iterdir()} == before


@pytest.mark.parametrize(
    "opt",
    [
        optax.sgd,
        lambda rate: optax.noisy_sgd(rate, key=0),
        lambda rate: optax.inject_hyperparams(optax.sgd)(rate),
        lambda rate: eqopt.SGD(lambda n: rate / (n + 1)),
        lambda rate: eqopt.SGD(eqopt.schedules.WarmupCosine(rate, 2, 20)),
        lambda rate: eqopt.SGD(f32(rate)),
    ],
)
def test_a_setting_is_found_wherever_it_is(fit, opt):
    fit(opt=opt(0.1), steps=2)
    with pytest.raises(ValueError, match=r"0\.2.*0\.1|is 0.1 .* was 0.05"):
        fit(opt=opt(0.2))
    assert len(fit(opt=opt(0.1))[2]["step"]) == 5


def test_a_schedule_may_change_from_here_on(fit):
    def cooling(steps):
        return eqopt.SGD(
            eqopt.schedules.WarmupStableDecay(0.1, 2, steps, decay_steps=4)
        )

    fit(opt=eqopt.SGD(eqopt.schedules.WarmupConstant(0.0, 0.1, 2)))
    found = fit(opt=cooling(10), epochs=2)[:2]
    assert_close(found, fit(opt=cooling(10), epochs=2, checkpoint=None)[:2])
    with pytest.raises(ValueError, match="is 0.1 at step 7, and was 0.075"):
        fit(opt=cooling(15), epochs=3)


def test_a_loss_is_told_from_one_with_the_same_minimum(path):
    def train(scale):
        loss, options = lambda w: scale * w**2, dict(checkpoint=path, progress=False)
        eqopt.fit(loss, f32(1), eqopt.SGD(0.5), steps=2, **options)

    train(1.0)
    train(1.0)
    with pytest.raises(ValueError, match="`loss` gives"):
        train(2.0)


def test_the_same_run_goes_on_from_its_first_or_its_returned_weights(fit):
    opt = eqopt.MultiSteps(ADAM, 2)
    w, *_ = fit(opt=opt)
    for model, epochs in (w, 2), (w, 3), (None, 4):
        found = fit(opt=opt, model=model, epochs=epochs)
    assert eqx.tree_equal(found, fit(opt=opt, epochs=4, checkpoint=None))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_same_run_goes_on_with_another_mesh_and_other_rounding(fit, kind):
    rng = np.random.default_rng(0)
    w, *batches = rng.normal(size=(4, 64, 128)).astype("f4")

    def loss(w, x):
        return jnp.mean(jnp.tanh(w * x) ** 2)

    train = partial(fit, loss=loss, opt=optax.adam(0.01))
    train(batches, model=w, steps=2)
    expected = train(batches, model=w, checkpoint=None)[0]
    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("x", "y"), (kind, kind))):
        nudged = [np.nextafter(x, np.float32(9)) for x in (w, *batches)]
        w, *batches = jax.device_put(nudged, NamedSharding(mesh, P("x", "y")))
        with pytest.raises(ValueError, match="`loss` gives"):
            train(batches, model=w, loss=lambda w, x: 1.01 * loss(w, x))
        found = train(batches, model=w)[0]
    assert found.sharding == w.sharding
    assert_close(np.asarray(found), expected, 1e-5)


def test_resume_false_starts_afresh(fit, path):
    fit(epochs=9)
    other = dict(opt=eqopt.SGD(1e-3))
    assert eqx.tree_equal(fit(resume=False, **other), fit(checkpoint=None, **other))
    assert [load_file(x)["step"] for x in path.parent.iterdir()] == [5, 5]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (ADAM, eqopt.Adam(0.01)),
        (eqopt.Freeze(ADAM, eqopt.select.path("bias")), eqopt.ApplyIfFinite(ADAM)),
        (eqopt.Flatten(ADAM), eqopt.ApplyIfFinite(eqopt.Flatten(ADAM))),
        (optax.adam(0.1), eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), ADAM)),
        (eqopt.StochasticRounding(eqopt.CompressState(ADAM, "int8", min_size=4)), ADAM),
    ],
)
def test_resume_true_migrates(fit, old, new):
    def loss(model, x):
        return jnp.mean(jax.vmap(model)(x) ** 2)

    start = eqx.nn.Linear(2, 32, key=jax.random.key(0))
    train = partial(fit, loss=loss, model=start, checkpoint_frozen=False)
    model, state, _ = train(opt=old)
    state = eqopt.migrate(state, new.init(model))
    *expected, _ = train(opt=new, model=model, state=state, checkpoint=None)
    *found, history = train(opt=new, epochs=2, resume=True)
    assert eqx.tree_equal(found, expected)
    assert {len(x) for x in history.values()} == {10}
    assert eqx.tree_equal(train(opt=new, epochs=2)[0], found[0])  # now it is this run


def test_a_weight_that_was_trained_stays_saved_once_it_is_frozen(fit):
    def loss(model, x):
        return square(model["a"] + model["b"], x)

    start = {"a": jnp.zeros(2), "b": jnp.zeros(2)}
    train = partial(fit, loss=loss, model=start, checkpoint_frozen=False)
    trained, frozen = train()[0]["a"], eqopt.Freeze(ADAM, eqopt.select.path("a"))
    train(opt=frozen, epochs=2, resume=True)
    assert (train(opt=frozen, epochs=3)[0]["a"] == trained).all()


def test_a_file_without_a_record_resumes_on_trust(fit, path):
    w, state, _ = fit(epochs=2, steps=7, checkpoint=None)
    eqopt.save(path, like := {"model": w, "state": state, "step": np.int64(7)})
    with pytest.warns(UserWarning, match="skipped all 5 batches"):
        fit()
    *found, history = fit(epochs=2, model=jnp.ones(2))
    assert eqx.tree_equal(found, list(fit(epochs=2, checkpoint=None)[:2]))
    assert history["step"].tolist() == [8, 9, 10]
    assert eqopt.load(path, like)["step"] == 10  # and the record is no part of the tree
    assert len(fit(epochs=3, model=jnp.ones(2))[2]["step"]) == 8


def test_the_file_holds_no_batch(fit, path):
    fit(Loader(0))
    assert not any(row.tobytes() in path.read_bytes() for row in DATA)


def test_a_shuffle_that_differs_inside_an_epoch_is_refused(fit):
    with pytest.raises(Crash):
        fit(Loader(0), epochs=3, **crash_at(7))
    with pytest.raises(ValueError, match="2 batches of epoch 2.*StatefulDataLoader"):
        fit(Loader(1), epochs=3)
    unbroken = fit(Loader(0), epochs=3, checkpoint=None)
    assert eqx.tree_equal(fit(Loader(0), epochs=3), unbroken)


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_a_fresh_shuffle_between_epochs_is_fine(fit, noise):
    fit(Loader(0, noise=noise), epochs=2, steps=None if noise else 10)
    with pytest.raises(ValueError, match="has 10 batches" if noise else "epoch 2"):
        fit(Loader(1, noise=noise, size=2), epochs=3)
    with pytest.raises(ValueError, match="`loss` gives"):
        fit(Loader(1, noise=noise), lambda w, x: 2 * square(w, x), epochs=3)
    assert len(fit(Loader(1, noise=noise), epochs=3)[2]["step"]) == 15


def test_an_iterator_that_has_moved_on_is_refused(fit):
    fit(batches := iter(split()), steps=2)
    with pytest.raises(ValueError, match="not those that were used"):
        fit(batches)


def test_a_function_is_checked_unless_it_never_repeats_itself(fit):
    def stream(seed):
        rng = np.random.default_rng(seed)
        return lambda step: rng.normal(size=(4, 2)).astype("f4")

    fit(stream(0), steps=5)
    unbroken = fit(stream(0), steps=8, checkpoint=None)
    assert eqx.tree_equal(fit(stream(0), steps=8), unbroken)
    fit(stream(1), steps=9)
    fit(split().__getitem__, steps=3, resume=False)
    for step in 0, 2:
        with pytest.raises(ValueError, match=rf"`batches\({step}\)` is another"):
            fit(lambda i, step=step: split()[i] + (i == step), steps=5)


@pytest.mark.parametrize("fails_at", [3, 6, 8])
def test_a_loader_with_a_state_is_not_read_again(fit, fails_at):
    with pytest.raises(Crash):
        fit(Stateful(0, fails_at), epochs=2)
    with pytest.raises(ValueError, match="`loss` gives"):
        fit(Stateful(9), lambda w, x: 2 * square(w, x), epochs=2)
    found = fit(loader := Stateful(9), epochs=2)
    assert eqx.tree_equal(found, fit(Stateful(0), epochs=2, checkpoint=None))
    assert loader.reads == 11 - fails_at


def test_a_finished_run_is_not_returned_for_another_loader_with_a_state(fit):
    first = fit(Stateful(0), epochs=2)
    with pytest.raises(ValueError, match="the last batch that was used"):
        fit(Stateful(0, data=DATA + 1), epochs=2)
    assert eqx.tree_equal(fit(loader := Stateful(9), epochs=2), first)
    assert loader.reads == 1


@pytest.mark.parametrize("bad", [Crash(), np.zeros((4, 3), "f4")])
def test_the_steps_before_an_error_are_saved(fit, path, bad):
    def batches():
        yield from itertools.repeat(DATA[:4], 99)
        if isinstance(bad, Crash):
            raise bad
        yield bad

    with pytest.raises((Crash, TypeError)):
        fit(batches())
    assert load_file(path)["step"] == 99


def test_a_signal_acts_at_once_while_batches_are_skipped(fit):
    def batches():
        signal.raise_signal(signal.SIGTERM)
        yield pytest.fail("it read on")

    def handler(number, frame):
        raise Crash

    fit(steps=3)
    old = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(Crash):
            fit(batches())
    finally:
        signal.signal(signal.SIGTERM, old)


def test_a_run_that_its_callback_ended_stays_ended(fit, path):
    options = dict(callback=lambda w, state, logs: logs["step"] == 3, log_every=1)
    first, saved = fit(**options), path.read_bytes()
    assert eqx.tree_equal(fit(**options), first)
    with pytest.warns(UserWarning, match="callback ended.*resume=True"):
        fit(epochs=2, **options)
    assert path.read_bytes() == saved
    assert len(fit(resume=True, **options)[2]["step"]) == 5


def test_the_history_keeps_the_classes_of_aux_and_validation(fit):
    class Aux(eqx.Module):
        size: jax.Array
        name: str

    class Result(NamedTuple):
        w: jax.Array

    def loss(w, x):
        return square(w, x), [Aux(abs(w), "w")]

    train = partial(fit, loss=loss, has_aux=True, validate=Result)
    train()
    whole = train(epochs=2, checkpoint=None)[2]
    assert eqx.tree_equal(train(epochs=2)[2]["aux"][0].size, whole["aux"][0].size)
    finished = train(epochs=2)[2]  # in which no step shows the classes
    assert eqx.tree_equal(finished["validation"].w, whole["validation"].w)
    assert finished["aux"][0].name.tolist() == ["w"] * 10
