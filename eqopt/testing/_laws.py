"""The points of the contract that are about composition."""

import contextlib
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._core.node import Part
from .._core.optimizer import AbstractAround
from .._core.slots import states_in
from .._core.trees import quoted, trainable
from .._core.walk import walk
from .._tools.describe import describe
from .._tools.loss_scale import loss_scale
from .._tools.metrics import metrics
from .._tools.replace import replace
from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractOptimizer,
    AbstractState,
    AbstractTreeRule,
    Context,
    InitContext,
    NonNegative,
    Params,
    Shared,
    Updates,
    each,
    within,
)
from ._expect import Refusals, expect, values
from ._problem import cast, inputs, train

Optimizer = AbstractOptimizer[Any]


class _Level(eqx.Module):
    """A loss whose value and whose every slope are `level`, at any weights."""

    level: Array

    def __call__(self, model: PyTree) -> Array:
        weights = jax.tree.leaves(trainable(model))
        return self.level * (
            1 + sum((w - jax.lax.stop_gradient(w)).sum() for w in weights)
        )


class _WitnessState(AbstractCountedState):
    discord: Shared[Array]


class _Witness(AbstractTreeRule[_WitnessState]):
    """Stays still, and notes how far its accounts of a `_Level` loss disagree."""

    witness_rate: NonNegative = 0.0

    flattenable: ClassVar[bool] = True

    def init_state(self, context: InitContext) -> _WitnessState:
        return _WitnessState(jnp.zeros(()))

    def direction(
        self, grads: Updates, state: _WitnessState, context: Context
    ) -> tuple[PyTree, _WitnessState]:
        def slope(tree: Params) -> Array:
            return sum((x.mean() for x in jax.tree.leaves(tree)), jnp.zeros(()))

        objective, gaps = context.objective, [state.discord]
        weights = each(lambda _, w: w, grads, context.weights)
        count, own = len(jax.tree.leaves(grads)), grads
        with contextlib.suppress(ValueError):  # it may have been withdrawn
            gaps.append(slope(objective.gradient(weights)) - slope(grads))
            gaps.append(objective(weights) - objective.value)
            own = objective.grad
        if objective.has("value"):
            gaps.append(count * objective.value - slope(own))
        discord = jnp.abs(jnp.array(gaps)).max()
        return context.steps(grads, self.witness_rate), _WitnessState(discord)

    def metrics(self, state: _WitnessState) -> dict[str, ArrayLike]:
        return {"discord": state.discord}


def _witnessed(opt: Optimizer) -> list[Optimizer]:
    """Each wrapper in `opt` alone, around a witness."""
    wrappers = (x for x in within(opt) if isinstance(x, AbstractAround))
    return [eqx.tree_at(lambda x: x.inner, x, _Witness()) for x in wrappers]


def one_batch(opt: Optimizer, model: PyTree, refusals: Refusals) -> None:
    """all that a stage learns about the loss is about the data of its gradients"""
    for wrapper in _witnessed(opt):
        state = wrapper.init(model)
        for level in np.arange(1, 9, dtype=np.float32):
            grads, extra = inputs(_Level(jnp.asarray(level)), model)
            scale = loss_scale(wrapper, state)
            scaled = jax.tree.map(lambda g, scale=scale: scale * g, grads)
            _, state = wrapper.update(scaled, state, model, **extra)
            expect(
                metrics(wrapper, state)["discord"] < 0.1,
                f"inside {type(wrapper).__name__}, the loss and the gradients disagree",
            )


def true_model(opt: Optimizer, model: PyTree, refusals: Refusals) -> None:
    """an edit to the weights survives the next step"""

    def distance(x: PyTree, y: PyTree) -> float:
        pairs = zip(values(x).values(), values(y).values(), strict=True)
        return sum(np.abs(a - b).sum() for a, b in pairs)

    for dtype in jnp.float32, jnp.bfloat16:
        with refusals.allowing(dtype.dtype.name):
            old = cast(model, dtype)
            state = opt.init(old)
            for seed in range(4):
                # Negating keeps any norm, and without gradients little else moves.
                edited = eqx.combine(jax.tree.map(jnp.negative, trainable(old)), old)
                new, _ = train(opt, edited, [seed], state, scale=0)
                fresh, _ = train(opt, edited, [seed], scale=0)
                expect(
                    distance(new, fresh) <= distance(edited, old) / 4,
                    f"in {dtype.dtype}, an edit before step {seed + 1} is undone",
                )
                old, state = train(opt, old, [seed], state, scale=0)


def nothing_lost(opt: Optimizer, model: PyTree, refusals: Refusals) -> None:
    """the tools reach every optimizer inside"""
    state = opt.init(model)
    visits = walk(Part(opt, state, trainable(model)), model)
    reached = {id(visit.state) for visit in visits}
    for path, node in states_in(state).items():
        expect(
            id(node) in reached or not isinstance(node, AbstractState),
            f"the {type(node).__name__} at {quoted(path)} is hidden from them",
        )
    for wrapper in _witnessed(opt):
        name, state = type(wrapper).__name__, wrapper.init(model)
        found = eqx.filter_eval_shape(metrics, wrapper, state)
        expect("discord" in found, f"`metrics` does not see through {name}")
        table = str(describe(wrapper, model))
        is_seen = "_Witness" in table or "frozen" in table
        expect(is_seen, f"`describe` does not see through {name}")
        replace(wrapper, witness_rate=1.0)
