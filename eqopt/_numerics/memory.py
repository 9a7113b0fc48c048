"""Arrays that lie in the host's memory, which must be fetched to compute with."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp

from .._typing import PyTree

_HOST, _DEVICE = jax.memory.Space.Host, jax.memory.Space.Device


def is_on_host(x: Any) -> bool:
    if isinstance(x, jax.core.ShapedArray):
        return x.memory_space == _HOST
    is_array = isinstance(x, jax.Array | jax.ShapeDtypeStruct)
    return is_array and jax.typeof(x).memory_space == _HOST


def offloaded(tree: PyTree) -> PyTree:
    """`tree` in the host's memory."""
    return jax.device_put(tree, _HOST)


def fetched(tree: PyTree) -> PyTree:
    """`tree` in device memory."""
    return jax.tree.map(
        lambda x: jax.device_put(x, _DEVICE) if is_on_host(x) else x, tree
    )


def returned(new: PyTree, old: PyTree) -> PyTree:
    """`new`, in the host's memory wherever `old` is."""

    def put(x: Any, like: Any) -> Any:
        return offloaded(x) if is_on_host(like) and not is_on_host(x) else x

    return jax.tree.map(put, new, old)


def copied(x: Any) -> jax.Array:
    """A copy of `x` in the memory that it is in."""
    return returned(jnp.copy(fetched(x)), x)
