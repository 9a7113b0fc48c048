"""Running an optimizer on some of a model's leaves, or on slices of them.

A piece looks to the optimizer like a branch of a `Route`: the other leaves are holes,
in the weights and in the state. What belongs to no leaf, such as a count, goes into
every piece as it was before the step, and comes out of each the same.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._bases.outcome import unscaled
from .._model.layers import as_reading
from .._numerics.memory import fetched, returned
from .._numerics.piece import Piece, working_on
from .._numerics.trees import is_none, leaves, nodes, trainable
from .._protocol.call import Call, Want
from .._protocol.gate import Gate
from .._protocol.objective import split_extra
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.slots import Slot, slots
from .._typing import KeyPath, OptState, PyTree, promoting


class Held(NamedTuple):
    """One weight, and the nodes of the state that belong to it."""

    weight: Array
    nodes: list[Any]


def _node_of(slot: Slot) -> KeyPath:
    """The path in the state that ends as the path of the slot's weight does."""
    if not slot.leaf:
        return slot.path
    first, n = 0 if slot.owner is None else len(slot.owner) + 1, len(slot.leaf)
    ends = range(first + n, len(slot.path) + 1)
    return next(slot.path[:i] for i in ends if slot.path[i - n : i] == slot.leaf)


def _no_loss(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "A stage evaluates the loss, which it cannot do with `in_backward` or `rows`, "
        "where it sees a part of the model. Leave that option out."
    )


class Pieces:
    """An optimizer's step, to be taken piece by piece.

    Args:
        scale: What the gradients have been multiplied by, if anything.
        extra: The stages' extra arguments, apart from `grad`.
        whole: What masks are read against, if not `model`.

    Attributes:
        held: What belongs to each weight before the step.
    """

    def __init__(
        self,
        opt: AbstractOptimizer[Any],
        model: PyTree,
        state: OptState,
        scale: Array | None,
        extra: dict[str, Any],
        whole: PyTree = None,
    ):
        self.opt, self.model, self.state = opt, model, state
        self.scale, self.extra = scale, extra
        self.params = trainable(model)
        self._reading = as_reading(model if whole is None else whole)
        found = (x for x in slots(state, self.params) if x.leaf is not None)
        self._owners = {_node_of(slot): slot.leaf for slot in found}
        self._places: dict[Any, list[KeyPath]] = defaultdict(list)
        for place, path in self._owners.items():
            self._places[path].append(place)
        self.held = self._taken(leaves(self.params), state)

    def _taken(
        self, weights: Mapping[KeyPath, Array], state: OptState
    ) -> dict[KeyPath, Held]:
        found = nodes(state)
        return {
            path: Held(weight, [found[place] for place in self._places[path]])
            for path, weight in weights.items()
        }

    def tree(self, paths: Sequence[KeyPath], values: Sequence[Any]) -> PyTree:
        """A tree like the weights, with holes but at `paths`."""
        given = dict(zip(paths, values, strict=True))
        return jax.tree.map_with_path(lambda path, _: given.get(path), self.params)

    def is_like_weights(self, tree: PyTree) -> bool:
        structures = (jax.tree.structure(x, is_none) for x in (tree, self.params))
        return next(structures) == next(structures)

    def _with(self, state: OptState, held: Mapping[KeyPath, Held]) -> OptState:
        """`state` with the nodes in `held`, and holes for the other weights' nodes."""
        given = {
            place: node
            for path, own in held.items()
            for place, node in zip(self._places[path], own.nodes, strict=True)
        }
        return jax.tree.map_with_path(
            lambda place, x: given.get(place) if place in self._owners else x,
            state,
            is_leaf=lambda place, _: place in self._owners,
            is_leaf_takes_path=True,
        )

    @promoting
    def step(
        self,
        paths: Sequence[KeyPath],
        grads: Sequence[Array | None],
        held: Sequence[Held],
        piece: Piece,
        gate: Callable[[], Gate] = Gate,
    ) -> tuple[list[Held], OptState]:
        """The next `held` of the leaves at `paths`, and the rest of the next state."""
        gradient = self.tree(paths, grads)
        weights = self.tree(paths, [own.weight for own in held])
        state = self._with(self.state, dict(zip(paths, held, strict=True)))
        plain = gradient if self.scale is None else unscaled(gradient, self.scale)
        extra = {"grad": plain, "value_fn": _no_loss} | self.extra
        call = Call(
            Want.WEIGHTS,
            self._reading,
            True,
            *split_extra(extra),
            gate(),
            outermost=self.opt,
        )
        with working_on(piece):
            results, state = call.run(gradient, state, weights)
        new = self._taken(leaves(weights) | leaves(results), state)
        return [new[path] for path in paths], self._with(state, {})

    def joined(
        self, held: Mapping[KeyPath, Held], shared: OptState
    ) -> tuple[PyTree, OptState]:
        """The model and the state that the pieces make up."""
        weights = self.tree([*held], [own.weight for own in held.values()])
        return eqx.combine(weights, self.model), self._with(shared, held)


class BothSides(Gate):
    """Runs both sides of each branch, so that a sum inside one can be read outside."""

    def cond(
        self,
        pred: Any,
        if_true: Callable[[], PyTree],
        if_false: Callable[[PyTree], PyTree],
        usually: bool,
    ) -> PyTree:
        new = if_true()
        old = if_false(new)
        chosen = jax.tree.map(
            lambda x, y: jnp.where(pred, x, y), fetched(new), fetched(old)
        )
        return returned(chosen, new)
