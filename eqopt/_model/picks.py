"""What a mask picks: whole leaves, or parts of them such as layers and rows."""

from collections.abc import Container
from typing import Any, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.trees import ancestor, leaves
from .._typing import KeyPath, PyTree
from .layers import Reading

Paths = frozenset[KeyPath]
Picks: TypeAlias = dict[KeyPath, Any]
"""For each leaf that is picked, `True`, or bools that broadcast against it."""


def overlay(pick: Any, top: Any, x: Any) -> Array:
    """`x` with the elements of `top` where they are picked."""
    # On an explicit mesh `where` wants a condition that is sharded as `x` is.
    return jnp.where(pick | jnp.zeros_like(x, bool), top, x)


def overlaid(picks: Picks, top: PyTree, tree: PyTree) -> PyTree:
    """`tree` with the elements of `top`, or else zeros, where they are picked."""
    given = leaves(top)

    def one(path: KeyPath, x: Any) -> Any:
        if path not in picks:
            return x
        return overlay(picks[path], jnp.asarray(given.get(path, 0), x.dtype), x)

    return jax.tree.map_with_path(one, tree) if picks else tree


def under(roots: Container[KeyPath], reading: Reading) -> Picks:
    return {path: True for path in reading.weights if ancestor(path, roots) is not None}
