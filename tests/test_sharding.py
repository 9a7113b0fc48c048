"""Beyond the contract's point 8, which runs on every optimizer."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import eqopt
from tests.helpers import assert_close, problem, run

KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
MESHES = pytest.mark.parametrize(
    ("shape", "spec"), [((4,), P("x")), ((2, 2), P("x", "y"))]
)
RECIPE = eqopt.ApplyIfFinite(
    eqopt.MultiSteps(eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.AdamW(0.1)), 2)
)


def mesh_of(shape, kind):
    return jax.make_mesh(shape, ("x", "y")[: len(shape)], (kind,) * len(shape))


def collectives(opt, w):
    step = jax.jit(lambda g, w, state: opt.step(g, w, state))
    text = step.lower(w, w, opt.init(w)).compile().as_text()
    names = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    return re.findall(rf"= (.*?) ({names})[-a-z]*\(", text)


@KINDS
@MESHES
def test_only_scalars_cross_devices(kind, shape, spec):
    w = jax.device_put(jnp.ones((8, 8)), NamedSharding(mesh_of(shape, kind), spec))
    assert collectives(eqopt.AdamW(0.1), w) == []
    found = collectives(RECIPE, w)
    assert {name for _, name in found} == {"all-reduce"}
    assert not any(re.search(r"\[\d", result) for result, _ in found)


@KINDS
@MESHES
def test_a_recipe_is_split_evenly_and_compiles_once(kind, shape, spec):
    w, grads = problem(4, {"w": (8, 8)})
    expected, _ = run(RECIPE, w, grads)
    w, grads = jax.device_put((w, grads), NamedSharding(mesh_of(shape, kind), spec))
    first = eqx.filter_jit(RECIPE.init)(w)
    new, last = run(RECIPE, w, grads, first)
    assert_close(new, expected, 1e-5)
    for x, y, z in zip(
        *map(jax.tree.leaves, (first, last, RECIPE.init(w))), strict=True
    ):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)
        assert z.sharding.is_equivalent_to(y.sharding, x.ndim)
        assert x.ndim == 0 or x.addressable_shards[0].data.size == x.size // 4


@pytest.mark.parametrize("compile", [lambda f: f, eqx.filter_jit])
def test_state_follows_weights_to_another_device(compile):
    device = jax.devices()[1]
    state = compile(eqopt.Adam(0.1).init)(jax.device_put(jnp.ones(2), device))
    assert all(x.devices() == {device} for x in jax.tree.leaves(state))


@KINDS
def test_replicated_weights_stay_so_beside_a_split_state(kind):
    mesh, opt = mesh_of((4,), kind), eqopt.Adam(0.1)
    w = jax.device_put(jnp.ones(8), NamedSharding(mesh, P()))
    state = opt.init(jax.device_put(w, NamedSharding(mesh, P("x"))))
    new, state = opt.step(w, w, state)
    assert new.is_fully_replicated and not state.mu.is_fully_replicated
    assert_close(new, [0.9] * 8)


@pytest.mark.parametrize("spec", [P(), P("x")])
@pytest.mark.parametrize(
    "wrap", [lambda opt: opt, lambda opt: eqopt.MultiSteps(opt, 2)]
)
def test_inside_shard_map(spec, wrap):
    opt, mesh = wrap(eqopt.AdamW(0.1)), mesh_of((4,), AxisType.Auto)
    w, grads = problem(2, {"w": (8,)})
    specs = jax.tree.map(lambda x: spec if x.ndim else P(), (grads, w, opt.init(w)))
    sharded = jax.shard_map(
        lambda grads, w, state: run(opt, w, grads, state),
        mesh=mesh,
        in_specs=specs,
        out_specs=specs[1:],
    )
    assert_close(sharded(grads, w, opt.init(w)), run(opt, w, grads))


def test_per_shard_each_shard_clips_alone():
    opt = eqopt.PerShard(eqopt.ClipByGlobalNorm(1.0))
    mesh = mesh_of((4,), AxisType.Auto)

    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def clip(g):
        return opt.update(g, opt.init(g))[0]

    assert_close(clip(jnp.array([0.5, 2.0, -3.0, 0.0])), [0.5, 1, -1, 0])


def test_per_shard_each_shard_skips_alone():
    opt = eqopt.PerShard(eqopt.ApplyIfFinite(eqopt.Adam(1.0)))
    mesh = mesh_of((4,), AxisType.Auto)

    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def step(g):
        return run(opt, jnp.zeros_like(g), [g])[0]

    assert_close(step(jnp.array([1.0, jnp.nan, -3.0, 2.0])), [-1, 0, 1, -1])
