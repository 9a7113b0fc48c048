"""The weights in full precision, for a wrapper outside a rounding wrapper.

`MasterWeights` and `Kahan` know more of a 16-bit weight than the model holds. In
`Lookahead(MasterWeights(opt))`, Lookahead must read the float32 master weights, or it
would lose every step too small to show in the model. And the weights that it sets must
reach the master copy, or the next step would take them for an edit and round them.

`read_exactly` and `write_exactly` do that for any wrapper: they find the first rounding
wrapper that each leaf meets further in, and call its `_read` or `_write`.
"""

import abc
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax

from .._numerics.arrays import as_operand, cast_like, is_narrow, widen
from .._numerics.memory import fetched, returned
from .._numerics.trees import each, leaves, only, swapped
from .._typing import OptState, Params, PyTree
from .call import Call
from .optimizer import AbstractAround
from .walk import Child, walk

State = TypeVar("State")


class AbstractRounding(AbstractAround[State]):
    """A wrapper that decides how weights are rounded to their stored dtype."""

    flattenable: ClassVar[bool] = True  # `Flatten` refuses it if any leaf is narrow
    owns_weights: ClassVar[bool] = True
    _rounds: ClassVar[bool] = True

    @abc.abstractmethod
    def _read(self, weights: Params, state: State) -> Params:
        """The float32 values that the 16-bit `weights` stand for."""

    @abc.abstractmethod
    def _write(
        self, values: Params, weights: Params, state: State
    ) -> tuple[Params, State]:
        """The next weights and state, given float32 `values` for those that move."""


def _rounders(
    child: Child, model: PyTree, tree: Params
) -> Iterator[tuple[AbstractRounding[Any], Any, set[Any]]]:
    """Each rounding wrapper, its state, and the leaves of `tree` that it sees first."""
    left = {path for path, w in leaves(child.params).items() if is_narrow(w)}
    left &= leaves(tree).keys()
    for visit in walk(child, model) if left else ():
        if isinstance(visit.optimizer, AbstractRounding):
            paths = left & leaves(visit.params).keys()
            left -= paths
            if paths:
                yield visit.optimizer, visit.state, paths


def read_exactly(weights: Params, child: Child, model: PyTree) -> Params:
    """What the stored `weights`, which may include `None`, stand for."""
    found = (
        rounder._read(only(weights, paths), fetched(state))
        for rounder, state, paths in _rounders(child, model, weights)
    )
    return jax.tree.map(as_operand, eqx.combine(*found, weights))


def write_exactly(values: Params, child: Child, call: Call) -> tuple[Params, OptState]:
    """The weights to store for `values`, and the state of `child` to go with them."""
    stored, whole = call.rounded(values, child.params), child.state
    for rounder, state, paths in _rounders(child, call.model, values):
        wide = jax.tree.map(widen, only(values, paths))
        weights, new = rounder._write(wide, child.params, fetched(state))
        stored = eqx.combine(each(cast_like, weights, child.params), stored)
        whole = swapped(whole, state, returned(new, state))
    return stored, whole
