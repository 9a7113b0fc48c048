"""Haliax's named arrays are read by the trace, and never guessed at."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import eqopt
from eqopt import select
from tests.helpers import assert_close
from tests.layout import networks as nets
from tests.layout.networks import DEPTH, KEY, RECIPES, SIZE, VOCAB, Form

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    import haliax as hax  # which uses parts of JAX that are deprecated

pytestmark = [
    pytest.mark.usefixtures("usual_promotion"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:haliax"),
]

Layers, Size, Vocab = map(hax.Axis, ("layers", "size", "vocab"), (DEPTH, SIZE, VOCAB))


class Block(eqx.Module):
    norm: hax.nn.RmsNorm
    q: hax.nn.Linear
    k: hax.nn.Linear
    v: hax.nn.Linear
    out: hax.nn.Linear
    up: hax.nn.Linear
    down: hax.nn.Linear

    @staticmethod
    def init(Embed):
        def dense(In, Out, use_bias=False):
            return hax.nn.Linear.init(
                In, Out, key=KEY, use_bias=use_bias, out_first=False
            )

        heads = hax.Axis("heads", Embed.size // SIZE), Size
        Wide = hax.Axis("wide", 12 * Embed.size // 8)
        return Block(
            hax.nn.RmsNorm.init(Embed, 1e-5, use_bias=False),
            dense(Embed, heads, use_bias=True),
            *(dense(Embed, heads) for _ in "kv"),
            dense(heads, Embed),
            dense(Embed, Wide),
            dense(Wide, Embed),
        )

    def __call__(self, x):
        y = self.norm(x)
        k, v = (f(y).rename({"time": "source"}) for f in (self.k, self.v))
        weights = hax.nn.softmax(hax.dot(self.q(y), k, axis=Size) / SIZE, "source")
        x += self.out(hax.dot(weights, v, axis="source"))
        return x + self.down(hax.tanh(self.up(x)))


def build(w):
    Embed = hax.Axis("embed", w["norm"].shape[1])
    like = eqx.filter_eval_shape(
        lambda: (
            hax.nn.Embedding.init(Vocab, Embed, key=KEY),
            hax.nn.Stacked.init(Layers, Block)(Embed),
            hax.nn.Linear.init(Embed, Vocab, key=KEY, use_bias=False),
        )
    )
    names = "norm", "q", "q_bias", "k", "v", "out", "up", "down"
    blocks = map(nets.with_heads(w).get, names)
    arrays = map(jnp.asarray, [w["embed"], *blocks, w["head"]])
    return jax.tree.structure(like).unflatten(arrays)


def loss(model, tokens):
    embed, blocks, head = model
    x = blocks.fold(embed(hax.named(tokens[:, :-1], ("batch", "time"))))
    return nets.entropy(head(x).rearrange(("batch", "time", "vocab")).array, tokens)


@pytest.mark.parametrize("name", RECIPES)
def test_it_takes_the_steps_of_equinox(name, x64):
    found = nets.trained_transformer(Form(build, loss), name)
    assert_close(found, nets.expected(name), 1e-5)


def test_without_a_trace():
    embed, blocks, head = build(nets.transformer())
    rest = embed, blocks.stacked.norm, {"bias": blocks.stacked.q.bias}
    assert not jax.tree.leaves(eqopt.Muon(0.1).init(rest).mu)
    assert jax.tree.leaves(select.matrices.mask(rest)) == [True, False, False]
    with pytest.raises(ValueError, match="Muon cannot tell which axes of `weight"):
        eqopt.Muon(0.1).init(head)
