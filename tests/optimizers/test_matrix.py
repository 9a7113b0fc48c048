"""What all matrix optimizers share: views, the fallback, stacking and devices."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import eqopt
from eqopt import Muon, View, select
from tests.catalog.matrix import OPTIMIZERS
from tests.helpers import assert_close, f32, problem, random_like, run

KEY = jax.random.key(0)
EVERY = pytest.mark.parametrize("name", OPTIMIZERS)


def stack(n, *sizes):
    layer = eqx.filter_vmap(lambda key: eqx.nn.Linear(*sizes, key=key))
    return layer(jax.random.split(KEY, n))


def update(opt, model, grads):
    return opt.update(grads, opt.init(model), model)[0]


def bare(g):
    return update(eqopt.Stacked(Muon(1.0), g.ndim - 2), g, g)


@pytest.mark.parametrize(("n_in", "n_out", "step"), [(2, 8, -2.216), (8, 2, -1.108)])
def test_linear_is_out_by_in(n_in, n_out, step):
    layer = eqx.nn.Linear(n_in, n_out, use_bias=False, key=KEY)
    g = eqx.tree_at(lambda m: m.weight, layer, jnp.eye(n_out, n_in))
    assert_close(update(Muon(1.0), layer, g).weight, step * g.weight, 1e-3)


def test_stacked_weights_are_matrices_and_stacked_biases_are_not():
    layers = stack(3, 2, 2)
    arrays = f32([[[3, 1], [1, 2]]] * 3), f32([[1, -2]] * 3)
    g = jax.tree.unflatten(jax.tree.structure(layers), arrays)
    result = update(Muon(1.0, fallback=eqopt.SGD(1.0)), layers, g)
    assert_close(result.weight, [[[-0.830, 0.143], [0.143, -0.972]]] * 3, 1e-3)
    assert_close(result.bias, -g.bias)


def test_the_rest_of_a_model_goes_to_adamw():
    model = {
        "embed": eqx.nn.Embedding(5, 3, key=KEY),
        "norm": eqx.nn.LayerNorm((2, 3)),
        "head": eqx.nn.Linear(3, 5, key=KEY),
        "scalar": f32(1),
    }
    opt = Muon(0.02, weight_decay=0.1, views={select.path("head"): None})
    grads = [random_like(model, seed) for seed in range(3)]
    expected, _ = run(eqopt.AdamW(0.003, weight_decay=0.0), model, grads)
    assert_close(run(opt, model, grads)[0], expected)


def test_a_convolution_is_flattened():
    conv = eqx.nn.Conv2d(2, 20, 3, key=KEY)
    g = random_like(conv, 0)
    flat = bare(g.weight.reshape(20, 18))
    assert_close(update(Muon(1.0), conv, g).weight, flat.reshape(20, 2, 3, 3), 1e-5)
    assert "matrix of 20x18" in str(eqopt.describe(Muon(1.0), conv))


def test_views_for_flax_fused_qkv_and_experts():
    shapes = {"kernel": (3, 2, 8), "qkv": (12, 4), "experts": (6, 2, 4)}
    w, (g,) = problem(1, shapes)
    views = {
        select.path("kernel"): View(out_axes=-1),
        select.path("qkv"): View(split=3),
        select.path("experts"): View(out_axes=0, in_axes=2),
    }
    expected = {
        "kernel": bare(g["kernel"].reshape(6, 8).T).T.reshape(3, 2, 8),
        "qkv": bare(g["qkv"].reshape(3, 4, 4)).reshape(12, 4),
        "experts": bare(g["experts"].swapaxes(0, 1)).swapaxes(0, 1),
    }
    assert_close(update(Muon(1.0, views=views), w, g), expected, 1e-5)
    assert "3 matrices of 4x4" in str(eqopt.describe(Muon(1.0, views=views), w))


@EVERY
def test_stacked_layers_take_the_steps_of_separate_ones(name, x64):
    def apart(tree):
        return [jax.tree.map(lambda x, i=i: x[i], tree) for i in range(2)]

    layers = stack(2, 3, 4)
    grads = [random_like(layers, seed) for seed in range(6)]
    together, _ = run(OPTIMIZERS[name], layers, grads)
    separate, _ = run(OPTIMIZERS[name], apart(layers), map(apart, grads))
    assert_close(apart(together), separate, 1e-9)


@EVERY
def test_degenerate_gradients_stay_finite(name):
    w = jnp.ones((2, 3, 4)), {"kernel": jnp.ones((4, 1))}
    zero_and_rank_one = jnp.stack([jnp.zeros((3, 4)), jnp.ones((3, 4))])
    opt = eqopt.Stacked(OPTIMIZERS[name], select.path("0"))
    result = run(opt, w, [(zero_and_rank_one, {"kernel": f32([[1, -2, 3, 4]]).T})] * 6)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))
    assert (result[0][1]["kernel"] != 1).all()


@pytest.mark.parametrize(
    ("cls", "field"),
    [(eqopt.SOAP, "bases"), (eqopt.KLShampoo, "bases"), (eqopt.Shampoo, "roots")],
)
def test_a_refresh_waits_its_turn_and_a_failed_one_is_dropped(cls, field):
    opt, (w, grads) = cls(0.1, precondition_every=3), problem(9, {"w": (3, 3)})
    states = [opt.init(w)]
    for g in grads:
        states.append(opt.step(g, w, states[-1])[1])
    kept = [getattr(state, field) for state in states]
    changes = [t for t in range(2, 10) if not eqx.tree_equal(kept[t], kept[t - 1])]
    assert np.diff(changes).tolist() in ([3], [3, 3])

    t = changes[0]
    broken = jax.tree.map(lambda x: x * jnp.nan, states[t - 1].factors)
    state = eqx.tree_at(lambda s: s.factors, states[t - 1], broken)
    assert eqx.tree_equal(getattr(opt.step(grads[0], w, state)[1], field), kept[t - 1])

    text = jax.jit(lambda *args: opt.step(*args)).lower(w, w, state).compile().as_text()
    assert "conditional(" in text and "lapack" not in text[text.index("ENTRY") :]


@pytest.mark.parametrize(
    "cls", [eqopt.SOAP, eqopt.KLShampoo, eqopt.KLSOAP, eqopt.Shampoo, eqopt.Kron]
)
def test_a_long_axis_gets_no_square_factor(cls):
    table = eqopt.describe(cls(0.1), jax.ShapeDtypeStruct((200_000, 1024), "float32"))
    assert table.state_bytes < 7 * table.weight_bytes


def test_hyperball_keeps_norms_and_lets_a_zero_matrix_move():
    w, grads = problem(5, {"w": (4, 3), "zero": (4, 3)})
    w["zero"] *= 0
    new, _ = run(eqopt.Hyperball(eqopt.SGD(0.1)), w, grads)
    assert_close(jnp.linalg.norm(new["w"]), np.linalg.norm(w["w"]))
    assert_close(new["zero"], -0.1 * sum(g["zero"] for g in grads))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("mesh", "shape", "count", "spec"),
    [
        ((4,), (8, 64, 64), 1, P("x")),
        ((2, 2), (8, 64, 64), 1, P(None, "x", "y")),
        ((4,), (64, 64), 8, P("x")),
        ((4,), (64, 64), 4, P()),
    ],
)
def test_muon_divides_its_matrices_among_the_devices(kind, mesh, shape, count, spec):
    def compiled(w):
        step = jax.jit(lambda g, w, state: opt.step(g, w, state))
        return step.lower(w, w, opt.init(w)).compile()

    opt = eqopt.Stacked(Muon(0.02), len(shape) - 2)
    w = random_like([jnp.zeros(shape)] * count, 0)
    mesh = jax.make_mesh(mesh, ("x", "y")[: len(mesh)], (kind,) * len(mesh))
    split = jax.device_put(w, NamedSharding(mesh, spec))
    one, four = compiled(w), compiled(split)
    assert four.cost_analysis()["flops"] <= 0.35 * one.cost_analysis()["flops"]
    assert_close(
        four(split, split, opt.init(split))[0], one(w, w, opt.init(w))[0], 1e-5
    )


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Muon(0.1, orthogonalize=eqopt.NewtonSchulz), "pass an instance"),
        (lambda: Muon(0.1, scale="adamw"), "`scale`"),
        (lambda: Muon(0.1, views=View()), "`views` maps selectors"),
        (lambda: Muon(0.1, views={True: View(split=3)}).init(jnp.eye(4)), "3 equal"),
        (lambda: Muon(0.1, views={True: View(2)}).init(jnp.eye(4)), "out of range"),
        (lambda: eqopt.Flatten(Muon(0.1)), "Muon"),
    ],
)
def test_mistakes(build, words):
    with pytest.raises((TypeError, ValueError), match=words):
        build()
