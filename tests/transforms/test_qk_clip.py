"""QKClip, judged by the logits of real attention layers."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import extend, select
from tests.helpers import assert_close, random_like, run, sampled

LAYERS, HEADS, SIZE, WIDTH = 2, 4, 2, 6
X = np.random.default_rng(0).normal(size=(4, 5, WIDTH)).astype("float32")
QUERY, KEY, QKV = (select.path(f"*.{name}") for name in ("q", "k", "qkv"))
# The rows of each projection, in heads, and how QKClip is told of them.
KINDS = {
    "separate": (dict(q=4, k=4, v=4), dict(query=QUERY, key=KEY)),
    "shared keys": (dict(q=4, k=2, v=2), dict(query=QUERY)),
    "fused": (dict(qkv=12), dict(fused=QKV)),
    "fused, split": (dict(qkv=12), dict(fused=QKV, views={QKV: eqopt.View(split=3)})),
    "fused, shared keys": (dict(qkv=8), dict(fused=QKV, key_heads=2)),
}
POINTS = [1, *range(3, 13)]  # the other two bring models of their own


def listed(kind):
    layer = {
        name: eqx.nn.Linear(WIDTH, heads * SIZE, key=jax.random.key(0))
        for name, heads in KINDS[kind][0].items()
    }
    return random_like({"blocks": [layer] * LAYERS}, 0)


def stacked(model):
    return {"blocks": jax.tree.map(lambda *xs: jnp.stack(xs), *model["blocks"])}


def largest_logits(model, x):
    def largest(layer):
        linears = [layer[name] for name in ("qkv", "q", "k", "v") if name in layer]
        rows = [x @ linear.weight.T + linear.bias[None, None] for linear in linears]
        heads = jnp.concatenate(rows, -1).reshape(*x.shape[:2], -1, SIZE)
        q, (k, _) = heads[:, :, :HEADS], jnp.split(heads[:, :, HEADS:], 2, 2)
        k = k.repeat(HEADS // k.shape[2], 2)
        return jnp.einsum("bihd,bjhd->bhij", q, k).max((0, 2, 3))

    blocks = model["blocks"]
    if isinstance(blocks, list):
        return jnp.stack([largest(layer) for layer in blocks])
    return jax.vmap(largest)(blocks)


def loss(model, x):
    return jnp.zeros(()), {"logits": largest_logits(model, x)}


def clipping(kind, threshold=1.0, **options):
    clip = eqopt.QKClip(threshold, **KINDS[kind][1] | options)
    return eqopt.Chain(eqopt.SGD(0.1), clip)


@pytest.mark.parametrize(("form", "microbatches"), [(dict, 1), (stacked, 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_large_logits_fall_to_the_threshold(kind, form, microbatches):
    model = form(listed(kind))
    before = largest_logits(model, X)
    threshold = float(np.median(before))
    opt = clipping(kind, threshold, logits=lambda aux: aux["logits"])
    step = eqopt.make_step(
        loss, opt, has_aux=True, microbatches=microbatches, donate=False
    )
    new, *_ = step(model, opt.init(model), X)
    assert_close(largest_logits(new, X), np.minimum(before, threshold), 1e-5)


def test_it_scales_the_stepped_weights_of_sound_heads_and_no_values():
    w, opt = {"a": {"qkv": jnp.ones((24, 2), jnp.bfloat16)}}, clipping("fused")
    logits = jnp.array([[4.0, -9.0, jnp.nan, jnp.inf]])
    grads = jax.tree.map(lambda x: 5 * x, w)
    new, _ = opt.step(grads, w, opt.init(w), aux=logits)
    assert_close(new["a"]["qkv"][::2, 0], [0.25, 0.5, 0.5, 0.5] * 2 + [0.5] * 4)


@pytest.mark.parametrize(
    ("aux", "words"),
    [
        (None, "has_aux=True"),
        (np.ones((3, 4)), r"shape \(2, heads\)"),
        ({"logits": np.ones((2, 4))}, "pick them out of `aux`"),
        (np.ones((2, 5)), "for 5 heads, which does not fit"),
    ],
)
def test_wrong_logits_are_refused(aux, words):
    model, opt = listed("separate"), clipping("separate")
    with pytest.raises(ValueError, match=words):
        opt.step(model, model, opt.init(model), aux=aux)


def test_wrong_recipes_are_refused():
    model = listed("shared keys")
    with pytest.raises(ValueError, match="either `query`"):
        eqopt.QKClip(key=KEY)
    with pytest.raises(ValueError, match="leave `key` out"):
        run(clipping("separate"), model, [model])
    with pytest.raises(ValueError, match="`query` picks no matrix that is trained"):
        run(eqopt.Freeze(clipping("shared keys"), QUERY), model, [model])
    with pytest.raises(ValueError, match="around QKClip.*microbatches=k"):
        eqopt.MultiSteps(clipping("fused"), 2)


@pytest.mark.parametrize(("point",), sampled([(i,) for i in POINTS], 3))
def test_contract(point, monkeypatch):
    aux = np.float32([[0.5, 1.01]])
    monkeypatch.setattr(extend.Context, "extra", property(lambda _: {"aux": aux}))
    params = {"a": {"q": jnp.ones((4, 4)), "k": jnp.ones((4, 4)), "v": jnp.ones(4)}}
    eqopt.testing.check_optimizer(clipping("separate"), params=params, points=[point])
