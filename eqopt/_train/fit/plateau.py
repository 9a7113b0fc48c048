"""Giving `ReduceOnPlateau` a validation score, in place of each minibatch's loss."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..._numerics.memory import fetched, returned
from ..._numerics.trees import trainable
from ..._protocol.optimizer import AbstractOptimizer
from ..._protocol.traits import within
from ..._protocol.walk import Child, walk
from ..._transforms.reduce_on_plateau import ReduceOnPlateau, ReduceOnPlateauState
from ..carry import Carry
from .feed import Feed


def _is_plateau(x: Any) -> bool:
    return isinstance(x, ReduceOnPlateau)


def is_waiting(x: Any) -> bool:
    """Whether `x` is a `ReduceOnPlateau` that gets no value from a step."""
    return _is_plateau(x) and x.accumulation_size is None


def _is_one_batch(batches: Any) -> bool:
    if isinstance(batches, Sequence):
        return all(x is batches[0] for x in batches)
    return batches is None


def waiting_for_scores(
    opt: AbstractOptimizer[Any], feed: Feed, validates_often: bool
) -> AbstractOptimizer[Any]:
    """`opt`, in which a `ReduceOnPlateau` reads a step's loss only if that is right."""

    def adapted(stage: Any) -> Any:
        if not _is_plateau(stage):
            return stage
        is_smooth = stage.accumulation_size not in (1, None)
        if not validates_often and (is_smooth or _is_one_batch(feed.batches)):
            return stage
        if not validates_often and feed.epochs == 1:
            raise ValueError(
                "ReduceOnPlateau would take the noise of single batches for a plateau. "
                "Give `fit` a `validate` and `validate_every`, or several `epochs`, or "
                "judge means of the loss with `ReduceOnPlateau(accumulation_size=200)`."
            )
        return dataclasses.replace(stage, accumulation_size=None)

    if not any(map(_is_plateau, within(opt))):
        return opt
    return jax.tree.map(adapted, opt, is_leaf=_is_plateau)


def judged(opt: AbstractOptimizer[Any], carry: Carry, score: float) -> Carry:
    """`carry`, after each waiting `ReduceOnPlateau` has been given `score`."""
    visits = walk(Child(opt, carry.state, trainable(carry.model)), carry.model)
    stages: Any = (visit.optimizer for visit in visits if _is_plateau(visit.optimizer))

    def is_its_state(x: Any) -> bool:
        return isinstance(x, ReduceOnPlateauState)

    def told(old: Any) -> Any:
        if not is_its_state(old) or not is_waiting(stage := next(stages)):
            return old
        stage = dataclasses.replace(stage, accumulation_size=1)
        state = dataclasses.replace(fetched(old), start=None, joined=None)
        _, new = stage.update(jnp.zeros_like(state.scale), state, value=score)
        return returned(
            dataclasses.replace(
                new, count=old.count, start=old.start, joined=old.joined
            ),
            old,
        )

    return carry._replace(state=jax.tree.map(told, carry.state, is_leaf=is_its_state))
