"""A run that a release saved opens whole, and goes on as it did then."""

import re
from pathlib import Path
from unittest import mock

import equinox as eqx
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import eqopt
from tests.helpers import assert_close, sampled
from tests.releases.record import AFTER, runs, train

FILE = Path(__file__).with_name("version_1.safetensors")
SAVED = load_file(FILE)
NAMES = sorted({key.partition(".")[0].strip("'") for key in SAVED})
# These coupled the layers of a stack, so what they did to it then was wrong.
COUPLED = {
    *("Adafactor", "Cautious", "ClipByBlockRms-ParamBlock-TrustRatio", "Fromage"),
    *("Graft", "LAMB", "LARS", "MARS", "NovoGrad", "SM3", "StableAdamW"),
    *("ScaleByFactoredRms-SM3-Novograd", "unitwise-transforms"),
}
# Version 1 read a stack of bare scales as one matrix.
OLD_READING = {eqopt.select.path("stack.scale", required=False): 0}
# Nor did it go by the name `scale`. A user says so with a `View` in each optimizer.
without_names = mock.patch("eqopt._model.layers.by_name", lambda *_: None)


def load(read):
    def like(opt, model):
        state = eqx.filter_eval_shape(read(opt).init, model)
        return {"model": model, "state": state, "later": model}

    everything = runs()
    return eqopt.load(FILE, {name: like(*everything[name]) for name in NAMES})


@pytest.fixture(scope="module")
def loaded():
    with without_names:
        return load(lambda opt: eqopt.Stacked(opt, OLD_READING))


@pytest.fixture(scope="module")
def reread():
    with pytest.warns(UserWarning, match="^`stack.scale` are read differently"):
        return load(lambda opt: opt)


def lost(tree, path):
    eqopt.save(path, tree)
    again = load_file(path)
    return [key for key in SAVED if not np.array_equal(SAVED[key], again.get(key))]


def test_only_what_is_read_differently_changes(loaded, reread, tmp_path):
    summaries = r"\.(v_row|v_col|nu|mu|max_lr|weight_sum)\.stack\.linear"
    rest = [x for x in lost(loaded, tmp_path / "a") if not re.search(summaries, x)]
    assert rest == []
    rest = [x for x in lost(reread, tmp_path / "b") if not re.search(summaries, x)]
    assert [x for x in rest if ".stack.scale" not in x] == []


def test_summaries_are_converted_and_moments_follow_their_leaf(reread):
    def saved(name, *fields):
        return (SAVED[f"{name}.state.{field}.stack.scale"] for field in fields)

    rows, columns = saved("Adafactor", "v_row", "v_col")
    found = reread["Adafactor"]["state"].v["stack"].scale
    assert_close(found, np.outer(rows, columns) / rows.mean())
    (nu,) = saved("NovoGrad", "nu")
    assert_close(reread["NovoGrad"]["state"].nu["stack"].scale, np.full(2, nu))
    (mu,) = saved("Adamax", "inner_states.0.mu")
    assert_close(reread["Adamax"]["state"].inner_states[1].mu["stack"].scale, mu)
    fallback = reread["Muon"]["state"].fallback
    assert fallback.start == {"stack.scale": 3}


@pytest.mark.parametrize(("name",), sampled([(name,) for name in NAMES], 25))
def test_a_run_of_version_1_goes_on(name, loaded):
    (opt, _), run = runs()[name], loaded[name]
    opt = eqopt.Stacked(opt, OLD_READING)
    with without_names:
        model, _ = train(opt, run["model"], run["state"], AFTER)
    later, is_narrow = run["later"], jax.tree.leaves(model)[0].dtype.itemsize == 2
    if name in COUPLED:
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(model))
        model, later = ((x["w"], x["b"], x["stack"].scale) for x in (model, later))
    assert_close(model, later, 2**-7 if is_narrow else 1e-5)


@pytest.mark.parametrize("name", ["Adafactor", "Hyperball", "Muon", "Route", "SM3"])
def test_and_so_it_does_under_todays_reading(name, reread):
    (opt, _), run = runs()[name], reread[name]
    model, _ = train(opt, run["model"], run["state"], AFTER)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(model))
    assert_close((model["w"], model["b"]), (run["later"]["w"], run["later"]["b"]), 1e-5)
