"""Stepping only those rows of a table that a batch looks up."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from .._model.masks import AbstractSelector, as_mask, chosen
from .._numerics.trees import leaves, quoted
from .._typing import KeyPath, PyTree

Rows: TypeAlias = Mapping[AbstractSelector, Callable[..., Any]]
"""For each selector of tables, a function from the loss's arguments to their ids."""
RowPairs: TypeAlias = tuple[tuple[AbstractSelector, Callable[..., Any]], ...]


def as_pairs(rows: Rows | RowPairs | None) -> RowPairs:
    pairs = rows.items() if isinstance(rows, Mapping) else rows or ()
    return tuple((as_mask(selector), ids) for selector, ids in pairs)


def row_ids(
    rows: RowPairs, model: PyTree, moving: Container[KeyPath], args: tuple[Any, ...]
) -> dict[KeyPath, Int[Array, " n"]]:
    """Each table's distinct ids, sorted, and padded with its number of rows."""
    weights, given = leaves(model), defaultdict(list)
    for selector, function in rows:
        paths, found = chosen(selector, model), function(*args)
        if not paths or not all(weights[path].ndim for path in paths):
            raise ValueError(
                f"`rows` has {selector}, which must pick tables: arrays with a row for "
                "each id."
            )
        arrays = [jnp.asarray(x) for x in jax.tree.leaves(found)]
        if not arrays or not all(jnp.issubdtype(x.dtype, jnp.integer) for x in arrays):
            got = " and ".join(sorted({str(x.dtype) for x in arrays})) or "nothing"
            raise TypeError(
                f"`rows` must give integer ids for {quoted(min(paths, key=quoted))}, "
                f"but gave {got}."
            )
        for path in (path for path in paths if path in moving):
            given[path] += arrays

    def distinct(arrays: list[Array], size: int) -> Array:
        ids = jnp.concatenate([unsharded(x).ravel().astype(jnp.int32) for x in arrays])
        ids = jnp.where(ids < 0, ids + size, ids)  # as indexing reads them
        ids = jnp.where((ids < 0) | (ids > size), size, ids)
        return jnp.unique(ids, size=max(min(len(ids), size), 1), fill_value=size)

    return {p: distinct(given[p], len(w)) for p, w in weights.items() if p in given}


def unsharded(x: Array) -> Array:
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec()))


def gathered(tree: PyTree, ids: Array) -> PyTree:
    """The rows `ids` of each array, with zeros for the padding."""

    def read(x: Array) -> Array:
        sharding = jax.typeof(x).sharding
        spec = PartitionSpec(None, *sharding.spec[1:])
        out = sharding.update(spec=spec) if any(sharding.spec) else None
        return x.at[ids].get(mode="fill", fill_value=0, out_sharding=out)

    # Read now, or XLA copies a table so as to read it after it has been written.
    return lax.optimization_barrier(jax.tree.map(read, tree))


def scattered(tree: PyTree, rows: PyTree, ids: Array) -> PyTree:
    """`tree` with `rows` at `ids`."""

    def write(x: Array, new: Array) -> Array:
        sharding = jax.typeof(x).sharding
        out = sharding if any(sharding.spec) else None
        return x.at[ids].set(new, mode="drop", out_sharding=out)

    return jax.tree.map(write, tree, lax.optimization_barrier(rows))
