"""`in_backward` takes the ordinary step, or refuses."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import eqopt
from eqopt import extend, select

from ..catalog import OPTIMIZERS
from ..helpers import assert_close, needs, sampled

BLOCKS = select.path("blocks")
ADAM, SGD = eqopt.AdamW(0.01, weight_decay=0.1), eqopt.SGD(0.1, 0.5)
CLIP = eqopt.ClipByGlobalNorm(0.1)
SLOW = pytest.mark.whole
IDS = jnp.array([0, 3, 1, 3, 5, 2, 4, 0])


def network(is_stacked=True, dtype=jnp.float32, width=4):
    keys = jax.random.split(jax.random.key(0), 5)
    blocks = [eqx.nn.Linear(width, width, dtype=dtype, key=key) for key in keys[2:]]
    return {
        "embed": eqx.nn.Embedding(6, width, dtype=dtype, key=keys[0]),
        "blocks": jax.tree.map(lambda *xs: jnp.stack(xs), *blocks)
        if is_stacked
        else blocks,
        "gain": (1 + jax.random.uniform(keys[1], (width,))).astype(dtype),
    }


def before(model, ids):
    return model["embed"].weight[ids].astype(jnp.float32)


def layer(block, x, ids):
    return x + jnp.tanh(jax.vmap(in_float32(block))(x))


def after(model, x, ids):
    """The head is tied to the embedding."""
    model = in_float32({**model, "blocks": None})
    logits = (x * model["gain"][None]) @ model["embed"].weight.T
    return -jax.nn.log_softmax(logits)[jnp.arange(len(ids)), jnp.roll(ids, 1)].mean()


def in_float32(tree):
    return jax.tree.map(lambda x: x.astype(jnp.float32), tree)


LOSS = eqopt.Layerwise(BLOCKS, before, layer, after)


def train(
    opt, model, in_backward, loss=LOSS, batches=(IDS,) * 4, state=None, **options
):
    step = eqopt.make_step(loss, opt, in_backward=in_backward, donate=False, **options)
    state, values = opt.init(model) if state is None else state, []
    for batch in batches:
        model, state, value = step(model, state, batch)
        values.append(value)
    return model, state, values


def assert_same(opt, model, tol=2e-5, **options):
    found, expected = (train(opt, model, x, **options) for x in (True, False))
    assert_close(found, expected, tol)
    return found


WHOLE, OWN_LOSS, NOISE = "whole gradient", "evaluates the loss", "draws its noise"
REFUSED = {
    **dict.fromkeys(
        ["DoG", "DoWG", "Momo", "MomoAdam", "DAdaptAdamW", "Prodigy"], WHOLE
    ),
    **dict.fromkeys(
        ["SAM-opaque", "LBFGS", "Sophia", "SSBroyden", "GaussNewton"], OWN_LOSS
    ),
    **dict.fromkeys(["NoisySGD", "elementwise-transforms", "SGLD"], NOISE),
    "IVON": OWN_LOSS,
    "several-losses": WHOLE,
    "Flatten": "one vector",
}
SERVED = [name for name in OPTIMIZERS if name not in {*REFUSED, "Maximize"}]


@pytest.mark.parametrize(
    ("name", "is_stacked"), sampled([(n, x) for n in SERVED for x in (True, False)], 1)
)
def test_the_catalogue_takes_the_same_steps(name, is_stacked):
    assert_same(OPTIMIZERS[name], network(is_stacked))


def traced(opt, model, loss=LOSS, **options):
    step = eqopt.make_step(loss, opt, in_backward=True, **options)
    return jax.eval_shape(step, model, jax.eval_shape(opt.init, model), IDS)


@pytest.mark.parametrize(("name",), sampled([(name,) for name in REFUSED], 5))
def test_the_rest_of_the_catalogue_is_refused_with_the_reason(name):
    with pytest.raises(ValueError, match=f"`in_backward`.*{REFUSED[name]}"):
        traced(OPTIMIZERS[name], network())


def test_layerwise_is_the_plain_loss():
    def plain(model):
        x = before(model, IDS)
        for block in model["blocks"]:
            x = layer(block, x, IDS)
        return after(model, x, IDS)

    value, grads = jax.jit(jax.value_and_grad(plain))(network(False))
    assert_close(jax.jit(jax.value_and_grad(LOSS))(network(False), IDS), (value, grads))
    grads["blocks"] = jax.tree.map(lambda *xs: jnp.stack(xs), *grads["blocks"])
    assert_close(jax.jit(jax.value_and_grad(LOSS))(network(), IDS), (value, grads))


@pytest.mark.parametrize("is_stacked", [True, pytest.param(False, marks=SLOW)])
def test_guards_and_clips_see_every_layer(is_stacked):
    def spoilt(block, x, ids):  # only the first layer's gradient, and not the loss
        is_first = (x == before(model, ids)).all() & (ids[0] == 1)
        return layer(block, x, ids) + 0 * jnp.sqrt(
            jnp.where(is_first, 0.0, 1.0) + 0 * block.bias[0]
        )

    model, loss = network(is_stacked), eqopt.Layerwise(BLOCKS, before, spoilt, after)
    # The norm of the updates needs that of the gradients, and so a pass of its own.
    inner = eqopt.Chain(CLIP, eqopt.ScaleByAdam(), eqopt.Normalize(), eqopt.SGD(0.1))
    batches = IDS.at[0].set(1), IDS, IDS
    _, state, _ = assert_same(eqopt.LossScale(inner), model, loss=loss, batches=batches)
    assert state.total_skipped == 1 and state.inner_state[0].grad_norm > 0.1


def test_masks_and_factors_follow_the_layers():
    adam = eqopt.AdamW(0.01, weight_decay=0.5, mask=BLOCKS[1:])
    factors = {BLOCKS: jnp.array([1.0, 0.5, 0.25])}
    opt = eqopt.Multiply(eqopt.Chain(CLIP, adam), factors, weight_decay=factors)
    opt = eqopt.EMA(eqopt.Freeze(opt, BLOCKS[:1] | select.path("gain")), 0.5)
    model, state, _ = train(opt, network(), False, batches=[IDS])
    state = eqopt.reset(opt, state, model, BLOCKS[2:])  # a step count of its own
    new, _, _ = assert_same(opt, model, state=state)
    assert (new["blocks"].weight[0] == network()["blocks"].weight[0]).all()


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.CompressState(SGD, "int4", 4, min_size=1),
        pytest.param(
            eqopt.StochasticRounding(eqopt.CompressState(SGD, "bfloat16", min_size=1)),
            marks=SLOW,
        ),
    ],
    ids=["default rounding", "StochasticRounding"],
)
def test_rounding_draws_the_same_bits(opt):
    # XLA may or may not round the sum of a tied weight's two gradients to 16 bits.
    model = network(dtype=jnp.bfloat16, width=8) | {"embed": network(width=8)["embed"]}
    assert_same(opt, model, tol=1e-6, batches=[IDS] * 2)


def test_each_layer_has_its_own_key_and_aux_comes_back():
    def start(model, ids, *, key):
        return before(model, ids), jnp.zeros(3), 0

    def dropping(block, x, ids, *, key):
        (x, draws, i), kept = x, jax.random.bernoulli(key, 0.7, x[0].shape)
        x = layer(block, jnp.where(kept, x, 0), ids)
        return x, draws.at[i].set(jax.random.uniform(key)), i + 1

    def end(model, x, ids, *, key):
        return after(model, x[0], ids), x[1]

    loss, results = eqopt.Layerwise(BLOCKS, start, dropping, end), []
    for is_stacked, in_backward in (True, False), (True, True), (False, True):
        model = network(is_stacked)
        step = eqopt.make_step(loss, SGD, has_aux=True, in_backward=in_backward)
        model, _, (_, draws) = step(model, SGD.init(model), IDS, key=jax.random.key(0))
        results.append((model["embed"], draws))
    assert len(set(np.asarray(draws))) == 3
    assert_close(results[1:], results[:1] * 2)


def test_a_loop_logs_the_same_history():
    opt, batches = eqopt.ApplyIfFinite(eqopt.Chain(CLIP, ADAM)), jnp.stack([IDS] * 3)
    found, expected = (
        eqopt.run(LOSS, network(), opt, batches, in_backward=x) for x in (True, False)
    )
    assert_close(found, expected, 2e-5)


@pytest.mark.parametrize(
    ("kind", "opt"),
    [
        pytest.param(AxisType.Auto, eqopt.Chain(CLIP, ADAM), marks=SLOW),
        (AxisType.Explicit, eqopt.ShardState(eqopt.Chain(CLIP, ADAM), "x")),
        pytest.param(AxisType.Auto, eqopt.NorMuon(0.02), marks=SLOW),
        pytest.param(AxisType.Explicit, eqopt.NorMuon(0.02), marks=SLOW),
    ],
)
def test_on_a_mesh(kind, opt):
    loss = eqopt.Layerwise(
        BLOCKS,
        before=lambda model, x: x,
        layer=lambda block, x, _: x + jnp.tanh(jnp.matmul(x, block.weight.T, **out)),
        after=lambda model, x, _: jnp.mean(x**2),
    )
    keys = jax.random.split(jax.random.key(0), 4)
    model = {"blocks": jax.vmap(lambda k: eqx.nn.Linear(4, 4, False, key=k))(keys)}
    x, out = jax.random.normal(keys[0], (8, 4)), {}
    expected = train(opt, model, False, loss, [x] * 2)
    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("x", "y"), (kind, kind))):
        home = NamedSharding(mesh, PartitionSpec(None, "y", None))
        if kind is AxisType.Explicit:
            out["out_sharding"] = PartitionSpec("x", None)
        x = jax.device_put(x, PartitionSpec("x", None))
        found = train(opt, jax.device_put(model, home), True, loss, [x] * 2)
    assert_close(found, expected, 2e-5)
    assert found[0]["blocks"].weight.sharding.is_equivalent_to(home, 3)


class Shrink(extend.AbstractTransform):
    """A user's own clip."""

    measure: object

    def transform(self, grads, state, context):
        size = self.measure(grads)
        return extend.each(lambda g: g / (1 + size), grads), state


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.Chain(Shrink(extend.norm), SGD),
        optax.adamw(0.01, mask=lambda p: jax.tree.map(lambda x: x.ndim > 2, p)),
    ],
    ids=["own", "optax"],
)
def test_foreign_stages_are_served(opt):
    assert_same(opt, network())


@pytest.mark.parametrize(
    ("opt", "message"),
    [
        (eqopt.Chain(Shrink(optax.tree.norm), SGD), "Shrink needs the whole gradient"),
        (optax.chain(optax.clip_by_global_norm(1), optax.sgd(1)), "`ClipByGlobalNorm`"),
        (optax.lamb(0.1), "reads all layers of `blocks"),
        (optax.chain(eqopt.to_optax(CLIP), optax.sgd(1)), "hides the model"),
    ],
)
def test_foreign_stages_are_refused(opt, message):
    with pytest.raises(ValueError, match=message):
        traced(opt, network())


def test_a_bare_stack_needs_its_layout():
    model = network() | {"blocks": network()["blocks"].weight[..., :2]}
    loss = eqopt.Layerwise(
        BLOCKS, before, lambda w, x, _: jnp.tile(jnp.sin(x @ w), 2), after
    )
    with pytest.raises(ValueError, match="`blocks`.*WithLayout"):
        traced(eqopt.LAMB(0.1), model, loss)
    layout = eqopt.trace_layout(loss, model, IDS)
    opt = eqopt.WithLayout(eqopt.Freeze(eqopt.NorMuon(0.1), BLOCKS[1:2]), layout)
    assert_same(opt, model, loss=loss)


def test_mistakes():
    def penalised(model, x, ids):
        return after(model, x, ids) + jnp.sum(model["blocks"].weight ** 2)

    with pytest.raises(ValueError, match="`after` reads `blocks.weight` too"):
        traced(SGD, network(), eqopt.Layerwise(BLOCKS, before, layer, penalised))
    with pytest.raises(TypeError, match="Layerwise"):
        eqopt.make_step(after, SGD, in_backward=True)
    with pytest.raises(ValueError, match="`microbatches`"):
        eqopt.make_step(LOSS, SGD, in_backward=True, microbatches=2)
    for selector in select.matrices, BLOCKS[:2], BLOCKS | select.path("gain"):
        with pytest.raises(ValueError, match="one whole node"):
            eqopt.Layerwise(selector, before, layer, after)(network(), IDS)
    with pytest.raises(ValueError, match=r"`blocks.b` has shape \(2,\)"):
        LOSS({"blocks": {"a": jnp.ones(3), "b": jnp.ones(2)}}, IDS)


SHARES = needs(
    jax, "0.12", "on a CPU, XLA shares a list's gradients between the passes"
)


@pytest.mark.parametrize("is_stacked", [True, pytest.param(False, marks=SHARES)])
def test_no_whole_gradient_is_held(is_stacked):
    def shape(*sizes):
        return jax.ShapeDtypeStruct(sizes, jnp.float32)

    model = {"blocks": shape(12, 256, 256) if is_stacked else [shape(256, 256)] * 12}
    loss = eqopt.Layerwise(
        BLOCKS, lambda _, x: x, lambda w, x, _: jnp.tanh(x @ w), lambda _, x, y: x.sum()
    )
    ordinary, backward = (
        eqopt.step_memory(
            loss, eqopt.Chain(CLIP, ADAM), model, shape(2, 256), in_backward=x
        )
        for x in (False, True)
    )
    assert backward.weights == 12 * 256 * 256 * 4
    assert 0 <= backward.state - 2 * backward.weights < 100
    assert ordinary.temporary > ordinary.weights > 2 * backward.temporary
