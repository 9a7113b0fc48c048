import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import eqopt
from tests.helpers import assert_close, problem, run

SHAPES = {"w": (8, 4), "wide": (3, 8), "odd": (3,)}


def replicated(tree, kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    return mesh, jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("inner", "moment"),
    [
        (eqopt.AdamW(0.1), lambda state: state.nu),
        (eqopt.MultiSteps(eqopt.AdamW(0.1), 2), lambda state: state.acc_grads),
        (eqopt.Muon(0.1), lambda state: state.mu),
    ],
)
def test_a_device_holds_a_quarter_of_the_state(kind, inner, moment):
    w, grads = problem(4, SHAPES)
    expected, _ = run(inner, w, grads)
    opt = eqopt.ShardState(inner, "data")
    mesh, (w, grads) = replicated((w, grads), kind)
    with jax.set_mesh(mesh):
        step = jax.jit(lambda g, w, state: opt.step(g, w, state))
        states = [jax.jit(lambda w: opt.init(w))(w), opt.init(w)]
        for g in grads:
            w, state = step(g, w, states[-1])
            states.append(state)
    for state in states:
        for name in "w", "wide":
            x = moment(state)[name]
            assert x.addressable_shards[0].data.size == x.size // 4
    assert all(x.is_fully_replicated for x in w.values())
    assert_close(w, expected, 1e-5)


def test_without_a_mesh_it_keeps_the_contract():
    opt = eqopt.ShardState(eqopt.SGD(0.1, 0.9), "data")
    eqopt.testing.check_optimizer(opt, points=[i for i in range(1, 14) if i != 8])


def test_an_unknown_axis_is_an_error():
    _, w = replicated(jnp.ones(4), AxisType.Auto)
    with pytest.raises(ValueError, match="'batch'.*'data'"):
        eqopt.ShardState(eqopt.Adam(0.1), "batch").init(w)


def test_the_weights_stay_whole_through_a_compiled_loop():
    _, w = replicated(jnp.ones((8, 4)), AxisType.Auto)
    opt = eqopt.ShardState(eqopt.AdamW(0.1), "data")
    w, state, _ = eqopt.run(lambda w: jnp.sum(w**2), w, opt, steps=3)
    assert w.is_fully_replicated and not state.mu.is_fully_replicated
