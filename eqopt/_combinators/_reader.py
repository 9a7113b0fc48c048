"""What `Stacked` and `WithLayout` share: `inner` gets another reading of the model.

Every stage may assume that the axes which count layers come first. Where a reading has
them elsewhere, as in `(in, layers, out)`, such a leaf is transposed here on its way in
and on its way out, together with all that is shaped like it. XLA fuses those
transposes into the step. The state is transposed back too, so that the moments have
the shape and the sharding of their weights, and the tools need to know nothing of this.
"""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._model.layers import Reading, as_reading
from .._model.lining import inverse
from .._model.places import Axes
from .._numerics.memory import fetched, returned
from .._numerics.trees import leaves
from .._optax.bridge import as_optimizer
from .._precision.codec import is_quantized
from .._protocol.call import Call
from .._protocol.optimizer import AbstractAround, AbstractOptimizer
from .._protocol.slots import Slot, slots
from .._protocol.starts import Starts, entry_of, with_starts
from .._protocol.state import AbstractCountedState, Role
from .._protocol.step import is_step
from .._protocol.walk import Child
from .._typing import KeyPath, OptState, Params, PyTree, Updates

State = TypeVar("State")


def _transposed(x: Any, order: Axes) -> Any:
    """`x` broadcasts against the weight, or holds one gradient for each loss."""
    if jnp.ndim(x) == 0:
        return x
    n = max(x.ndim - len(order), 0)
    x = lax.broadcast_to_rank(x, len(order)) if x.ndim < len(order) else x
    return x.transpose(*range(n), *(n + axis for axis in order))


@dataclasses.dataclass(frozen=True)
class _Move:
    """A new order for the axes of some leaves."""

    orders: Mapping[KeyPath, Axes]

    @property
    def back(self) -> "_Move":
        return _Move({path: inverse(x) for path, x in self.orders.items()})

    def leaf(self, path: KeyPath, x: Any) -> Any:
        if path not in self.orders:
            return x
        return jax.tree.map(lambda x: _transposed(x, self.orders[path]), x)

    def tree(self, tree: PyTree) -> PyTree:
        return jax.tree.map_with_path(self.leaf, tree, is_leaf=is_step)

    def table(self, table: Mapping[KeyPath, Any]) -> dict[KeyPath, Any]:
        return {path: self.leaf(path, x) for path, x in table.items()}

    def state(self, state: OptState, params: Params) -> OptState:
        """Summaries stay as they are, with the layers first."""
        weights = leaves(params)

        def one(slot: Slot) -> Any:
            path, old = slot.leaf, slot.value
            if path is None or path not in self.orders:
                return old
            if (
                slot.declared.role is Role.SUMMARY
                or np.shape(old) != weights[path].shape
            ):
                return old
            new = returned(self.leaf(path, fetched(old)), old)
            if not is_quantized(new):
                return new
            return dataclasses.replace(new, axis=self.orders[path].index(new.axis))

        def start(_: KeyPath, old: AbstractCountedState) -> Starts:
            paths = {entry_of(old, path): path for path in self.orders}
            entries = (old.start or {}).items()
            moved = {k: self.leaf(paths[k], x) for k, x in entries if k in paths}
            return old.start and old.start | moved

        arrays = map(one, slots(state, params, is_quantized))
        new = jax.tree.structure(state, is_quantized).unflatten(arrays)
        return with_starts(new, start)


class AbstractReader(AbstractAround[State]):
    """A wrapper that only tells `inner` more about the model, and adds no state."""

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)

    shares_state: ClassVar[bool] = True
    _joins: ClassVar[str | None] = "route"

    @abc.abstractmethod
    def _read(self, reading: Reading) -> Reading:
        """`reading`, with what this wrapper knows."""

    @property
    def gives_step(self) -> bool:
        return self.inner.gives_step

    def _children(self, state: State, params: Params, model: PyTree) -> Sequence[Child]:
        return [Child(self.inner, state, params, model=self._read(as_reading(model)))]

    def _layers_first(self, model: PyTree) -> tuple[_Move, Reading]:
        """The move from the axes as they arrive, and the reading after that move."""
        reading = self._read(as_reading(model))
        moves, new = {}, reading.reordered
        for path in reading.orders.keys() | new.orders.keys():
            stored = tuple(range(reading.weights[path].ndim))
            before, after = (x.orders.get(path, stored) for x in (reading, new))
            if before != after:
                moves[path] = tuple(map(before.index, after))
        return _Move(moves), new

    def _init(self, params: Params, model: PyTree, key: Array | None) -> State:
        move, reading = self._layers_first(model)
        params = move.tree(params)
        state = self.inner._init(params, reading, key)
        return move.back.state(state, params) if move.orders else state

    def _apply(
        self, grads: Updates, state: State, params: Params, call: Call
    ) -> tuple[PyTree, State]:
        move, reading = self._layers_first(call.model)
        call = dataclasses.replace(call, model=reading)
        if not move.orders:
            return self.inner._apply(grads, state, params, call)
        objective = call.objective_for(self, params)
        call = dataclasses.replace(
            call,
            objective=objective._through(move.tree, move.back.tree),
            rates=move.table(call.rates),
            decays=move.table(call.decays),
        )
        state, params = move.state(state, params), move.tree(params)
        results, state = self.inner._apply(move.tree(grads), state, params, call)
        return move.back.tree(results), move.back.state(state, params)
