"""`step_memory` counts one device's bytes, from shapes or from arrays."""

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import eqopt

ADAM, SIZE = eqopt.Adam(0.1), 4 * 1000 * 1000


def loss(w, *, key):
    return jnp.sum(w**2) * jax.random.uniform(key)


def measured(opt, sharding=None):
    w = jax.ShapeDtypeStruct((1000, 1000), jnp.float32, sharding=sharding)
    return eqopt.step_memory(loss, opt, w, key=jax.random.key(0))


def test_weights_and_state():
    memory = measured(ADAM)
    assert (memory.weights, memory.state) == (SIZE, 2 * SIZE + 4)
    assert 0 < memory.temporary == memory.peak - 3 * SIZE - 4
    assert "weights 4.00 MB, state 8.00 MB" in str(memory)


def test_a_device_holds_its_shard():
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    memory = measured(ADAM, NamedSharding(mesh, PartitionSpec("x")))
    assert (memory.weights, memory.state) == (SIZE / 4, SIZE / 2 + 4)


def test_an_offloaded_state_is_not_on_the_device():
    memory = measured(eqopt.Offload(ADAM))
    assert memory.state == 4 and memory.temporary > 0
