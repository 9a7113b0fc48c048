"""A run that was saved in format version 2 or 3 opens whole, and goes on as it did."""

import functools
import shutil
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import eqopt
from tests.helpers import assert_close, sampled
from tests.releases import fit_run, flax_names
from tests.releases.record import AFTER, runs, train

FOLDER = Path(__file__).parent
FILES = {version: FOLDER / f"version_{version}.safetensors" for version in (2, 3)}
NAMES = {
    version: sorted({key.partition(".")[0].strip("'") for key in load_file(file)})
    for version, file in FILES.items()
}


@functools.cache
def like(name):
    opt, model = runs()[name]
    state = eqx.filter_eval_shape(opt.init, model)
    return {"model": model, "state": state, "later": model}


@functools.cache
def loaded(version):
    return eqopt.load(FILES[version], {name: like(name) for name in NAMES[version]})


@pytest.mark.parametrize("version", FILES)
def test_every_array_is_kept(version, tmp_path):
    eqopt.save(tmp_path / "again", loaded(version))
    saved, again = load_file(FILES[version]), load_file(tmp_path / "again")
    assert [k for k in saved if not np.array_equal(saved[k], again.get(k))] == []


@pytest.mark.parametrize(
    ("version", "name"), sampled([(v, x) for v in FILES for x in NAMES[v]], 12)
)
def test_a_run_goes_on(version, name):
    (opt, _), run = runs()[name], loaded(version)[name]
    model, _ = train(opt, run["model"], run["state"], AFTER)
    is_narrow = jax.tree.leaves(model)[0].dtype.itemsize == 2
    assert_close(model, run["later"], 2**-7 if is_narrow else 1e-5)


@pytest.mark.parametrize(
    ("name", "afresh"),
    [
        ("Muon", ["table.embedding", "token"]),
        ("SOAP", ["square.kernel", "table.embedding", "token", "wide.kernel"]),
        ("Route", []),
    ],
)
def test_only_the_leaves_that_are_read_anew_start_afresh(name, afresh, recwarn):
    file = FOLDER / "version_2_flax.safetensors"
    opt, w = flax_names.optimizers()[name], flax_names.model()
    run = eqopt.load(file, {"model": w, "state": opt.init(w)}, prefix=name)
    assert [str(x.message).partition(" are ")[0] for x in recwarn] == (
        [", ".join(f"`{leaf}`" for leaf in afresh)] if afresh else []
    )
    kept = [np.asarray(x).tobytes() for x in jax.tree.leaves(run)]
    for key, x in load_file(file).items():
        if key.startswith(name) and not any(leaf in key for leaf in afresh):
            assert x.tobytes() in kept, key
    w, _ = opt.step(w, run["model"], run["state"])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(w))


@pytest.mark.parametrize("kind", [eqopt.Muon, eqopt.SOAP])
def test_a_view_keeps_the_old_reading_and_the_whole_state(kind):
    file, name = FOLDER / "version_2_flax.safetensors", kind.__name__
    reread = eqopt.select.path("*.kernel") | eqopt.select.path("table")
    views = {reread | eqopt.select.path("token"): eqopt.View(out_axes=-2)}
    opt, w = kind(0.01, views=views), flax_names.model()
    run = eqopt.load(file, {"model": w, "state": opt.init(w)}, prefix=name)
    kept = [np.asarray(x).tobytes() for x in jax.tree.leaves(run)]
    saved = [x for key, x in load_file(file).items() if key.startswith(f"{name}.")]
    assert sorted(x.tobytes() for x in saved) == sorted(kept)


def test_fit_knows_its_run_in_a_file_of_version_3(tmp_path):
    for file in FOLDER.glob("version_3_fit*"):
        shutil.copy(file, tmp_path)
    train = functools.partial(
        fit_run.train, checkpoint=tmp_path / "version_3_fit.safetensors"
    )
    for change in dict(rate=0.2), dict(data=-fit_run.DATA):
        with pytest.raises(ValueError, match="another run"):
            train(**change)
    best, _, history = train()
    assert_close(history["loss"], fit_run.train()[2]["loss"], 1e-5)
    assert abs(best["w"] - 0.5).sum() == pytest.approx(history["validation"].min())
    assert history["validation_step"].tolist() == [5, 10, 13, 15, 20]
