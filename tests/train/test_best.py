"""The best model, early stopping and plateaus, which no interruption changes."""

import contextlib
import signal
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import eqopt
from tests.helpers import f32

fit = partial(eqopt.fit, progress=False)
SGD = eqopt.SGD(1.0)


class Crash(Exception):
    pass


def count_up(**options):
    """A run whose weight is the number of its step."""
    return fit(jnp.negative, f32(0), SGD, **options)


def scores(*values):
    return dict(validate=lambda w: values[int(w) - 1], validate_every=1)


def manager(folder, **options):
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(max_to_keep=1, **options)
    return ocp.CheckpointManager(folder / "orbax", options=options)


@pytest.mark.parametrize("steps", [4, 5, 9])
def test_early_stopping_returns_the_best_model_and_its_state(steps):
    options = scores(5, 3, np.nan, 4, 3, 1, 1, 1, 1)
    w, state, history = count_up(steps=steps, early_stop=3, **options)
    assert (w, state.count, len(history["step"])) == (2, 2, min(steps, 5))


def test_early_stopping_survives_a_resume(tmp_path):
    options = scores(5, 3, 4, 4, 4, 1, 2) | dict(
        checkpoint=tmp_path / "run.safetensors"
    )
    for steps, limit, best, end in (
        (3, 2, 2, 3),
        (7, 2, 2, 4),
        (7, 2, 2, 4),
        (7, 4, 6, 7),
    ):
        w, _, history = count_up(steps=steps, early_stop=limit, **options)
        assert w == load_file(tmp_path / "run.best.safetensors")["model"] == best
        assert len(history["step"]) == end


def test_the_best_model_may_be_from_before_a_change_of_recipe(tmp_path):
    options = scores(2, 1, 3, 3) | dict(checkpoint=tmp_path / "run", early_stop=2)
    count_up(steps=3, **options)
    guarded = eqopt.ApplyIfFinite(SGD)
    w, state, _ = fit(jnp.negative, f32(0), guarded, steps=9, resume=True, **options)
    assert (w, state.inner_state.count) == (2, 2)


def test_a_kill_between_the_two_files_loses_no_best(tmp_path):
    train = partial(count_up, checkpoint=tmp_path / "lr0.1", **scores(2, 1, 3))
    train(steps=1)
    old = (best := tmp_path / "lr0.1.best").read_bytes()
    train(steps=2)
    best.write_bytes(old)
    assert train(steps=3, early_stop=5)[0] == 2


def test_score_picks_the_number():
    options = dict(steps=3, validate=lambda w: {"w": w, "n": 1}, validate_every=1)
    assert count_up(early_stop=1, score=lambda x: -x["w"], **options)[0] == 3
    assert count_up(early_stop=1, score=lambda x: x["w"], **options)[0] == 1
    with pytest.raises(ValueError, match="`early_stop` needs one number.*score="):
        count_up(early_stop=1, **options)
    with pytest.raises(TypeError, match="`score` must return one number"):
        count_up(score=lambda x: x, **options)


@pytest.mark.parametrize("validate", [None, abs])
def test_a_run_that_diverges_leaves_a_sound_checkpoint(tmp_path, validate):
    opt, saving = eqopt.SGD(lambda n: 0.021 * n), dict(checkpoint=tmp_path / "run")
    with pytest.raises(FloatingPointError) as caught:
        saving |= dict(checkpoint_every=20, validate=validate)
        fit(jnp.square, f32(1e9), opt, steps=400, **saving)
    latest, best = (load_file(tmp_path / name) for name in ("run", "run.best"))
    means = caught.value.history["loss"][: latest["step"]].reshape(-1, 20).mean(1)
    assert best["step"] == 20 * (means.argmin() + 1) < latest["step"]
    assert abs(best["model"]) < 1


@pytest.mark.parametrize("wrap", [lambda opt: opt, eqopt.Flatten])
def test_a_plateau_is_one_of_the_validation_score(wrap):
    opt = wrap(eqopt.Chain(SGD, eqopt.ReduceOnPlateau(0.5, patience=2)))
    results = iter([3, 2, 2, 2, 1, 1, 1])
    options = dict(steps=14, validate=lambda w: next(results), validate_every=2)
    _, state, history = fit(jnp.negative, f32(0), opt, **options)
    assert history["plateau_scale"].tolist() == [1] * 8 + [0.5] * 6
    assert eqopt.metrics(opt, state)["plateau_scale"] == 0.25


def test_the_noise_of_minibatches_is_no_plateau():
    batches = list(3 + 3 * np.random.default_rng(0).normal(size=(100, 1)).astype("f4"))
    opt = eqopt.Chain(eqopt.Adam(0.02), eqopt.ReduceOnPlateau())
    train = partial(fit, lambda w, x: jnp.mean((w - x) ** 2), f32(0), opt)
    with pytest.raises(ValueError, match="noise.*`validate_every`"):
        train(batches)
    w, state, _ = train(batches, epochs=8)
    assert abs(w - np.mean(batches)) < 0.2 and state[1].best_value < 10
    assert train([np.zeros(1, "f4")] * 12)[1][1].scale == f32(
        0.1
    )  # one batch: no noise


class Run:
    """A run with all that has a memory, which is interrupted when `fuse` runs out."""

    OPT = eqopt.MultiSteps(
        eqopt.Chain(eqopt.Adam(0.3), eqopt.ReduceOnPlateau(0.5, patience=2)), 3
    )

    def __init__(self, fuse=-1, is_signal=False):
        self.fuse, self.is_signal = fuse, is_signal
        self.rng = np.random.default_rng(0)

    def tick(self):
        self.fuse -= 1
        if self.fuse == 0 and self.is_signal:
            signal.raise_signal(signal.SIGTERM)
        elif self.fuse == 0:
            raise Crash

    def __iter__(self):
        for x in self.rng.permutation(np.linspace(0, 2, 7, dtype="f4")):
            self.tick()
            yield x

    def validate(self, w):
        self.tick()
        return {"gap": abs(w - 0.8), "w": w}

    def callback(self, w, state, logs):
        self.tick()
        return logs["step"] == self.last

    @staticmethod
    def loss(w, x, key):
        return (w - x + 0.1 * jax.random.normal(key)) ** 2

    def fit(self, ending, checkpoint):
        self.last = 22 if ending == "callback" else None
        options = dict(epochs=4, key=jax.random.key(0), callback=self.callback)
        options |= dict(log_every=2, checkpoint=checkpoint, checkpoint_every=5)
        if ending != "unvalidated":
            options |= dict(validate=self.validate, validate_every=4)
            options |= dict(score=lambda x: x["gap"])
            options |= dict(early_stop=3 if ending == "early" else None)
        return fit(self.loss, f32(0), self.OPT, self, **options)


@pytest.fixture
def fatal_signals():
    def handler(number, frame):
        raise Crash

    old = signal.signal(signal.SIGTERM, handler)
    yield
    signal.signal(signal.SIGTERM, old)


def best_in(path):
    return {name: x for name, x in load_file(path).items() if name[0] != "#"}


@pytest.mark.parametrize("ending", ["data", "callback", "early", "unvalidated"])
def test_no_interruption_changes_the_result(tmp_path, fatal_signals, ending):
    """In the loader, in `validate` or in the callback, by an error or by a signal."""
    expected = (whole := Run()).fit(ending, tmp_path / "whole")
    assert eqx.tree_equal(Run().fit(ending, None), expected)
    assert (len(expected[2]["step"]) < 28) == (ending in ("callback", "early"))
    rng, ticks = np.random.default_rng(0), -1 - whole.fuse
    for trial in range(8):
        path = tmp_path / f"run{trial}"
        fuses = [ticks - trial] if trial < 3 else rng.integers(1, ticks, 3)
        for fuse in fuses:
            with contextlib.suppress(Crash):
                Run(fuse, rng.random() < 0.3).fit(ending, path)
        assert eqx.tree_equal(Run().fit(ending, path), expected), fuses
        assert eqx.tree_equal(best_in(f"{path}.best"), best_in(tmp_path / "whole.best"))


def test_orbax_keeps_the_latest_and_the_best(tmp_path):
    import orbax.checkpoint as ocp

    expected = Run().fit("early", None)
    with manager(tmp_path) as orbax, pytest.raises(Crash):
        Run(20).fit("early", orbax)
    for _ in range(2):
        with manager(tmp_path) as orbax:
            assert eqx.tree_equal(Run().fit("early", orbax), expected)
            assert orbax.all_steps() == [len(expected[2]["step"])]
    with ocp.CheckpointManager(tmp_path / "orbax" / "best") as best:
        wanted = ocp.args.Composite(model=ocp.args.StandardRestore({"weights": f32(0)}))
        assert best.restore(None, args=wanted).model["weights"] == expected[0]


def test_orbax_refuses_migrates_and_starts_afresh(tmp_path):
    def loss(model, x, layers):
        y, layers = jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, layers)
        return jnp.mean((y - 1) ** 2), layers

    pair = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")
    old = eqopt.Freeze(eqopt.NoisySGD(0.1), eqopt.select.path("bias"))
    new = eqopt.Chain(eqopt.AddNoise(0.01, 0.55), eqopt.Adam(0.1))
    train = partial(fit, loss, pair, batches=[jnp.eye(2)] * 2)
    with manager(tmp_path, best_fn=lambda metrics: -metrics["loss"]) as orbax:
        found = []
        for checkpoint in orbax, tmp_path / "run":
            train(old, checkpoint=checkpoint)
            with pytest.raises(ValueError, match="another run"):
                train(new, checkpoint=checkpoint)
            train(new, checkpoint=checkpoint, epochs=2, resume=True)
            found.append(train(new, checkpoint=checkpoint, epochs=3))
        np.testing.assert_equal(*(x[2] for x in found))
        assert eqx.tree_equal(*(x[:2] for x in found))
        train(old, checkpoint=orbax, steps=1, resume=False)
        assert orbax.all_steps() == [1]
