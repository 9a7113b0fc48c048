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

_GENERATOR = "threefry2x32"


def key_data(seed: Seed) -> KeyData:
    """What a state keeps of a seed or a key: two words, whatever the generator."""
    if isinstance(seed, int) or jnp.issubdtype(seed.dtype, jnp.signedinteger):
        seed = jax.random.key(seed, impl=_GENERATOR)
    data = jax.random.key_data(seed)
    # A copy, or donating the state would delete the caller's key.
    return jnp.copy(data) if data.shape == (2,) else jax.random.bits(seed, (2,), "u4")


def as_key(data: KeyData) -> PRNGKeyArray:
    return jax.random.wrap_key_data(data, impl=_GENERATOR)


def split_key(key: Array | None, n: int) -> list[Array | None]:
    return [None] * n if key is None else list(jax.random.split(key, n))


def standard_normal(key: PRNGKeyArray, like: Array) -> Array:
    """Noise for `like`, with a variance of 1 in each part of a complex number."""
    noise = placed(jax.random.normal(key, like.shape, like.dtype), like)
    return noise * 2**0.5 if jnp.iscomplexobj(like) else noise


def draw(
    sample: Callable[[Array, Array], Array], key: KeyData, tree: PyTree
) -> tuple[PyTree, KeyData]:
    """`sample(key, leaf)` for each leaf, lying where it does, and the next key."""
    arrays, structure = jax.tree.flatten(tree)
    kept, used = jax.random.split(as_key(key))
    pairs = zip(jax.random.split(used, len(arrays)), arrays, strict=True)
    samples = structure.unflatten(placed(sample(k, x), x) for k, x in pairs)
    return samples, jax.random.key_data(kept)
