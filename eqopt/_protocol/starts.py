"""The record of the weights that have not been trained on every step.

A bias correction needs the age of a moment, and a stage has one `count` for all its
leaves. So its state's `start` has an entry for each leaf that is younger, with
`age = count - start`. The entry is one number, or an array that broadcasts against the
leaf if its layers or rows differ. A recipe without such leaves has no entries.

    a gradient is `None`    `with_room` adds the entry, and `paused` advances it
    a part is frozen        `with_room` adds it, and `Frozen` keeps it at the count
    `migrate`, `reset`      set it to the count

A stage replaces its state by a fresh one wherever the age is 0: see `_started`.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._model.picks import Picks, overlay
from .._numerics.arrays import place_with
from .._numerics.trees import ancestor, dotted, leaves, nodes, path_names
from .._typing import KeyPath, OptState, Params, PyTree
from .slots import slots
from .state import AbstractCountedState
from .walk import Child, Visit, walk

Starts: TypeAlias = dict[str, Any] | None


def with_starts(
    tree: PyTree,
    start: Callable[[KeyPath, AbstractCountedState], Starts],
    root: KeyPath = (),
) -> PyTree:
    """`tree`, with the `start` of each counted state set to `start(path, state)`."""
    return with_counted(tree, lambda *args: {"start": start(*args)}, root)


def with_counted(
    tree: PyTree,
    changes: Callable[[KeyPath, AbstractCountedState], dict[str, Any]],
    root: KeyPath = (),
) -> PyTree:
    """`tree`, with the fields `changes(path, state)` replaced in each counted state."""

    def is_inner_state(x: Any) -> bool:
        return x is not tree and isinstance(x, AbstractCountedState)

    def visit(path: KeyPath, x: Any) -> Any:
        return with_counted(x, changes, root + path) if is_inner_state(x) else x

    result = jax.tree.map_with_path(visit, tree, is_leaf=is_inner_state)
    if isinstance(tree, AbstractCountedState):
        return dataclasses.replace(result, **changes(root, tree))
    return result


def with_entries_of(other: PyTree, tree: PyTree) -> PyTree:
    """`tree`, with the entries that a step added to make it `other`."""
    others = nodes(other)

    def start(path: KeyPath, old: AbstractCountedState) -> Starts:
        new = others.get(path)
        if not isinstance(new, AbstractCountedState) or not new.start:
            return old.start
        zeros = {key: jnp.zeros(x.shape, x.dtype) for key, x in new.start.items()}
        return zeros | {k: x + zeros.get(k, 0) for k, x in (old.start or {}).items()}

    return with_starts(tree, start)


def has_counts(tree: PyTree) -> bool:
    return any(isinstance(x, AbstractCountedState) for x in nodes(tree).values())


def entry_of(state: AbstractCountedState, path: KeyPath) -> str | None:
    """The key of a leaf's entry, if it has one."""
    keys = repr(path_names(path)), dotted(path)
    return next((key for key in keys if key in (state.start or ())), None)


def new_keys(paths: Collection[KeyPath]) -> dict[KeyPath, str]:
    """The key for each leaf's entry: its dotted path, unless two leaves share that."""
    spelt = Counter(map(dotted, paths))
    return {
        path: dotted(path) if spelt[dotted(path)] == 1 else repr(path_names(path))
        for path in paths
    }


def paused(
    new: AbstractCountedState, old: AbstractCountedState, still: Mapping[KeyPath, Any]
) -> Starts:
    """The entries of `new`, such that a leaf that was `still` is as old as in `old`."""
    if not new.start or not old.start:
        return new.start
    start = dict(new.start)
    for path, is_still in still.items():
        if (key := entry_of(old, path)) is not None:
            later = old.start[key] + (new.count - old.count)
            start[key] = overlay(is_still, later, start[key])
    return start


def all_paused(new: OptState, old: OptState, still: Mapping[KeyPath, Any]) -> OptState:
    """`new`, with `paused` applied to each of its stages."""
    if not still:
        return new
    olds = nodes(old)
    return with_starts(new, lambda path, state: paused(state, olds[path], still))


def unseen_leaves(state: OptState, params: Params) -> set[KeyPath]:
    """The leaves of `state` that are holes in `params`, as taken from the gradients."""
    holes = {path for path, node in nodes(params).items() if node is None}
    found = (slot.leaf for slot in slots(state)) if holes else ()
    return {leaf for leaf in found if leaf and ancestor(leaf, holes) is not None}


def _frozen_parts(visits: list[Visit]) -> Picks:
    frozen: Picks = {}
    for visit in visits:
        for path in leaves(visit.params):
            pick = True if visit.optimizer is None else (visit.hidden or {}).get(path)
            if pick is not None:
                frozen[path] = frozen.get(path, False) | pick
    return frozen


def _joined(frozen: Picks, params: Params) -> Picks:
    """`frozen`, for the one vector that `Flatten` makes of `params`."""
    weights = leaves(params)
    if frozen.keys().isdisjoint(weights):
        return {}
    parts = (
        jnp.broadcast_to(frozen.get(p, False), w.shape) for p, w in weights.items()
    )
    return {(): jnp.concatenate([part.ravel() for part in parts])}


class Frozen:
    """What is frozen in an optimizer, as each of its stages with a count sees that."""

    def __init__(self, top: Child, model: PyTree):
        visits = walk(top, model)
        self.picks: Picks = _frozen_parts(visits)
        frozen = self.picks
        flat = {
            id(node): child.params
            for visit in visits
            for child in visit.children
            if child.is_flat
            for node in nodes(child.state).values()
        }
        paths = {id(node): path for path, node in nodes(top.state).items()}
        self._keys = new_keys([*leaves(top.params)]) | {(): ""}
        # By the path of its state. Of `Freeze(Adam)`, which share one, Adam comes last.
        self._stages: dict[KeyPath, tuple[Any, Params, Picks]] = {}
        for visit in (x for x in visits if isinstance(x.state, AbstractCountedState)):
            stage, params, picks = visit.optimizer, visit.params, frozen
            if stage is None or stage.shares_state or id(visit.state) not in paths:
                continue
            if id(visit.state) in flat:
                picks = _joined(frozen, flat[id(visit.state)])
                params = picks.get(())
            self._stages[paths[id(visit.state)]] = stage, params, picks

    def with_room(self, state: OptState, missing: Collection[KeyPath] = ()) -> OptState:
        """With the entries that a step will write, if `missing` have no gradient."""

        def start(place: KeyPath, old: AbstractCountedState) -> Starts:
            if place not in self._stages:
                return old.start
            stage, params, picks = self._stages[place]
            if stage.reads_age:
                picks = dict.fromkeys(missing, True) | picks
            else:  # a wrapper's copy of a frozen part is stale, and a momentum is 0
                picks = {p: x for p, x in picks.items() if stage._wraps and jnp.ndim(x)}
            if not picks:
                return old.start
            weights, entries = leaves(params), dict(old.start or {})
            # `update` without `params` knows no weight for a missing gradient.
            found = *slots(old, params), *slots(old)
            kept = {slot.leaf for slot in found if slot.owner == ()}
            for path in (path for path in picks if path in kept):
                key = entry_of(old, path) or self._keys.get(path, dotted(path))
                zeros = jnp.zeros_like(picks[path], jnp.int32)
                zeros = place_with(zeros, weights[path]) if zeros.ndim else zeros
                entries[key] = entries.get(key, 0) + zeros
            return entries or None

        return with_starts(state, start)

    def before_step(self, state: OptState) -> OptState:
        """Frozen parts run at the count, so that no stage repeats its first step."""
        return self._starting_at(state, lambda count: 0)

    def after_step(self, state: OptState) -> OptState:
        """Frozen parts have the age 0, whatever optimizer takes the next step."""
        return self._starting_at(state, lambda count: count)

    def _starting_at(self, state: OptState, since: Callable[[Array], Any]) -> OptState:
        def start(place: KeyPath, old: AbstractCountedState) -> Starts:
            if not old.start or place not in self._stages:
                return old.start
            entries = dict(old.start)
            for path, pick in self._stages[place][2].items():
                if (key := entry_of(old, path)) is not None:
                    entries[key] = overlay(pick, since(old.count), entries[key])
            return entries

        return with_starts(state, start)
