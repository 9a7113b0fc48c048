"""Networks that are each written in several ways, and a way to compare their steps.

Each `Form` is built from one dict of weights, which are `(out, in)` and have any layers
or experts first. `build` only rearranges numbers, so building the expected weights
gives what a form's own should be.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
from jax import lax

import eqopt
from eqopt import select

KEY = jax.random.key(0)
VOCAB, TIME, DEPTH, SIZE, WIDTH = 11, 6, 2, 4, 8
TOKENS = np.random.default_rng(0).integers(VOCAB, size=(16, TIME + 1))


class Form(NamedTuple):
    build: Callable
    loss: Callable


def draw(**shapes):
    rng = np.random.default_rng(1)
    return {
        k: rng.normal(0, 0.5, x).astype(jnp.result_type(float))
        for k, x in shapes.items()
    }


def transformer(width=WIDTH):
    square = DEPTH, width, width
    return draw(
        embed=(VOCAB, width),
        norm=(DEPTH, width),
        q=square,
        q_bias=(DEPTH, width),
        k=square,
        v=square,
        out=square,
        up=(DEPTH, 12 * width // 8, width),
        down=(DEPTH, width, 12 * width // 8),
        head=(VOCAB, width),
    )


def rms(x):
    return x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-5)


def attend(q, k, v):
    """For `(..., time, heads, size)`."""
    scores = jnp.einsum("...thk,...shk->...hts", q, k) / SIZE
    return jnp.einsum("...hts,...shk->...thk", jax.nn.softmax(scores), v)


def entropy(logits, tokens):
    logs = jax.nn.log_softmax(logits)
    return -jnp.take_along_axis(logs, tokens[:, 1:, None], -1).mean()


def linear(weight, bias=None):
    layer = eqx.nn.Linear(*weight.shape[::-1], bias is not None, key=KEY)
    arrays = (jnp.asarray(x) for x in (weight, bias) if x is not None)
    return jax.tree.structure(layer).unflatten(arrays)


def _listed(w):
    def block(i):
        norm = eqx.nn.RMSNorm(w["norm"].shape[1], use_bias=False)
        return {
            "norm": eqx.tree_at(lambda x: x.weight, norm, jnp.asarray(w["norm"][i])),
            "q": linear(w["q"][i], w["q_bias"][i]),
            **{name: linear(w[name][i]) for name in ("k", "v", "out", "up", "down")},
        }

    return {
        "embed": eqx.nn.Embedding(weight=jnp.asarray(w["embed"])),
        "blocks": [block(i) for i in range(DEPTH)],
        "head": linear(w["head"]),
    }


def _listed_loss(model, tokens):
    def logits(tokens):
        x = jax.vmap(model["embed"])(tokens)
        for block in model["blocks"]:
            f = {name: jax.vmap(layer) for name, layer in block.items()}
            y = f["norm"](x)
            y = attend(*(f[name](y).reshape(TIME, -1, SIZE) for name in "qkv"))
            x += f["out"](y.reshape(TIME, -1))
            x += f["down"](jnp.tanh(f["up"](x)))
        return jax.vmap(model["head"])(x)

    return entropy(jax.vmap(logits)(tokens[:, :-1]), tokens)


def with_heads(w):
    """As Flax lays the blocks out: `(layers, in, heads, size)` and the like."""
    width = w["embed"].shape[1]
    return {
        **{x: w[x].mT.reshape(DEPTH, width, -1, SIZE) for x in "qkv"},
        "q_bias": w["q_bias"].reshape(DEPTH, -1, SIZE),
        "out": w["out"].mT.reshape(DEPTH, -1, SIZE, width),
        "norm": w["norm"],
        "up": w["up"].mT,
        "down": w["down"].mT,
    }


def _bare(axis):
    def build(w):
        blocks = {k: np.moveaxis(x, 0, axis) for k, x in with_heads(w).items()}
        model = {"embed": w["embed"], "blocks": blocks, "head": w["head"].T}
        return jax.tree.map(jnp.asarray, model)

    @jax.checkpoint
    def layer(x, w):
        y = rms(x) * w["norm"][None, None]
        q, k, v = (jnp.einsum("btd,dhk->bthk", y, w[name]) for name in "qkv")
        y = attend(q + w["q_bias"][None, None], k, v)
        x += jnp.einsum("bthk,hkd->btd", y, w["out"])
        return x + jnp.tanh(x @ w["up"]) @ w["down"], None

    def loss(model, tokens):
        blocks = {k: jnp.moveaxis(x, axis, 0) for k, x in model["blocks"].items()}
        x, _ = lax.scan(layer, model["embed"][tokens[:, :-1]], blocks)
        return entropy(x @ model["head"], tokens)

    return Form(build, loss)


LISTED, BARE, LAYERS_SECOND = Form(_listed, _listed_loss), _bare(0), _bare(1)

# SOAP's bases come from a gradient's square, which has half its digits. So the tests
# run in float64. The long side lacks rank, and its basis would be partly arbitrary.
RECIPES = {
    "Muon": lambda base: eqopt.Muon(0.02, fallback=eqopt.SGD(0.1)),
    "SOAP": lambda base: eqopt.SOAP(
        0.02, eps=1e-3, max_precond_dim=WIDTH, fallback=eqopt.SGD(0.1)
    ),
    "LAMB": lambda base: eqopt.LAMB(0.02, eps=1e-3),
    "AdamW": lambda base: eqopt.AdamW(
        0.02, eps=1e-3, weight_decay=1.0, mask=select.matrices & ~select.embeddings
    ),
    "MuP": lambda base: eqopt.MuP(eqopt.Adam(0.02, eps=1e-3), base),
}


@functools.cache
def _gradient(loss):
    return eqx.filter_jit(eqx.filter_grad(loss))


def trained(form, recipe, weights, base, batch):
    """The model after three steps."""
    model = form.build(weights)
    layout = eqopt.trace_layout(form.loss, model, batch)
    opt = eqopt.WithLayout(recipe(form.build(base)), layout)
    state = eqx.filter_jit(opt.init)(model)
    for _ in range(3):
        model, state = opt.step(_gradient(form.loss)(model, batch), model, state)
    return model


def unbuilt(form, model, like):
    """The inverse of `form.build`, found by building from the numbers' positions."""
    flat, unravel = jax.flatten_util.ravel_pytree(like)
    marks = jax.tree.map(np.asarray, unravel(jnp.arange(flat.size, dtype=flat.dtype)))
    positions, values = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])
        for tree in (form.build(marks), model)
    )
    return unravel(values[np.argsort(positions)])


def trained_transformer(form, name):
    found = trained(form, RECIPES[name], transformer(), transformer(4), TOKENS)
    return unbuilt(form, found, transformer())


@functools.cache
def expected(name):
    """The transformer's weights, trained in Equinox's layers."""
    found = trained_transformer(LISTED, name)
    assert all(abs(found[k] - x).max() > 1e-4 for k, x in transformer().items())
    return found
