"""Making sure that no two stages draw the same random numbers.

Stages that are given no key all start from a seed of 0, and nested wrappers get the
same key from `init`. A stage that keeps a key in its state is told apart here, once.
One that keeps none folds in its number among the stages, at each step.
"""

from typing import Any

import jax
import jax.numpy as jnp

from .._numerics.arrays import checksum
from .._numerics.random import KeyData, as_key
from .._numerics.trees import nodes, trainable
from .._typing import OptState, PyTree
from .state import AbstractCountedState, Role, fields_of
from .traits import within


def _counted(state: OptState) -> list[AbstractCountedState]:
    return [x for x in nodes(state).values() if isinstance(x, AbstractCountedState)]


def stage_numbers(state: OptState) -> dict[int, int]:
    """The number of each stage that counts its steps, by the `id` of that count."""
    return {id(x.count): n for n, x in enumerate(_counted(state))}


def _folded(key: KeyData, number: Any) -> KeyData:
    return jax.random.key_data(jax.random.fold_in(as_key(key), number))


def independent_keys(
    optimizer: Any, state: OptState, model: PyTree, has_key: bool
) -> OptState:
    """A fresh state, in which a key that an earlier stage has too is replaced."""
    keys = [
        x
        for stage in _counted(state)
        for x in fields_of(stage, Role.KEY).values()
        if isinstance(x, jax.Array) and (x.shape, x.dtype) == ((2,), jnp.uint32)
    ]
    # Markov chains that share their noise merge, so each start gets its own.
    is_chain = not has_key and any(x.samples for x in within(optimizer))
    start, new = checksum(trainable(model)) if is_chain else None, {}
    for n, key in enumerate(keys):
        own = key
        if n:
            is_taken = (jnp.stack(keys[:n]) == key).all(1).any()
            own = jnp.where(is_taken, _folded(key, n), key)
        new[id(key)] = own if start is None else _folded(own, start)
    return jax.tree.map(lambda x: new.get(id(x), x), state) if keys else state
