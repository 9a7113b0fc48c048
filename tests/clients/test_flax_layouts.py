"""Flax's models are read as the same model in Equinox's layers is."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import eqopt
from eqopt import select
from tests.catalog import OPTIMIZERS
from tests.helpers import assert_close, sampled
from tests.layout import networks as nets
from tests.layout.networks import DEPTH, KEY, RECIPES, SIZE, TOKENS, VOCAB, Form

pytestmark = pytest.mark.usefixtures("usual_promotion")


class LinenBlock(linen.Module):
    key_heads: int | None

    @linen.compact
    def __call__(self, x, _):
        width, dense = (
            x.shape[-1],
            functools.partial(linen.DenseGeneral, use_bias=False),
        )
        y = linen.RMSNorm(1e-5, name="norm")(x)
        q = linen.DenseGeneral((width // SIZE, SIZE), name="q")(y)
        shape = self.key_heads or width // SIZE, SIZE
        start = linen.initializers.normal(1 / width)  # as for outputs that do not grow
        shared = (dense(shape, kernel_init=start, name=name)(y) for name in "kv")
        k, v = (jnp.broadcast_to(x, q.shape) for x in shared)
        self.sow("intermediates", "keys", k)
        x += dense(width, (-2, -1), name="out")(nets.attend(q, k, v))
        y = jnp.tanh(dense(12 * width // 8, name="up")(x))
        return x + dense(width, name="down")(y), None


class LinenTransformer(linen.Module):
    """Its layers lie along the second axis, as MaxText's do."""

    width: int
    key_heads: int | None = None
    base_width: int | None = None

    @linen.compact
    def __call__(self, tokens):
        blocks = linen.scan(
            LinenBlock,
            variable_axes={"params": 1, "intermediates": 0},
            split_rngs={"params": True},
            length=DEPTH,
        )
        table = linen.Embed(
            VOCAB, self.width, embedding_init=jax.random.normal, name="embed"
        )
        x, _ = blocks(self.key_heads, name="blocks")(table(tokens), None)
        self.sow("intermediates", "stream", x)
        x *= (self.base_width or self.width) / self.width
        start = linen.initializers.normal(0.1)
        return linen.Dense(VOCAB, False, kernel_init=start, name="head")(x)


def flax_tree(w, axis):
    blocks = {k: jnp.moveaxis(x, 0, axis) for k, x in nets.with_heads(w).items()}
    norm, bias = blocks.pop("norm"), blocks.pop("q_bias")
    blocks = {k: {"kernel": x} for k, x in blocks.items()} | {"norm": {"scale": norm}}
    blocks["q"]["bias"] = bias
    embed, head = jnp.asarray(w["embed"]), jnp.asarray(w["head"].T)
    return {"embed": {"embedding": embed}, "blocks": blocks, "head": {"kernel": head}}


def linen_loss(params, tokens, model=LinenTransformer(nets.WIDTH)):  # noqa: B008
    return nets.entropy(model.apply({"params": params}, tokens[:, :-1]), tokens)


class NNXBlock(nnx.Module):
    def __init__(self, width, rngs):
        dense = functools.partial(nnx.LinearGeneral, use_bias=False, rngs=rngs)
        heads, wide = (width // SIZE, SIZE), 12 * width // 8
        self.norm = nnx.RMSNorm(width, epsilon=1e-5, rngs=rngs)
        self.q = dense(width, heads, use_bias=True)
        self.k, self.v = dense(width, heads), dense(width, heads)
        self.out = dense(heads, width, axis=(-2, -1))
        self.up, self.down = dense(width, wide), dense(wide, width)

    def __call__(self, x):
        y = self.norm(x)
        x += self.out(nets.attend(self.q(y), self.k(y), self.v(y)))
        return x + self.down(jnp.tanh(self.up(x)))


class NNXTransformer(nnx.Module):
    def __init__(self, width):
        self.embed = nnx.Embed(VOCAB, width, dtype=float, rngs=nnx.Rngs(0))
        build = nnx.vmap(lambda key: NNXBlock(width, nnx.Rngs(key)))
        self.blocks = build(jax.random.split(KEY, DEPTH))
        self.head = nnx.Linear(width, VOCAB, use_bias=False, rngs=nnx.Rngs(0))


def nnx_loss(model, tokens):
    scan = nnx.scan(
        lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
    )
    x = scan(model.embed(tokens[:, :-1]), model.blocks)
    return nets.entropy(model.head(x), tokens)


def build_nnx(w):
    graph, state = nnx.split(nnx.eval_shape(lambda: NNXTransformer(w["norm"].shape[1])))
    nnx.replace_by_pure_dict(state, flax_tree(w, 0))
    return nnx.merge(graph, state)


LINEN, NNX = Form(lambda w: flax_tree(w, 1), linen_loss), Form(build_nnx, nnx_loss)


@pytest.mark.parametrize("name", RECIPES)
def test_linen_takes_the_steps_of_equinox(name, x64):
    assert_close(nets.trained_transformer(LINEN, name), nets.expected(name), 1e-5)


@pytest.mark.parametrize("name", RECIPES)
def test_nnx_optimizer_takes_the_steps_of_equinox(name, x64):
    model, base = (build_nnx(nets.transformer(width)) for width in (nets.WIDTH, 4))
    layout = eqopt.trace_layout(nnx_loss, model, TOKENS)
    tx = eqopt.to_optax(eqopt.WithLayout(RECIPES[name](base), layout))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(model, NNX_GRADIENT(model, TOKENS))
    found = nets.unbuilt(NNX, model, nets.transformer())
    assert_close(found, nets.expected(name), 1e-5)


NNX_GRADIENT = nnx.jit(nnx.grad(nnx_loss))


def test_stacked_biases_and_gains_are_no_matrices_without_a_trace():
    picks = select.matrices.mask(nnx.state(build_nnx(nets.transformer())))
    names = {path[-2].key for path, x in jax.tree.leaves_with_path(picks) if x}
    assert names == {"kernel", "embedding"}


def changes(width, is_mup):
    """How far three steps move the keys, the residual stream and the logits."""
    model, base = (LinenTransformer(n, 1, 16) for n in (width, 16))
    tokens, loss = TOKENS[:4], functools.partial(linen_loss, model=model)
    opt = eqopt.Adam(1e-3)
    if is_mup:
        opt = eqopt.MuP(opt, jax.eval_shape(base.init, KEY, tokens)["params"])

    def activations(params):
        logits, sown = model.apply({"params": params}, tokens, mutable="intermediates")
        return [*jax.tree.leaves(sown), logits]

    @jax.jit
    def measure():
        params = model.init(KEY, tokens)["params"]
        traced = eqopt.WithLayout(opt, eqopt.trace_layout(loss, params, tokens))
        new, _, _ = eqopt.run(loss, params, traced, lambda _: tokens, steps=3)
        pairs = zip(activations(new), activations(params), strict=True)
        return jnp.stack([abs(x - y).mean() for x, y in pairs])

    return np.asarray(measure())


def test_the_coordinate_check_is_flat_with_multi_query_attention():
    sizes = np.stack([changes(width, True) for width in (16, 128, 1024)])
    assert (sizes.max(0) < 2 * sizes.min(0)).all()
    assert_close(sizes[2] / sizes[1], [1, 1, 1], 0.1)
    assert (changes(128, False) > 3 * sizes[1]).all()


X = np.random.default_rng(0).normal(1.0, 2.0, size=(4, 32, 32)).astype("f4")


def named(model):
    return nnx.to_pure_dict(nnx.state(model))


class SmallNNX(nnx.Module):
    def __init__(self):
        self.matrix = nnx.Linear(32, 32, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(("name",), sampled([(name,) for name in OPTIMIZERS], 12))
def test_the_catalogue_runs_under_both(name):
    def evaluate(arrays):
        def residuals(w):
            return jnp.concatenate([x.ravel() - 1 for x in jax.tree.leaves(w)])

        def loss(w):
            return jnp.sum(residuals(w) ** 2) / 2

        value, grad = jax.value_and_grad(loss)(arrays)
        return grad, dict(value=value, grad=grad, value_fn=loss, residual_fn=residuals)

    tx, model = eqopt.to_optax(OPTIMIZERS[name]), SmallNNX()
    state = TrainState.create(apply_fn=None, params=named(model), tx=tx)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(2):
        grad, extra = evaluate(nnx.state(model))
        optimizer.update(model, grad, **extra)
        grad, extra = evaluate(state.params)
        updates, new = state.tx.update(grad, state.opt_state, state.params, **extra)
        state = state.replace(
            params=optax.apply_updates(state.params, updates), opt_state=new
        )
    assert_close(named(model), state.params, 1e-5)


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(32, 4, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


def noisy_loss(model, x):
    return jnp.mean((model.dropout(model.norm(model.linear(x))) - x[:, :4]) ** 2)


def numbers(model):
    def plain(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(x) if is_key else x

    return [plain(x) for x in jax.tree.leaves(model)]


@pytest.mark.parametrize("loop", ["make_step", "run", "fit"])
def test_a_whole_module_trains_as_under_nnx_optimizer(loop, tmp_path):
    expected, model = Noisy(nnx.Rngs(0)), Noisy(nnx.Rngs(0))
    optimizer = nnx.Optimizer(
        expected, optax.adamw(0.1, weight_decay=0.5), wrt=nnx.Param
    )
    for x in X:
        optimizer.update(expected, nnx.grad(noisy_loss)(expected, x))

    opt = eqopt.AdamW(0.1, weight_decay=0.5)
    if loop == "make_step":
        step, state = eqopt.make_step(noisy_loss, opt), opt.init(model)
        for x in X:
            model, state, _ = step(model, state, x)
    elif loop == "run":
        model, _, _ = eqopt.run(noisy_loss, model, opt, X)
    else:
        options = dict(checkpoint=tmp_path / "run", validate=lambda m: m.norm.var[0])
        for steps in 2, 4:
            new, _, _ = eqopt.fit(noisy_loss, model, opt, [*X], steps=steps, **options)
        model = new
    assert_close(numbers(model), numbers(expected), 1e-5)


def test_a_step_on_a_whole_module_moves_only_its_params():
    model, opt = Noisy(nnx.Rngs(0)), eqopt.AdamW(0.1, weight_decay=0.5)
    grads = jax.tree.map(jnp.ones_like, eqx.filter(model, eqx.is_inexact_array))
    new, _ = opt.step(grads, model, opt.init(model))
    assert (new.norm.var[...] == 1).all() and (new.norm.mean[...] == 0).all()
    assert_close(new.norm.scale[...], [0.85] * 4, 1e-5)


def test_a_module_with_a_shared_variable_is_refused():
    model = SmallNNX()
    model.tied = model.matrix.kernel
    with pytest.raises(ValueError, match="`matrix.kernel` and `tied` are one variable"):
        eqopt.run(lambda m: m.tied[...].sum(), model, eqopt.SGD(0.1), steps=1)


# Their states keep more than one array, or none, in the place of a weight.
COMPOUND = {
    "recipe": lambda: eqopt.default_recipe(4),
    "endless recipe": eqopt.default_recipe,
    "SOAP": lambda: eqopt.SOAP(1e-2),
    "Shampoo": lambda: eqopt.Shampoo(1e-2),
    "Kron": lambda: eqopt.Kron(1e-2),
    "int8": lambda: eqopt.CompressState(eqopt.Adam(1e-2), jnp.int8, min_size=1),
    "LowRank": lambda: eqopt.LowRank(eqopt.Adam(1e-2), rank=2),
}


@pytest.mark.parametrize("name", COMPOUND)
def test_a_whole_module_resumes_with_the_steps_of_its_state(name, tmp_path):
    def loss(model, x):
        return jnp.mean(model(x) ** 2)

    def split_loss(params, x):
        return jnp.mean((x @ params["kernel"][...] + params["bias"][...]) ** 2)

    def interrupted():
        yield from X[:2]
        raise OSError

    model, opt = nnx.Linear(32, 4, rngs=nnx.Rngs(0)), COMPOUND[name]()
    expected, _, _ = eqopt.run(split_loss, nnx.state(model), opt, X)
    with pytest.raises(OSError):
        eqopt.fit(loss, model, opt, interrupted(), steps=4, checkpoint=tmp_path / "a")
    new, _, _ = eqopt.fit(loss, model, opt, iter(X), steps=4, checkpoint=tmp_path / "a")
    assert_close(numbers(new), numbers(expected), 1e-4)


def test_eval_in_validate_does_not_reach_training():
    def validate(model):
        model.eval()
        return noisy_loss(model, X[0])

    model, opt = Noisy(nnx.Rngs(0)), eqopt.SGD(0.1)
    expected, _, _ = eqopt.fit(noisy_loss, model, opt, [*X])
    new, _, _ = eqopt.fit(
        noisy_loss, model, opt, [*X], validate=validate, validate_every=1
    )
    assert_close(numbers(new), numbers(expected), 1e-6)
    assert not new.dropout.deterministic and not model.dropout.deterministic
