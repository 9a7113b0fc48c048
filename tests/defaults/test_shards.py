"""Inside `shard_map`, a step is the one outside or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import eqopt
from eqopt import SGD, Chain, select
from tests.helpers import assert_close

W, G = np.random.default_rng(0).normal(size=(2, 8, 4)).astype("float32")
CLIPPED = Chain(eqopt.ClipByGlobalNorm(1.0), SGD(0.1))


def stepped(opt):
    opt = eqopt.extend.as_optimizer(opt)
    return lambda w, g: opt.step({"w": g}, {"w": w}, opt.init({"w": w}))[0]["w"]


def mapped(fn, spec, **options):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    return jax.jit(
        jax.shard_map(fn, mesh=mesh, in_specs=(spec, P("x")), out_specs=spec, **options)
    )


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.Muon(0.1),
        eqopt.LAMB(0.1),
        eqopt.SGLD(0.1),
        CLIPPED,
        eqopt.ApplyIfFinite(SGD(0.1)),
        optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1)),
        eqopt.Freeze(SGD(0.1), select.path("w")[:1]),
    ],
)
def test_what_needs_a_whole_weight_is_refused(opt):
    with pytest.raises(ValueError, match="`w` differs between the shards.*PerShard"):
        mapped(stepped(opt), P("x"))(W, G)


@pytest.mark.usefixtures("usual_promotion")
@pytest.mark.parametrize(
    "opt", [eqopt.EMA(Chain(eqopt.Clip(1.0), eqopt.AdamW(0.1))), optax.adamw(0.1)]
)
def test_an_elementwise_step_is_as_outside(opt):
    assert_close(mapped(stepped(opt), P("x"))(W, G), stepped(opt)(W, G))


@pytest.mark.parametrize("opt", [CLIPPED, eqopt.ApplyIfFinite(eqopt.LAMB(0.1))])
def test_each_shard_may_be_a_model(opt):
    expected = np.concatenate(
        [stepped(opt)(W[i : i + 4], G[i : i + 4]) for i in (0, 4)]
    )
    assert_close(mapped(stepped(eqopt.PerShard(opt)), P("x"))(W, G), expected)


def test_without_a_record_of_the_axes_the_shards_are_compared():
    with pytest.raises(Exception, match="a weight differs between the shards"):
        mapped(stepped(CLIPPED), P("x"), check_vma=False)(W, G).block_until_ready()


@pytest.mark.parametrize("check_vma", [True, False])
def test_data_parallelism_needs_no_wrapper(check_vma):
    def step(w, g):
        return stepped(CLIPPED)(w, jax.lax.pmean(g, "x"))

    assert_close(
        mapped(step, P(), check_vma=check_vma)(W[:4], G),
        stepped(CLIPPED)(W[:4], (G[:4] + G[4:]) / 2),
    )


def test_a_chain_in_each_shard_has_its_own_noise():
    found = mapped(stepped(eqopt.PerShard(eqopt.SGLD(0.1))), P("x"))(0 * W, 0 * G)
    assert (found[:4] != found[4:]).all()


@pytest.mark.parametrize(
    "inner",
    [
        eqopt.SAM(SGD(0.1)),
        eqopt.Freeze(eqopt.ScheduleFree(SGD(0.1)), select.path("w")[:1]),
    ],
)
def test_eval_params_gathers_a_sharded_state(inner):
    def evaluated(opt, w):
        w, state = opt.step(w, w, opt.init(w))
        return eqopt.eval_params(opt, state, w)

    expected = evaluated(inner, {"w": jnp.asarray(W)})
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("x",), (AxisType.Explicit,))):
        w = {"w": jax.device_put(W, NamedSharding(mesh, P()))}
        assert_close(evaluated(eqopt.ShardState(inner, "x"), w), expected)
