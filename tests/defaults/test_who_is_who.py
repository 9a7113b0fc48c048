"""Layers and workers are matched by what they are, not by an accident of order."""

from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from tests.helpers import assert_close, f32
from tests.wrappers.test_diloco import OPT, on_workers

CLIP = eqopt.Chain(eqopt.SGD(0.0), eqopt.QKClip(1.0, query=eqopt.select.path("*.q")))


def clipped(names, aux, kind=dict):
    w = kind((name, {"q": jnp.ones((2, 2))}) for name in names)
    w, _ = CLIP.step(w, w, CLIP.init(w), aux=aux)
    return [name for name in names if w[name]["q"].max() < 0.9]


@pytest.mark.parametrize("name", ["layer_{}", "{}"])
def test_qk_clip_counts_numbered_layers_by_their_numbers(name):
    names, aux = [name.format(i) for i in range(12)], jnp.zeros((12, 1)).at[2].set(4)
    assert clipped(names, aux) == [name.format(2)]
    assert clipped(names, dict(zip(names, aux, strict=True))) == [name.format(2)]


def test_qk_clip_does_not_guess_the_order_of_named_layers():
    names, aux = ["encoder", "decoder"], f32([[4], [0]])
    with pytest.raises(ValueError, match="as a dict with the model's keys"):
        clipped(names, aux)
    assert clipped(names, dict(zip(names, aux, strict=True))) == ["encoder"]
    assert clipped(names, aux, OrderedDict) == ["encoder"]


@pytest.mark.parametrize("is_edited_later", [False, True])
def test_workers_that_start_apart_meet(is_edited_later):
    step, placed = on_workers(jax.sharding.AxisType.Auto)
    apart = f32(np.arange(20).reshape(4, 5))
    w, state = placed((apart, jax.vmap(OPT.init)(apart * float(not is_edited_later))))
    for _ in range(OPT.sync_period):
        w, state = step(placed(0 * apart), w, state)
    assert_close(w, np.tile(np.mean(apart, 0), (4, 1)), 0)
