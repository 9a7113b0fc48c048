"""`rows` steps the rows that a batch looks up, and no others."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import eqopt
from eqopt import select

from ..helpers import assert_close, problem

TABLE = select.path("table")
ROWS = {TABLE: lambda ids: ids}
BATCHES = [jnp.array(x) for x in ([1, 4, 1, 7], [4, 4, 0, -1], [7, 2, 1, 1])]
SGD = eqopt.SGD(0.5)


def network():
    return problem(0, {"table": (8, 4), "head": (4,)})[0]


def loss(model, ids, look_up=lambda table, ids: table[ids]):
    return jnp.mean((look_up(model["table"], ids) @ model["head"] - 1) ** 2)


def train(opt, rows, loss=loss, model=None, batches=BATCHES, **options):
    model = network() if model is None else model
    step, state = eqopt.make_step(loss, opt, rows=rows, **options), opt.init(model)
    for ids in batches:
        model, state, _ = step(model, state, ids)
    return model, state


def test_adam_is_sparse_adam():
    """PyTorch's rule, but for where `eps` stands: one count, and moments that wait."""
    table, head = (np.float64(network()[name]) for name in ("table", "head"))
    mu, nu = np.zeros((2, *table.shape))
    for t, ids in enumerate(np.array(BATCHES) % 8, 1):
        grad, rows = np.zeros_like(table), np.unique(ids)
        np.add.at(grad, ids, np.outer(table[ids] @ head - 1, head) / 2)
        mu[rows] = 0.9 * mu[rows] + 0.1 * grad[rows]
        nu[rows] = 0.999 * nu[rows] + 0.001 * grad[rows] ** 2
        table[rows] -= (
            0.1 * mu[rows] / (1 - 0.9**t) / np.sqrt(nu[rows] / (1 - 0.999**t))
        )
    model, state = train(eqopt.Freeze(eqopt.Adam(0.1), ~TABLE), ROWS)
    assert_close([model["table"], state.mu["table"]], [table, mu], 1e-5)


def test_clips_masks_and_factors_count_the_rows():
    """Without momentum or decay, the dense step leaves the other rows alone too."""
    opt = eqopt.Chain(eqopt.ClipByGlobalNorm(0.5), eqopt.Adagrad(0.5))
    opt = eqopt.Multiply(opt, {TABLE: jnp.linspace(0.5, 1, 8)})
    opt = eqopt.ApplyIfFinite(eqopt.Freeze(opt, TABLE[:2]))
    assert_close(train(opt, ROWS, microbatches=2), train(opt, None))


def test_a_guard_sees_only_the_rows_of_the_batch():
    model = network()
    model["table"] = model["table"].at[2].set(jnp.inf)
    new, state = train(eqopt.ApplyIfFinite(SGD), ROWS, model=model)
    assert state.total_notfinite == 1 and not state.last_finite
    assert np.isfinite(new["head"]).all()


def test_narrow_rows_that_are_not_looked_up_keep_their_bits():
    model = jax.tree.map(lambda x: x.astype(jnp.bfloat16), network())
    old = np.array(model["table"])
    opt = eqopt.CompressState(eqopt.AdamW(0.1, weight_decay=1), "int4", min_size=1)
    new, state = train(opt, ROWS, model=model)
    is_used = np.isin(np.arange(8), [0, 1, 2, 4, 7])
    assert ((new["table"] != old).any(1) == is_used).all()
    assert (state.inner_state.nu["table"].codes.any(1) == is_used).all()


LOOKUPS = {
    "take": lambda table, ids: jnp.take(table.astype(jnp.bfloat16), ids, 0).astype(
        "f4"
    ),
    "Embedding": lambda table, ids: jax.vmap(eqx.nn.Embedding(weight=table))(ids % 8),
    "scan": lambda table, ids: lax.map(jax.checkpoint(lambda i: table[i]), ids),
    "cond": lambda table, ids: lax.cond(
        ids[0] > 1, lambda: table[ids], lambda: -table[ids]
    ),
    "constant": lambda table, ids: table[ids] + table[3][None],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_ways_to_look_rows_up(name):
    own = eqx.Partial(loss, look_up=LOOKUPS[name])
    rows = {TABLE: lambda ids: (ids, 3)}
    assert_close(train(SGD, rows, own), train(SGD, None, own))


def test_with_in_backward():
    layerwise = eqopt.Layerwise(
        select.path("head"),
        before=lambda model, ids: model["table"][ids],
        layer=lambda gain, x, ids: jnp.sin(gain * x),
        after=lambda model, x, ids: jnp.sum(x * model["table"][ids[::-1]]),
    )
    opt = eqopt.Chain(eqopt.ClipByGlobalNorm(0.1), SGD)
    found = train(opt, ROWS, layerwise, in_backward=True)
    assert_close(found, train(opt, None, layerwise))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_table_that_is_sharded_by_rows(kind):
    def look_up(table, ids):
        is_explicit = kind is AxisType.Explicit
        return table.at[ids].get(
            out_sharding=PartitionSpec("x") if is_explicit else None
        )

    opt = eqopt.Adam(0.1)
    expected = train(opt, ROWS)
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("x",), (kind,))):
        home = NamedSharding(mesh, PartitionSpec("x"))
        model = jax.device_put(network(), {"table": home, "head": PartitionSpec()})
        own, batches = eqx.Partial(loss, look_up=look_up), jax.device_put(BATCHES, home)
        found = train(opt, ROWS, own, model, batches)
    assert_close(found, expected, 1e-5)
    assert found[1].mu["table"].sharding.is_equivalent_to(home, 2)


def test_nothing_as_large_as_the_table_is_made():
    model = {
        "table": jax.ShapeDtypeStruct((10**6, 4), jnp.float32),
        "head": jnp.ones(4),
    }
    opt = eqopt.ApplyIfFinite(eqopt.Adam(0.1))
    assert eqopt.step_memory(loss, opt, model, BATCHES[0], rows=ROWS).temporary < 10**5


def test_an_id_that_was_not_given_is_an_error():
    model, step = network(), eqopt.make_step(loss, SGD, rows={TABLE: lambda x: x[:2]})
    with pytest.raises(
        (RuntimeError, ValueError), match="`table` .* not among the ids"
    ):
        step(model, SGD.init(model), BATCHES[0])
    model, state, _ = step(model, SGD.init(model), jnp.array([1, 2, 1, 2]))
    with pytest.raises((RuntimeError, ValueError), match="not among the ids"):
        jax.block_until_ready(step(model, state, BATCHES[0]))


@pytest.mark.parametrize(
    ("opt", "rows", "look_up", "message"),
    [
        (SGD, ROWS, lambda t, ids: t[ids] @ t.T @ t, "may only look its rows up"),
        (SGD, ROWS, lambda t, ids: t[ids] + t.sum(), "`reduce_sum`"),
        (SGD, ROWS, lambda t, ids: t[:4], "`slice`"),
        (SGD, {TABLE: lambda ids: ids / 2}, None, "integer ids"),
        (eqopt.LAMB(0.1), ROWS, None, "LAMB reads all rows of `table`"),
        (eqopt.Adafactor(0.1, 2), ROWS, None, "Adafactor reads all rows"),
        (eqopt.EMA(SGD), ROWS, None, "has to visit every row"),
        (eqopt.MultiSteps(SGD, 2), ROWS, None, "MultiSteps has to visit every row"),
        (eqopt.Offload(eqopt.Adam(0.1)), ROWS, None, "Offload moves every row"),
        (eqopt.SGLD(0.1), ROWS, None, "noise"),
    ],
)
def test_refusals(opt, rows, look_up, message):
    own = loss if look_up is None else eqx.Partial(loss, look_up=look_up)
    with pytest.raises((TypeError, ValueError), match=message):
        train(opt, rows, own)
