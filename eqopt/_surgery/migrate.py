"""Carrying a state over to another optimizer or model."""

import collections
import difflib
import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._numerics.memory import fetched, returned
from .._numerics.rounding import fold
from .._numerics.trees import dotted, leaves, quoted
from .._optax.states import late_in_optax, shares_correction
from .._precision.codec import is_quantized, load, store
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.starts import with_starts
from .._protocol.state import AbstractCountedState
from .._typing import KeyPath, PyTree, checked, promoting
from .from_torch import Names, from_torch, is_from_torch
from .memories import LeafName, Memory, Slots, memories, with_momentum

State = TypeVar("State")

Donors = dict[Memory, dict[LeafName, Memory]]
"""For each new stage, the old stage that each of its leaves comes from."""


def _family(stage: Memory) -> str:
    return stage.twins[0] if stage.twins else stage.kind


def _feeds(old: Memory, new: Memory) -> bool:
    return new.kind in (old.kind, *old.twins)


def _clashes(old: Slots, new: Slots) -> bool:
    def form(x: Any) -> tuple[Any, ...]:
        return np.shape(x), np.iscomplexobj(x)

    both = old.keys() & new.keys()
    return any(form(old[name].array) != form(new[name].array) for name in both)


def _is_same_vector(old: Memory, new: Memory) -> bool:
    """Whether two bare arrays stand for the same leaves, as far as the stages know."""
    a, b = old.node, new.node
    if isinstance(a, AbstractCountedState) and isinstance(b, AbstractCountedState):
        return a.joined == b.joined
    return True


def _by_leaf(
    stages: list[Memory], kinds: Callable[[Memory], Iterable[str]]
) -> dict[tuple[str, LeafName], list[Memory]]:
    holders = collections.defaultdict(list)
    for stage in stages:
        for key in itertools.product(kinds(stage), stage.leaves):
            holders[key].append(stage)
    return holders


def _donors(olds: list[Memory], news: list[Memory]) -> Donors:
    """Follow each leaf through the stages of one kind, or else through their twins."""
    before = _by_leaf(olds, lambda x: x.twins) | _by_leaf(olds, lambda x: [x.kind])
    pairs = []
    for (kind, leaf), takers in _by_leaf(news, lambda x: [x.kind]).items():
        givers = before.get((kind, leaf), [])
        if givers and len(givers) != len(takers):
            raise ValueError(
                f"The leaf `{'.'.join(leaf)}` has {len(givers)} of {kind} in `state` "
                f"and {len(takers)} in `like`, and nothing tells which is which. "
                "Migrate the parts that belong together, as in `(like[0], "
                "migrate(state, like[1]))`."
            )
        pairs += [(leaf, *pair) for pair in zip(givers, takers, strict=False)]
    # A stage that keeps only a norm cannot see that its leaf has another shape.
    reshaped = {
        leaf
        for leaf, old, new in pairs
        if _clashes(old.leaves[leaf], new.leaves[leaf])
        or (leaf == () and not _is_same_vector(old, new))
    }
    donors: Donors = {new: {} for new in news}
    for leaf, old, new in pairs:
        is_whole = new.leaves[leaf].keys() <= old.leaves[leaf].keys()
        if is_whole and leaf not in reshaped:
            donors[new][leaf] = old
    return donors


def _predecessors(
    olds: list[Memory], news: list[Memory], donors: Donors
) -> dict[Memory, Memory]:
    """The old stage whose count and scalars each new one takes, if there is one."""
    kinds = [_family(x) for x in olds], [_family(x) for x in news]
    runs = difflib.SequenceMatcher(None, *kinds, autojunk=False).get_matching_blocks()
    aligned = {news[j + n]: olds[i + n] for i, j, size in runs for n in range(size)}
    found = {}
    for new in news:
        votes = collections.Counter(donors[new].values())
        kin = [old for old in olds if _feeds(old, new)]
        if not votes:
            taken = set(aligned.values()) - {aligned.get(new)}
            kin = [old for old in kin if old not in taken]
        ranks = {
            old: (
                old in votes,
                old in votes and old.path == new.path,
                votes[old],
                old is aligned.get(new),
            )
            for old in kin
        }
        if ranks:
            found[new] = max(ranks, key=ranks.__getitem__)
    return found


def _nearest(counts: dict[Memory, np.ndarray], home: Memory) -> np.ndarray:
    """The count of the stage that shares the most wrappers with `home`."""

    def depth(stage: Memory) -> int:
        return max(
            n for n in range(len(home.path) + 1) if stage.path[:n] == home.path[:n]
        )

    return counts[max(counts, key=depth)]


def _can_start_late(stage: Memory) -> bool:
    """Whether a fresh stage works at any count: only a leaf can be marked as young."""
    if any(eqx.is_inexact_array(slot.value) for slot in stage.shared.values()):
        return False
    return isinstance(stage.node, AbstractCountedState) or not stage.leaves


def _counts(
    olds: list[Memory], news: list[Memory], predecessors: dict[Memory, Memory]
) -> dict[Memory, np.ndarray]:
    """The count of each new stage that goes on from the run's, not from zero."""
    before = {old: np.asarray(old.count.value) for old in olds if old.count}
    kept = {new: before[old] for new, old in predecessors.items() if old in before}
    counts = dict(kept)
    for new in news:
        if new in kept or not (new.count and before and _can_start_late(new)):
            continue
        if new in predecessors:  # Optax's momentum, whose schedule keeps the count
            counts[new] = _nearest(before, predecessors[new])
        else:
            counts[new] = _nearest(kept or before, new)
    return counts


def _starts(
    new: Memory, count: np.ndarray, donors: dict[LeafName, Memory]
) -> dict[str, Array] | None:
    """When each leaf would have had to join to be as old as it is, unless at 0."""
    assert new.count is not None
    starts, spelt = {}, collections.Counter(map(".".join, new.leaves))
    for leaf in new.leaves:
        if (old := donors.get(leaf)) is None:
            age = 0
        elif old.count is None:
            age = count
        else:
            age = np.asarray(old.count.value) - np.asarray(old.start(leaf))
        age = np.where(old is not None and old.frozen(leaf), 0, age)
        age = np.where(new.frozen(leaf), count, age)
        # `like` has entries for what the new optimizer freezes in part.
        key, room = ".".join(leaf), new.start(leaf)
        if np.any(age != count) or eqx.is_array(room):
            since = count - age + np.zeros(np.shape(room), count.dtype)
            like = (
                room
                if np.shape(room) == since.shape and since.ndim
                else new.count.value
            )
            starts[key if spelt[key] == 1 else repr(leaf)] = _as(since, like)
    if starts and shares_correction(new.node):
        leaf = f"`{next(iter(starts))}`, which starts late,"
        raise ValueError(late_in_optax(new.node, leaf))
    return starts or None


def _carried(
    new: Memory, predecessor: Memory | None, donors: dict[LeafName, Memory]
) -> dict[KeyPath, Any]:
    """The old arrays that `new` takes, by their new paths."""
    pairs = [(old.leaves[leaf], new.leaves[leaf]) for leaf, old in donors.items()]
    pairs += [(predecessor.shared, new.shared)] if predecessor else []
    return {
        target[name].path: source[name].value
        for source, target in pairs
        for name in source.keys() & target.keys()
    }


def _as(value: Any, like: Any) -> Array:
    """A copy of `value` with the dtype and the placement of `like`."""
    value = fetched(value)
    if not isinstance(like, jax.Array) or not like.committed:
        is_tied = isinstance(value, jax.Array) and value.committed
        return jnp.array(np.asarray(value) if is_tied else value, jnp.result_type(like))
    return returned(jnp.array(jax.device_put(value, like.sharding), like.dtype), like)


def _recoded(path: KeyPath, value: Any, like: Any) -> Any:
    """As `_as`, where either may be compressed."""
    if is_quantized(like):
        if jax.tree.structure(value) != jax.tree.structure(like):
            wide = load(value, jnp.float32)
            wide = _as(wide, like.codes.astype(jnp.float32))
            value = store(wide, like, fold(0, dotted(path)))
        return jax.tree.map(_as, value, like)
    return _as(load(value, jnp.float32) if is_quantized(value) else value, like)


def _check(name: str, state: PyTree) -> None:
    if isinstance(state, AbstractOptimizer) or callable(state):
        raise TypeError(
            f"`{name}` must be an optimizer's state, but is a {type(state).__name__}. "
            "Call `migrate(state, new_opt.init(model))`."
        )
    for path, x in leaves(state).items():
        if isinstance(x, jax.core.Tracer) or not eqx.is_array_like(x):
            raise TypeError(
                f"`{name}` has a {type(x).__name__} at {quoted(path)}. `migrate` takes "
                "two optimizer states that hold real arrays, outside `jit`."
            )


def _replacements(
    olds: list[Memory], news: list[Memory], donors: Donors
) -> list[Memory]:
    """The new stages that get no moments, while an old stage's are all dropped."""
    used = {old for by_leaf in donors.values() for old in by_leaf.values()}
    lost = {leaf for old in olds if old not in used for leaf in old.leaves}
    fresh = [new for new in news if new.leaves and not donors[new]]
    return [new for new in fresh if lost & new.leaves.keys() or (lost and not used)]


def _describe(stages: list[Memory]) -> str:
    return ", ".join(dict.fromkeys(stage.kind for stage in stages)) or "no stage"


@checked
@promoting
def migrate(state: Any, like: State, *, names: Names | None = None) -> State:
    """Carry an optimizer state over to a changed optimizer or model.

    Whatever still fits is copied from `state` into the fresh state `like`. Use it to
    unfreeze layers, add a head, move parameters between groups, add or remove a wrapper
    or a stage, or take over from the equivalent Optax optimizer, or from PyTorch's
    Adam, AdamW or SGD.

    A parameter keeps its moments if it has the same path, the same shape and the same
    algorithm. Any other parameter starts fresh, with its own bias correction. Step
    counts are kept, so schedules continue where they were.

    Args:
        state: The state so far, or a PyTorch optimizer's `state_dict()`.
        like: A fresh state of the new optimizer, `new_opt.init(model)`.
        names: For PyTorch, each parameter's dotted path in the model, or `None` to
            leave it out: a list in the optimizer's order, or a mapping or a function
            from its name, or its index if it has none. Parameters with one path are
            stacked in order. By default the names are the paths.

    Returns:
        A state with the dtypes and the sharding of `like`. Its arrays are copies.

    Raises:
        ValueError: If nothing fits, if one algorithm occurs several times for a
            parameter and it is unclear which is which, or if a parameter would start
            late in an Optax transformation that has bias correction.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> w = {"body": jnp.ones(()), "head": jnp.ones(())}
        >>> adam = eqopt.Adam(0.1)
        >>> opt = eqopt.Freeze(adam, eqopt.select.path("body"))
        >>> w, state = opt.step(w, w, opt.init(w))
        >>> state = eqopt.migrate(state, adam.init(w))
        >>> print(state.count, state.mu["head"], state.mu["body"], state.start["body"])
        1 0.1 0.0 1
    """
    _check("like", like)
    if is_from_torch(state):
        state = from_torch(state, like, names)
    elif names is not None:
        raise TypeError("`names` is only for a PyTorch optimizer's `state_dict()`.")
    _check("state", state)
    olds, news = with_momentum(memories(state)), memories(like)
    donors = _donors(olds, news)
    predecessors = _predecessors(olds, news, donors)
    for new, old in list(predecessors.items()):
        if _clashes(old.shared, new.shared):
            del predecessors[new]
            donors[new] = {}
    counts = _counts(olds, news, predecessors)

    sides = f"`state` ({_describe(olds)}) and `like` ({_describe(news)})"
    if jax.tree.leaves(state) and not (predecessors or counts):
        raise ValueError(
            f"There is nothing in common between {sides}. To start afresh, use `like` "
            "as it is."
        )
    if afresh := _replacements(olds, news, donors):
        warnings.warn(
            f"`migrate` starts every leaf afresh in {_describe(afresh)}: none has the "
            f"same path, shape and algorithm in {sides}.",
            stacklevel=1,
        )

    values = {new.count.path: count for new, count in counts.items() if new.count}
    for new in news:
        values |= _carried(new, predecessors.get(new), donors[new])
    starts = {new.path: _starts(new, counts[new], donors[new]) for new in counts}
    result = jax.tree.map_with_path(
        lambda path, x: _recoded(path, values.get(path, x), x),
        like,
        is_leaf=is_quantized,
    )
    return with_starts(result, lambda path, old: starts.get(path, old.start))
