"""Mapping over nested containers."""

import copy
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from .._typing import checked


@checked
def nested_map(f: Callable[[Any], Any], obj: Any) -> Any:
    """Apply `f` to each item in nested dicts, lists, tuples, named tuples and Modules.

    Unlike with `jax.tree.map`, a dict keeps its order and may have keys that cannot be
    sorted, and a Module's leaves that are neither arrays nor numbers, such as an
    activation function, come back as they were. `None` stays `None`.

    Args:
        f: Called with one item at a time.
        obj: A container, or a single item.

    Examples:
        >>> from eqopt.tree import nested_map
        >>> nested_map(len, {"b": ["x", ("yy", None)], "a": "zzz"})
        {'b': [1, (2, None)], 'a': 3}
    """

    def visit(x: Any) -> Any:
        if isinstance(x, eqx.Module):
            return jax.tree.map(lambda y: f(y) if eqx.is_array_like(y) else y, x)
        if isinstance(x, dict):
            result = copy.copy(x)  # keeps the subclass, and a defaultdict's factory
            for key, value in x.items():
                result[key] = walk(value)
            return result
        return f(x)

    def walk(x: Any) -> Any:
        return jax.tree.map(
            visit, x, is_leaf=lambda y: isinstance(y, dict | eqx.Module)
        )

    return walk(obj)
