"""DiLoCo's workers. One worker is replayed beside its reference, and in the grid."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import eqopt
from tests.helpers import assert_close

OPT = eqopt.DiLoCo(eqopt.ApplyIfFinite(eqopt.SGD(0.1, 0.9)), 3, 0.7, 0.5, axis_name="x")


def on_workers(kind):
    """A step for trees that have a leading axis of four workers."""
    mesh = jax.make_mesh((4,), ("x",), (kind,))

    def step(*trees):
        new = OPT.step(*jax.tree.map(lambda x: x[0], trees))
        return jax.tree.map(lambda x: x[None], new)

    step = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=P("x"), out_specs=P("x")))
    return step, lambda tree: jax.device_put(tree, jax.NamedSharding(mesh, P("x")))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_workers_match_numpy_though_one_skips_a_step(kind):
    grads = np.random.default_rng(0).normal(size=(7, 4, 5)).astype("float32")
    grads[2, 1] = np.nan
    step, placed = on_workers(kind)
    w, state = placed((jnp.ones((4, 5)), jax.vmap(OPT.init)(jnp.ones((4, 5)))))
    fast, slow, m, b = np.ones((4, 5)), np.ones(5), 0, 0
    for t, g in enumerate(grads, 1):
        w, state = step(placed(g), w, state)
        m = np.where(np.isnan(g), m, 0.9 * m + g)
        fast = np.where(np.isnan(g), fast, fast - 0.1 * m)
        if t % 3 == 0:
            d = (slow - fast).mean(0)
            b = 0.5 * b + d
            slow = slow - 0.7 * (d + 0.5 * b)
            fast = np.tile(slow, (4, 1))
        assert_close(w, fast, 1e-5)


def test_a_worker_with_an_empty_batch_only_takes_part_in_the_exchange():
    opt = eqopt.DiLoCo(eqopt.SGD(1.0), 1, 1.0, 0.0, axis_name="x")
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    local = eqopt.make_step(lambda w, m: jnp.sum(w * m) / m.sum(), opt, weight=jnp.sum)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def step(*trees):
        return local(*jax.tree.map(lambda x: x[0], trees))[0][None]

    w, masks = jnp.zeros((4, 1)), jnp.ones((4, 2)).at[1].set(0)
    assert_close(step(w, jax.vmap(opt.init)(w), masks), np.full((4, 1), -0.75))


def test_workers_exchange_only_in_the_branch_of_an_outer_step():
    (step, placed), w = on_workers(AxisType.Auto), jnp.ones((4, 5))
    text = step.lower(*placed((w, w, jax.vmap(OPT.init)(w)))).compile().as_text()
    collective = r" (all-reduce|all-gather|all-to-all|collective-permute)[-a-z]*\("
    assert re.findall(collective, text) == ["all-reduce"]
    assert not re.search(collective, text[text.index("\nENTRY") :])


@pytest.mark.parametrize("guard", [eqopt.ApplyIfFinite, eqopt.SkipSpikes])
def test_no_worker_may_skip_an_exchange(guard):
    with pytest.raises(ValueError, match="Put it inside: `DiLoCo"):
        guard(OPT)
