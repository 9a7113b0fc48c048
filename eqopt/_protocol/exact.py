"""The weights in full precision, for a wrapper outside a careful write.

A careful write knows more of a 16-bit weight than the model holds. So a wrapper
further out reads the weights through it, and writes its own changes through it too.
"""

import abc
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax

from .._numerics.arrays import cast_like, is_narrow, widen
from .._numerics.memory import fetched, returned
from .._numerics.trees import each, leaves, only, swapped
from .._typing import OptState, Params, PyTree
from .node import Child
from .optimizer import AbstractAround
from .walk import walk

State = TypeVar("State")


class AbstractRounding(AbstractAround[State]):
    """A wrapper that decides how weights are rounded to their stored dtype."""

    flattenable: ClassVar[bool] = True  # `Flatten` refuses it if any leaf is narrow
    owns_weights: ClassVar[bool] = True

    @abc.abstractmethod
    def _read(self, weights: Params, state: State) -> Params:
        """The float32 values that the 16-bit `weights` stand for."""

    @abc.abstractmethod
    def _write(
        self, values: Params, weights: Params, state: State
    ) -> tuple[Params, State]:
        """The next weights and state, given float32 `values` for those that move."""


def _rounders(
    part: Child, model: PyTree, tree: Params
) -> Iterator[tuple[AbstractRounding[Any], Any, set[Any]]]:
    """Each careful write, its state, and the leaves of `tree` that it sees first."""
    left = {path for path, w in leaves(part.params).items() if is_narrow(w)}
    left &= leaves(tree).keys()
    for visit in walk(part, model) if left else ():
        if isinstance(visit.optimizer, AbstractRounding):
            paths = left & leaves(visit.params).keys()
            left -= paths
            if paths:
                yield visit.optimizer, visit.state, paths


def read_exactly(weights: Params, part: Child, model: PyTree) -> Params:
    """What the stored `weights`, which may have holes, stand for."""
    found = (
        rounder._read(only(weights, paths), fetched(state))
        for rounder, state, paths in _rounders(part, model, weights)
    )
    return eqx.combine(*found, jax.tree.map(widen, weights))


def write_exactly(
    values: Params, part: Child, model: PyTree
) -> tuple[Params, OptState]:
    """The weights to store for `values`, and the state of `part` to go with them."""
    stored, whole = each(cast_like, values, part.params), part.state
    for rounder, state, paths in _rounders(part, model, values):
        wide = jax.tree.map(widen, only(values, paths))
        weights, new = rounder._write(wide, part.params, fetched(state))
        stored = eqx.combine(each(cast_like, weights, part.params), stored)
        whole = swapped(whole, state, returned(new, state))
    return stored, whole
