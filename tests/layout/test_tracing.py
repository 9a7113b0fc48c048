"""What `trace_layout` makes of each way to use a weight. Nothing here is compiled."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import eqopt
from eqopt import select
from tests.layout.networks import KEY

pytestmark = pytest.mark.usefixtures("usual_promotion")


def abstract(*shape, dtype="float32", **options):
    return jax.ShapeDtypeStruct(shape, dtype, **options)


def readings(loss, model, *args):
    lines = str(eqopt.trace_layout(loss, model, *args)).splitlines()
    return {x.split()[0]: x.rpartition("  ")[2].partition(",")[0] for x in lines}


def read(use, **shapes):
    """`use` maps weights, activations of `(5, 4)` and indices to any array."""

    def loss(model, x, ids):
        y = use(**{name: model[name] for name in shapes}, x=x @ model["in"], ids=ids)
        return jnp.resize(y, (5, 4)) @ model["out"]

    model = {name: abstract(*shape) for name, shape in shapes.items()}
    model |= {"in": abstract(2, 4), "out": abstract(4, 2)}
    found = readings(loss, model, abstract(5, 2), abstract(5, dtype="int32"))
    assert (found.pop("in"), found.pop("out")) == ("matrix of 4x2", "head of 2x4")
    return found


@jax.custom_vjp
def custom(x, w):
    return x @ w


custom.defvjp(lambda x, w: (x @ w, None), lambda _, g: (None, None))


def scanned(x, w):
    return lax.scan(lambda x, w: (x + (x @ w)[:, :4], None), x, w)[0]


def in_blocks(x, w):
    return lax.scan(lambda x, w: (scanned(x, w), None), x, w.reshape(2, 3, 4, 6))[0]


def cond_for_each(x, w):
    return jax.vmap(
        lambda x: lax.cond(x[0] > 0, jnp.dot, lambda *_: jnp.ones(6), x, w)
    )(x)


MATRIX = "matrix of 6x4"
USES = {
    "in, out": ((4, 6), lambda w, x, ids: x @ w, MATRIX),
    "out, in": ((6, 4), lambda w, x, ids: jax.vmap(lambda x: w @ x)(x), MATRIX),
    "cast": ((6, 4), lambda w, x, ids: x @ w.astype("bfloat16").T, MATRIX),
    "masked": ((4, 6), lambda w, x, ids: x @ (w * np.tri(4, 6)), MATRIX),
    "normed": ((4, 6), lambda w, x, ids: x @ (w / w.std(0, keepdims=True)), MATRIX),
    "decayed": ((4, 6), lambda w, x, ids: x @ w + jnp.vdot(w, w) + w.sum(), MATRIX),
    "heads": ((4, 2, 3), lambda w, x, ids: jnp.einsum("td,dhk->thk", x, w), MATRIX),
    "joined": ((2, 2, 6), lambda w, x, ids: x @ w.reshape(4, 6), MATRIX),
    "parted": (
        (4, 6),
        lambda w, x, ids: jnp.tensordot(x, w.reshape(4, 2, 3), 1),
        MATRIX,
    ),
    "split": ((4, 6), lambda w, x, ids: sum(x @ p for p in jnp.split(w, 3, 1)), MATRIX),
    "permuted": ((4, 6), lambda w, x, ids: x @ w[:, np.arange(6)[::-1]], MATRIX),
    "repeated": (
        (4, 6),
        lambda w, x, ids: x @ jnp.tile(w.repeat(2, 1), (1, 2)),
        MATRIX,
    ),
    "jit": ((4, 6), lambda w, x, ids: jax.checkpoint(jax.jit(jnp.dot))(x, w), MATRIX),
    "custom": ((4, 6), lambda w, x, ids: custom(x, w), MATRIX),
    "cond": ((4, 6), lambda w, x, ids: cond_for_each(x, w), MATRIX),
    "grad": (
        (4, 6),
        lambda w, x, ids: jax.grad(lambda x: jnp.sin(x @ w).sum())(x),
        MATRIX,
    ),
    "scan": ((3, 4, 6), lambda w, x, ids: scanned(x, w), "3 matrices of 6x4"),
    "last": ((6, 4, 3), lambda w, x, ids: scanned(x, w.T), "3 matrices of 6x4"),
    "two scans": ((6, 4, 6), lambda w, x, ids: in_blocks(x, w), "6 matrices of 6x4"),
    "loop": ((3, 4, 6), lambda w, x, ids: sum(x @ p for p in w), "3 matrices of 6x4"),
    "while": (
        (3, 4, 6),
        lambda w, x, ids: lax.fori_loop(0, ids[0], lambda i, x: (x @ w[i])[:, :4], x),
        "3 matrices of 6x4",
    ),
    "chunks": (
        (6, 4),
        lambda w, x, ids: lax.map(lambda w: x @ w.T, w.reshape(2, 3, 4)),
        MATRIX,
    ),
    "ragged": (
        (3, 4, 6),
        lambda w, x, ids: lax.ragged_dot(x, w, ids[:3]),
        "3 matrices of 6x4",
    ),
    "routed": (
        (3, 4, 6),
        lambda w, x, ids: jnp.einsum("td,tdf->tf", x, w[ids]),
        "3 matrices of 6x4",
    ),
    "table": ((9, 4), lambda w, x, ids: x + w[ids], "embedding of 9x4"),
    "tied": ((9, 4), lambda w, x, ids: (x + w[ids]) @ w.T, "embedding of 9x4"),
    "one row": ((9, 4), lambda w, x, ids: x + w[ids[0]][None], "embedding of 9x4"),
    "positions": ((9, 4), lambda w, x, ids: x + w[:5], "vector of 36"),
    "token": ((1, 4), lambda w, x, ids: jnp.concatenate([w, x]), "vector of 4"),
    "numbers": ((3,), lambda w, x, ids: w[0] * x + w[1], "vector of 3"),
    "flat": ((24,), lambda w, x, ids: x @ w.reshape(4, 6), "vector of 24"),
    "both ways": ((4, 6), lambda w, x, ids: x @ w @ w.T, "unknown"),
    "shuffled": ((6, 4), lambda w, x, ids: x @ w.reshape(4, 6), "unknown"),
    "solved": ((4, 4), lambda w, x, ids: jnp.linalg.solve(w, x.T), "unknown"),
}


@pytest.mark.parametrize("name", USES)
def test_one_weight(name):
    shape, use, expected = USES[name]
    assert read(use, w=shape) == {"w": expected}


def test_lora_factors_are_read_in_their_order():
    expected = {"w": MATRIX, "a": "matrix of 2x4", "b": "matrix of 6x2"}
    for use in (
        lambda w, a, b, x, ids: x @ (w + 0.5 * a @ b),
        lambda w, a, b, x, ids: x @ w + x @ a @ b,
    ):
        assert read(use, w=(4, 6), a=(4, 2), b=(2, 6)) == expected


def test_weights_that_are_joined_as_the_loss_runs():
    for use in (
        lambda a, b, x, ids: x @ jnp.concatenate([a, b], 1),
        lambda a, b, x, ids: jnp.einsum("td,edf->tef", x, jnp.stack([a, b])),
        lambda a, b, x, ids: scanned(x, jnp.stack([a, b])),
    ):
        assert read(use, a=(4, 6), b=(4, 6)) == {"a": MATRIX, "b": MATRIX}


def test_the_biases_of_indexed_experts_are_stacked_and_no_table():
    def use(w, b, x, ids):
        return lax.ragged_dot(x, w, ids[:3]) + b[ids]

    assert read(use, w=(3, 4, 6), b=(3, 6))["b"] == "3 vectors of 6"


def top_two(logits):
    values, chosen = lax.top_k(logits, 2)
    return (jax.nn.one_hot(chosen, 3) * jax.nn.softmax(values)[..., None]).sum(1)


GATES = {"softmax": jax.nn.softmax, "sigmoid": jax.nn.sigmoid, "top two": top_two}
MIXTURES = {
    "weighted first": lambda g, h, v: jnp.einsum("tef,efd->td", h * g[..., None], v),
    "one einsum": lambda g, h, v: jnp.einsum("te,tef,efd->td", g, h, v),
    "flattened": lambda g, h, v: (h * g[..., None]).reshape(5, 18) @ v.reshape(18, 4),
    "weighted last": lambda g, h, v: jnp.einsum(
        "te,ted", g, jnp.einsum("tef,efd->ted", h, v)
    ),
}


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("mixture", MIXTURES)
def test_experts_are_stacked_wherever_they_are_summed(mixture, gate):
    def use(router, up, b, down, x, ids):
        h = jax.nn.gelu(jnp.einsum("td,edf->tef", x, up) + b)
        return MIXTURES[mixture](GATES[gate](x @ router), h, down)

    assert read(use, router=(4, 3), up=(3, 4, 6), b=(3, 6), down=(3, 6, 4)) == {
        "router": "matrix of 3x4",
        "up": "3 matrices of 6x4",
        "b": "3 vectors of 6",
        "down": "3 matrices of 4x6",
    }


@pytest.mark.parametrize("gate", GATES)
def test_linear_experts(gate):
    def after(router, w, x, ids):
        y = jnp.einsum("td,edf->tef", x, w)
        return jnp.einsum("te,tef->tf", GATES[gate](x @ router), y)

    def before(router, w, x, ids):
        pairs = GATES[gate](x @ router)[:, :, None] * x[:, None]
        return jnp.einsum("ted,edf->tf", pairs, w)

    def at_once(router, w, x, ids):
        return jnp.einsum("te,td,edf->tf", GATES[gate](x @ router), x, w)

    stack = "3 matrices of 6x4"
    bilinear = stack if gate == "softmax" else "unknown"
    for use, expected in (after, stack), (before, bilinear), (at_once, bilinear):
        assert read(use, router=(4, 3), w=(3, 4, 6))["w"] == expected


@pytest.mark.parametrize("shared_keys", [False, True])
def test_gated_normed_and_rotated_heads_are_no_experts(shared_keys):
    def use(q, k, gate, o, x, ids):
        q, k = (jnp.einsum("td,dhk->thk", x, w) for w in (q, k))
        q = jax.nn.standardize(q) * jnp.ones((5, 1, 2))
        y = jax.nn.dot_product_attention(q, k, k) * jax.nn.softmax(x @ gate)[..., None]
        return jnp.einsum("thk,hkd->td", y, o)

    k = 4, 1 if shared_keys else 3, 2
    found = read(use, q=(4, 3, 2), k=k, gate=(4, 3), o=(3, 2, 4))
    assert (found["q"], found["o"]) == (MATRIX, "matrix of 4x6")


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("heads", [1, 2])
def test_learned_queries_are_the_input_of_their_projection(n, heads):
    def use(queries, q, k, o, x, ids):
        q, k = (y.reshape(len(y), heads, -1) for y in (queries @ q, x @ k))
        return jax.nn.dot_product_attention(q, k, k).reshape(n, 6) @ o

    found = read(use, queries=(n, 4), q=(4, 6), k=(4, 6), o=(6, 4))
    assert (found["queries"], found["q"]) == (f"vector of {4 * n}", MATRIX)


def test_an_ensemble_that_shares_its_input():
    def member(w, x):
        y = lax.conv(x, w["a"], (1,), "SAME") + w["b"][None, :, None]
        return lax.conv(jnp.tanh(y), w["c"], (1,), "SAME").mean(2) @ w["d"]

    shapes = {"a": (4, 2, 3), "b": (4,), "c": (6, 4, 3), "d": (6, 1)}
    model = {name: abstract(7, *shape) for name, shape in shapes.items()}
    assert readings(jax.vmap(member, (0, None)), model, abstract(5, 2, 8)) == {
        "a": "7 matrices of 4x6",
        "b": "7 vectors of 4",
        "c": "7 matrices of 6x12",
        "d": "7 heads of 1x6",
    }


def test_a_layers_class_says_more_than_a_slice_and_less_than_a_product():
    def loss(m, ids):
        x = m["tied"].weight[ids] + m["positions"].weight[:3]
        return jax.vmap(m["tied"])(x @ m["backwards"].weight)

    model = {
        "tied": eqx.nn.Linear(4, 9, False, key=KEY),
        "positions": eqx.nn.Embedding(5, 4, key=KEY),
        "backwards": eqx.nn.Linear(4, 4, False, key=KEY),
        "spare": jnp.ones((2, 3, 4)),
    }
    assert str(eqopt.trace_layout(loss, model, np.arange(3))).splitlines() == [
        "backwards.weight  (4, 4)     matrix of 4x4, from the trace",
        "positions.weight  (5, 4)     embedding of 5x4, from its layer",
        "spare             (2, 3, 4)  vector of 24, unused by the loss",
        "tied.weight       (9, 4)     embedding of 9x4, from the trace",
    ]


def test_a_model_with_state_and_a_key():
    def build():
        norm = eqx.nn.BatchNorm(4, "batch", mode="batch")
        return {"w": jnp.ones((3, 4)), "norm": norm, "head": jnp.ones((4, 2))}

    def loss(m, x, state, *, key):
        norm = jax.vmap(m["norm"], (0, None), (0, None), axis_name="batch")
        y, state = norm(eqx.nn.Dropout()(x @ m["w"], key=key), state)
        return (y @ m["head"]).sum(), state, y @ m["w"].T @ m["w"][:, :1] * 0

    pair = eqx.nn.make_with_state(build)()
    text = str(eqopt.trace_layout(loss, pair, abstract(5, 3), key=KEY))
    assert "head of 2x4" in text and "vector of 4, from its layer" in text


def test_sharded_weights_and_shard_map():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,))

    @jax.shard_map(in_specs=(P(), P(None, "x"), P("x")), out_specs=P())
    def mlp(x, up, down):
        return lax.psum(x @ up.reshape(4, -1) @ down, "x")

    def loss(w, x):
        return mlp(x, w["up"], w["down"]) @ jax.sharding.reshard(w["head"], P())

    specs = {"up": P(None, "x"), "down": P("x"), "head": P("x")}
    shapes = {"up": (4, 2, 3), "down": (6, 4), "head": (4, 2)}
    model = {
        k: abstract(*shapes[k], sharding=NamedSharding(mesh, specs[k])) for k in specs
    }
    with jax.set_mesh(mesh):
        found = readings(loss, model, abstract(5, 4))
    assert found == {"up": MATRIX, "down": "matrix of 4x6", "head": "head of 2x4"}


def test_the_selectors_and_describe_use_the_trace():
    def loss(w, ids):
        return (w["t"][ids] * w["g"][0]) @ w["w"] @ w["h"]

    shapes = {"t": (9, 4), "g": (2, 5, 4), "w": (4, 6), "h": (6, 2)}
    w = {name: jnp.ones(shape) for name, shape in shapes.items()}
    layout = eqopt.trace_layout(loss, w, np.arange(5))
    kinds = {"t": select.embeddings, "h": select.heads, "htw": select.matrices}
    for names, selector in kinds.items():
        opt = eqopt.WithLayout(eqopt.Freeze(eqopt.SGD(1.0, 0.9), ~selector), layout)
        state = eqx.filter_eval_shape(opt.init, w)
        assert [
            path[-1].key for path, x in jax.tree.leaves_with_path(state) if x.ndim
        ] == [*names]
    assert "Read as head, from the trace: h." in str(eqopt.describe(opt, w))
    assert "Read as unknown, from its shape: g." in str(
        eqopt.describe(eqopt.SGD(1.0), w)
    )
    with pytest.raises(ValueError, match="select.heads needs a trace"):
        select.heads.mask(w)
    with pytest.raises(ValueError, match="not that of this model, which has `x.g`"):
        opt.init({"x": w})
    with pytest.raises(TypeError, match="result of `eqopt.trace_layout"):
        eqopt.WithLayout(eqopt.SGD(1.0), loss)
