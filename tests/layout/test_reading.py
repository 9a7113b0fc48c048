"""Which axes count layers, and what each array is."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
import pytest

import eqopt
from eqopt import select
from tests.helpers import arrays, assert_close, f32, line, random_like, run
from tests.layout.models import GRADS, KEY, MODEL, STACK, STACKED_GRADS, stacked


def row(opt, model, name):
    return line(eqopt.describe(opt, model), f"{name} ")


def linears(*scales):
    layer = eqx.nn.Linear(3, 3, use_bias=False, key=KEY)
    return jax.tree.map(lambda w: jnp.stack([scale * w for scale in scales]), layer)


def test_lamb_moves_each_layer_by_a_share_of_its_own_norm():
    w = linears(1, 10)
    moved = run(eqopt.LAMB(0.1), w, [w])[0].weight - w.weight
    shares = [
        np.linalg.norm(x) / np.linalg.norm(y)
        for x, y in zip(moved, w.weight, strict=True)
    ]
    assert_close(f32(shares), [0.1, 0.1])


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.LARS(1.0),
        eqopt.Adafactor(0.1, 2),
        eqopt.NovoGrad(0.1),
        eqopt.MARS(0.1),
        eqopt.ScheduleFree(eqopt.StableAdamW(0.1)),
        eqopt.Cautious(eqopt.Muon(0.1, weight_decay=0.1, mask=select.matrices)),
    ],
    ids=lambda opt: type(opt).__name__,
)
def test_stacked_equals_listed(opt):
    expected = stacked(run(opt, MODEL, GRADS)[0])
    assert_close(run(opt, STACK, STACKED_GRADS)[0], expected, 1e-5)


@pytest.mark.parametrize("opt", [eqopt.LAMB(0.1), eqopt.Muon(0.1)])
def test_an_ensemble_equals_its_members(opt):
    members = [(STACK, STACKED_GRADS[:2]), (STACKED_GRADS[0], STACKED_GRADS[2:])]
    alone = [run(opt, *member)[0] for member in members]
    both, expected = (
        jax.tree.map(lambda *x: jnp.stack(x), *x) for x in (members, alone)
    )
    assert_close(jax.vmap(lambda x: run(opt, *x)[0])(both), expected, 1e-5)
    assert_close(run(opt, *both)[0], expected, 1e-5)


def test_a_bare_array_is_stacked_if_its_module_is():
    opt = eqopt.Muon(0.1, weight_decay=0.1, mask=select.matrices)
    assert "[fallback] AdamW: blocks.gain.scale 3 x (4,) 96 B no decay" in row(
        opt, STACK, "blocks.gain.scale"
    )
    assert "3 matrices of 2x4" in row(opt, STACK, "blocks.lora_a")


class Pair(eqx.Module):
    layers: eqx.nn.Linear
    other: object


@pytest.mark.parametrize(
    "model",
    [
        {"layers": linears(1, 2), "other": [jnp.ones((2, 5))]},
        Pair(linears(1, 2), [jnp.ones((2, 5)), jnp.ones(7)]),
        Pair(linears(1, 2), [jnp.ones((2, 5)), eqx.nn.Linear(2, 2, key=KEY)]),
    ],
    ids=["a plain container", "another leading axis", "a layer that is not stacked"],
)
def test_otherwise_it_is_read_as_optax_reads_it(model):
    assert "matrix of 2x5" in row(eqopt.Muon(0.1), model, "other.0")


def test_the_user_has_the_last_word():
    w = linears(1, 10)
    plain, bare = (
        run(eqopt.LAMB(0.1), w, [w])[0],
        run(eqopt.LAMB(0.1), w.weight, [w.weight])[0],
    )
    assert_close(
        run(eqopt.Stacked(eqopt.LAMB(0.1), 1), w.weight, [w.weight])[0], plain.weight
    )
    assert_close(run(eqopt.Stacked(eqopt.LAMB(0.1), 0), w, [w])[0].weight, bare)
    opt = eqopt.Stacked(eqopt.AdamW(0.1, mask=select.matrices), select.path("b"))
    assert "AdamW: b 2 x (5,) 80 B no decay" in row(opt, {"b": jnp.ones((2, 5))}, "b")
    with pytest.raises(ValueError, match="`b`, of shape \\(\\), does not have 1"):
        opt.init({"b": f32(1)})


def test_paramaxs_wrappers_are_read_through():
    conv = eqx.nn.Conv2d(3, 8, 3, key=KEY)
    conv = eqx.tree_at(
        lambda c: c.weight, conv, paramax.Parameterize(jnp.tanh, conv.weight)
    )
    assert "matrix of 8x27" in row(eqopt.Muon(0.1), conv, "weight.args.0")
    layer = linears(1, 2)
    layer = eqx.tree_at(
        lambda x: x.weight, layer, replace_fn=paramax.WeightNormalization
    )
    assert "2 matrices of 3x3" in row(eqopt.Muon(0.1), layer, "weight.weight")
    assert "fallback" in row(eqopt.Muon(0.1), layer, "weight.scale.args.0")


def test_a_weight_that_is_not_trainable_does_not_decay():
    model, opt = (
        {"w": paramax.NonTrainable(f32([1, 2]))},
        eqopt.AdamW(0.5, weight_decay=1.0),
    )
    step = eqopt.make_step(lambda m: paramax.unwrap(m)["w"].sum(), opt, donate=False)
    assert_close(step(model, opt.init(model))[0], model, 0)
    assert "select.type(paramax.NonTrainable)" in str(eqopt.describe(opt, model))
    cured = eqopt.Freeze(opt, select.type(paramax.NonTrainable, required=False))
    assert all("!" not in str(eqopt.describe(cured, m)) for m in (model, MODEL))


@pytest.mark.parametrize("kept", [0, 1])
@pytest.mark.parametrize("view", [arrays, lambda model: model])
def test_a_tied_embedding_goes_to_the_fallback(kept, view):
    pair = eqx.nn.Embedding(6, 4, key=KEY), eqx.nn.Linear(4, 6, key=KEY)
    tied = eqx.nn.Shared(pair, lambda p: p[1 - kept].weight, lambda p: p[kept].weight)
    assert "fallback" in row(eqopt.Muon(0.1), view(tied), f"pytree.{kept}.weight")


def test_brackets_in_a_key_are_taken_as_they_stand():
    model = {"x": {"h[0]": f32(1), "h0": f32(1), "h1": f32(1)}}
    assert select.path("*.h[0]").mask(model) == {
        "x": {"h[0]": True, "h0": False, "h1": False}
    }
    assert select.path("*.h[1-9]").mask(model)["x"]["h1"]


def test_a_mask_partitions_a_model():
    model = eqx.nn.MLP(2, 1, 3, 1, key=KEY)
    biases, rest = eqx.partition(model, select.path("*.bias").mask(model))
    assert [x.shape for x in jax.tree.leaves(biases)] == [(3,), (1,)]
    assert rest.activation is model.activation


def test_named_routes_and_an_unused_fallback():
    opt = eqopt.Route(
        embed=(select.path("embed"), eqopt.Adam(0.3)),
        hidden=(select.matrices, eqopt.Muon(0.02)),
        default=eqopt.SGD(0.1),
    )
    found = eqopt.metrics(opt, opt.init(random_like(MODEL, 0)))
    names = {f"learning_rate/{name}" for name in ("embed", "hidden", "default")}
    assert found.keys() == names | {"steps"}
