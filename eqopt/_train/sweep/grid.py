"""From a grid of values to optimizers, in groups that can share one program."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..._fields.printing import source
from ..._optax.bridge import as_optimizer, to_optax
from ..._protocol.optimizer import AbstractOptimizer
from ..._surgery.replace import changed
from ..._typing import PyTree

Grid: TypeAlias = dict[str, list[Any]]


def is_number(x: Any) -> bool:
    return isinstance(x, int | float) and not isinstance(x, bool)


def _unwrapped(x: Any) -> Any:
    return x.item() if eqx.is_array(x) and x.ndim == 0 else x


def as_grid(given: Mapping[str, Any]) -> Grid:
    """With Python numbers in place of arrays, since only those are checked."""
    if not given:
        raise ValueError('`grid` is empty. Try `{"learning_rate": [1e-3, 1e-2, 0.1]}`.')
    grid = {}
    for name, values in given.items():
        values = _unwrapped(np.asarray(values) if eqx.is_array(values) else values)
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise TypeError(
                f"`grid[{name!r}]` must be a list of values to try, but got {values!r}."
            )
        grid[name] = [_unwrapped(x) for x in values]
        if not grid[name]:
            raise ValueError(f"`grid[{name!r}]` has no values to try.")
    return grid


def points(grid: Grid) -> list[dict[str, Any]]:
    """Every combination, with the last name varying fastest."""
    return [dict(zip(grid, x, strict=True)) for x in itertools.product(*grid.values())]


def candidates(opt: Any, grid: Grid) -> list[Any]:
    """An optimizer for each point, of the kind that was given."""
    if callable(opt):
        return [opt(**point) for point in points(grid)]
    own = as_optimizer(opt)
    try:
        found = [changed(own, point, keeps_state=False) for point in points(grid)]
    except ValueError as error:
        error.add_note(
            "For a name that `replace` cannot set, give `sweep` a function as `opt`, "
            "such as `lambda learning_rate: optax.adam(learning_rate)`."
        )
        raise
    return found if own is opt else [to_optax(x) for x in found]


def _form(x: Any) -> Hashable:
    """What leaves must have in common to be stacked, or else to be shared."""
    if is_number(x):
        return float
    if eqx.is_array(x):
        return x.shape, x.dtype
    return (type(x), x) if isinstance(x, Hashable) else id(x)


def groups(opts: Sequence[AbstractOptimizer[Any]]) -> list[list[int]]:
    """The indices of the optimizers that differ only in numbers."""
    found = defaultdict(list)
    for i, opt in enumerate(opts):
        leaves, structure = jax.tree.flatten(opt)
        found[structure, *map(_form, leaves)].append(i)
    return list(found.values())


def stacked(opts: Sequence[AbstractOptimizer[Any]]) -> tuple[PyTree, PyTree]:
    """The leaves that differ in a group, with a row for each member, and the others."""

    def rows(first: Any, *others: Any) -> Any:
        if all(x is first or eqx.tree_equal(x, first) for x in others):
            return None
        if is_number(first):
            return jnp.asarray(np.array([first, *others]))
        return jnp.stack([first, *others])

    varied = jax.tree.map(rows, *opts)
    shared = jax.tree.map(lambda x, v: x if v is None else None, opts[0], varied)
    return varied, shared


def label(value: Any) -> str:
    """A value of the grid, in a few characters."""
    if isinstance(value, float):
        return f"{value:.4g}" if not 0.999 < value < 1 else f"{value:.7g}"
    text = value if isinstance(value, str) else source(value)
    return text if len(text) <= 48 else text[:45] + "..."
