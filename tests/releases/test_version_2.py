"""A run that was saved in format version 2 opens whole, and goes on as it did."""

from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import eqopt
from tests.helpers import assert_close, sampled
from tests.releases import flax_names
from tests.releases.record import AFTER, runs, train

FILE = Path(__file__).with_name("version_2.safetensors")
SAVED = load_file(FILE)
NAMES = sorted({key.partition(".")[0].strip("'") for key in SAVED})


@pytest.fixture(scope="module")
def loaded():
    def like(opt, model):
        state = eqx.filter_eval_shape(opt.init, model)
        return {"model": model, "state": state, "later": model}

    everything = runs()
    return eqopt.load(FILE, {name: like(*everything[name]) for name in NAMES})


def test_every_array_is_kept(loaded, tmp_path):
    eqopt.save(tmp_path / "again", loaded)
    again = load_file(tmp_path / "again")
    assert [k for k in SAVED if not np.array_equal(SAVED[k], again.get(k))] == []


@pytest.mark.parametrize(("name",), sampled([(name,) for name in NAMES], 10))
def test_a_run_goes_on(name, loaded):
    (opt, _), run = runs()[name], loaded[name]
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
    file = FILE.with_name("version_2_flax.safetensors")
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
