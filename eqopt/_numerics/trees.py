"""Trees with holes: `None` stands where a part of a model has nothing."""

import sys
from collections.abc import Callable, Container
from typing import Any

import equinox as eqx
import jax

from .._typing import KeyPath, PyTree


def is_none(x: Any) -> bool:
    return x is None


def trainable(tree: PyTree) -> PyTree:
    """The floating-point arrays, but in a Module of Flax's only its `nnx.Param`s."""
    found = jax.tree.map(lambda x: x if eqx.is_inexact_array(x) else None, tree)
    return without(found, paths) if (paths := nnx_variables(found)) else found


def nnx_variables(tree: PyTree) -> set[KeyPath]:
    """The leaves in NNX Modules that are no `Param`s, such as batch statistics."""
    if (nnx := sys.modules.get("flax.nnx")) is None:  # then there is no such Module
        return set()

    def outermost(tree: PyTree, cls: type) -> list[tuple[KeyPath, Any]]:
        return jax.tree.leaves_with_path(tree, lambda x: isinstance(x, cls))

    return {
        root + field
        for root, module in outermost(tree, nnx.Module)
        if isinstance(module, nnx.Module)
        for field, x in outermost(module, nnx.Param)
        if not isinstance(x, nnx.Param)
    }


def dotted(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def path_names(path: KeyPath) -> tuple[str, ...]:
    return tuple(dotted((key,)) for key in path)


def quoted(path: KeyPath) -> str:
    """A path as an error message shows it."""
    return f"`{dotted(path)}`" if path else "the root"


def leaves(tree: PyTree) -> dict[KeyPath, Any]:
    return dict(jax.tree.leaves_with_path(tree))


def nodes(tree: PyTree) -> dict[KeyPath, Any]:
    """Every container, leaf and hole of `tree`, parents first."""
    found = {}

    def visit(path: KeyPath, node: Any) -> bool:
        found[path] = node
        return False

    jax.tree.flatten_with_path(tree, visit, is_leaf_takes_path=True)
    return found


def ancestor(path: KeyPath, among: Container[KeyPath]) -> KeyPath | None:
    """The longest prefix of `path` that is in `among`, `path` itself included."""
    prefixes = (path[:n] for n in range(len(path), -1, -1))
    return next((prefix for prefix in prefixes if prefix in among), None)


def only(tree: PyTree, paths: Container[KeyPath]) -> PyTree:
    return jax.tree.map_with_path(lambda p, x: x if p in paths else None, tree)


def without(tree: PyTree, paths: Container[KeyPath]) -> PyTree:
    return jax.tree.map_with_path(lambda p, x: None if p in paths else x, tree)


def each(fn: Callable[..., Any], tree: PyTree, *rest: PyTree) -> PyTree:
    """`jax.tree.map`, whose result is `None` wherever `tree` is `None`.

    Put the gradients first, since they have `None` for each parameter that is not
    updated.
    """
    return jax.tree.map(
        lambda x, *xs: None if x is None else fn(x, *xs), tree, *rest, is_leaf=is_none
    )


def swapped(tree: PyTree, old: Any, new: Any) -> PyTree:
    """`tree` with `new` in place of the very node `old`."""
    return jax.tree.map(
        lambda x: new if x is old else x, tree, is_leaf=lambda x: x is old
    )


def unzip(pairs: PyTree, like: PyTree, n: int = 2) -> tuple[PyTree, ...]:
    """Turn a tree shaped as `like`, with an `n`-tuple for each leaf, into `n` trees."""
    return tuple(each(lambda _, xs, i=i: xs[i], like, pairs) for i in range(n))
