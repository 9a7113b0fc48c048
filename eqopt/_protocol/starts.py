"""Editing the record of which leaves joined a stage late."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from .._typing import KeyPath, PyTree
from .state import AbstractCountedState


def with_starts(
    tree: PyTree,
    start: Callable[[KeyPath, AbstractCountedState], dict[str, Any] | None],
    root: KeyPath = (),
) -> PyTree:
    """`tree`, with the `start` of each counted state set to `start(path, state)`."""

    def is_inner_state(x: Any) -> bool:
        return x is not tree and isinstance(x, AbstractCountedState)

    def visit(path: KeyPath, x: Any) -> Any:
        return with_starts(x, start, root + path) if is_inner_state(x) else x

    result = jax.tree.map_with_path(visit, tree, is_leaf=is_inner_state)
    if isinstance(tree, AbstractCountedState):
        return dataclasses.replace(result, start=start(root, tree))
    return result
