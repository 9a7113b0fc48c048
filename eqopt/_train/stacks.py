"""Reading and writing one layer of stacked arrays, in place."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array

from .._numerics.arrays import placed
from .._numerics.memory import is_on_host
from .._typing import PyTree


def layer_of(stacks: PyTree, number: Any, depth: int) -> PyTree:
    """One layer's share of each first axis, which stays an axis."""

    def read(x: Array) -> Array:
        size = len(x) // depth
        return lax.dynamic_slice_in_dim(x, number * size, size)

    return jax.tree.map(read, stacks)


def copied_out(stacks: PyTree, number: Array, depth: int) -> PyTree:
    """`layer_of`, read in full and by itself, so that no stack is copied or widened."""

    def read(stacks: PyTree) -> PyTree:
        return lax.optimization_barrier(layer_of(stacks, number, depth))

    def branch(stacks: PyTree) -> PyTree:
        # An older XLA drops a CPU's barriers too early, but keeps a switch.
        def never(stacks: PyTree) -> PyTree:
            return jax.tree.map(jnp.zeros_like, read(stacks))

        return lax.switch(-number, [read, never, never], stacks)

    if jax.__version_info__ >= (0, 12) or any(map(is_on_host, jax.tree.leaves(stacks))):
        return read(stacks)
    return lax.platform_dependent(stacks, cpu=branch, default=read)


def with_layer(stacks: PyTree, layer: PyTree, number: Any) -> PyTree:
    """The inverse of `layer_of`."""

    def write(x: Array, new: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, placed(new, x), number * len(new), 0)

    return jax.tree.map(write, stacks, layer)


def along_layers(stacks: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """`stacks` with no explicit mesh axis on the layers, and the way back.

    A matrix optimizer and `ShardState` may give each device some layers of a state.
    That split moves to another axis, so that all devices work on every layer.
    """

    def moved(x: Array) -> Array:
        sharding = jax.typeof(x).sharding
        first, *spec = sharding.spec or [None]
        if first is None:
            return x
        ways = len(x) // sharding.shard_shape(x.shape)[0]
        sizes = enumerate(x.shape[1:])
        for i in [i for i, n in sizes if spec[i] is None and n % ways == 0][:1]:
            spec[i] = first
        return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec(None, *spec)))

    return jax.tree.map(moved, stacks), lambda new: jax.tree.map(placed, new, stacks)
