"""Random trees, drawn from keys that a state keeps as plain integers."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, UInt32

from .._typing import PyTree
from .arrays import placed

Seed: TypeAlias = int | Int[Array, ""] | PRNGKeyArray
KeyData: TypeAlias = UInt32[Array, "2"]


def key_data(seed: Seed) -> KeyData:
    is_number = isinstance(seed, int) or jnp.issubdtype(seed.dtype, jnp.signedinteger)
    # A copy, or donating the state would delete the caller's key.
    return jnp.copy(jax.random.key_data(jax.random.key(seed) if is_number else seed))


def draw(
    sample: Callable[[Array, Array], Array], key: KeyData, tree: PyTree
) -> tuple[PyTree, KeyData]:
    """`sample(key, leaf)` for each leaf, lying where it does, and the next key."""
    arrays, structure = jax.tree.flatten(tree)
    kept, used = jax.random.split(jax.random.wrap_key_data(key))
    pairs = zip(jax.random.split(used, len(arrays)), arrays, strict=True)
    samples = structure.unflatten(placed(sample(k, x), x) for k, x in pairs)
    return samples, jax.random.key_data(kept)
