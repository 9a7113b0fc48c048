"""The points of the contract that are about composition."""

import contextlib
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._bases.context import Context, InitContext
from .._bases.tree import AbstractTreeRule
from .._fields.checked import NonNegative
from .._inspect.describe import describe
from .._inspect.loss_scale import loss_scale
from .._inspect.metrics import metrics
from .._numerics.trees import each, quoted, trainable
from .._protocol.optimizer import AbstractAround, AbstractOptimizer
from .._protocol.slots import states_in
from .._protocol.state import AbstractCountedState, AbstractState, Shared
from .._protocol.traits import within
from .._protocol.walk import Child, is_frozen, stages_by_leaf, walk
from .._surgery.replace import replace
from .._typing import Params, PyTree, Updates
from ._expect import Refusals, expect, values
from ._problem import Loss, advance, cast, inputs, noise, randomized, train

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
    scales_like: ClassVar[str | None] = "sgd"

    def init_state(self, context: InitContext) -> _WitnessState:
        return _WitnessState(jnp.zeros(()))

    def direction(
        self, grads: Updates, state: _WitnessState, context: Context
    ) -> tuple[PyTree, _WitnessState]:
        def slope(tree: Params) -> Array:
            # The steepest element, since a wrapper may have hidden some behind zeros.
            steepest = (x.ravel()[abs(x).argmax()] for x in jax.tree.leaves(tree))
            return sum(steepest, jnp.zeros(()))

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
                    f"in {dtype.dtype}, an edit before step {seed + 1} is undone. "
                    "Keep weights that go back into the model as a `Copy`",
                )
                old, state = train(opt, old, [seed], state, scale=0)


def nothing_lost(opt: Optimizer, model: PyTree, refusals: Refusals) -> None:
    """the tools reach every optimizer inside"""
    state = opt.init(model)
    visits = walk(Child(opt, state, trainable(model)), model)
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


class _Block(eqx.Module):
    linear: eqx.nn.Linear
    scale: Array


def any_layout(opt: Optimizer, model: PyTree, refusals: Refusals) -> None:
    """a model that is stacked takes the same steps as the same model in a list"""

    def stacked(tree: PyTree) -> PyTree:
        blocks = jax.tree.map(lambda *xs: jnp.stack(xs), *tree["blocks"])
        return {"blocks": blocks}

    def sized(tree: PyTree) -> PyTree:
        pairs = zip(tree["blocks"], (0.1, 3.0), strict=True)
        return {"blocks": [each(lambda x, n=n: n * x, block) for block, n in pairs]}

    def treatments(model: PyTree) -> set[tuple[Any, ...]]:
        met = stages_by_leaf(Child(opt, opt.init(model), model), model).items()
        return {
            (path[-1], *(v.groups for v in journey), is_frozen(journey))
            for path, journey in met
        }

    def run(layout: Callable[[PyTree], PyTree], seed: int = 0) -> PyTree:
        weights = layout(listed)
        state = opt.init(weights, key=jax.random.key(seed))
        for i in range(6):  # three windows of two, so that rounded state is read again
            target = layout(sized(noise(listed, i, 0.3)))
            weights, state = advance(opt, weights, state, Loss(target, jnp.float32(1)))
        return weights

    block = _Block(eqx.nn.Linear(4, 4, key=jax.random.key(0)), jnp.ones(4))
    listed = sized(randomized({"blocks": [block, block]}))
    try:
        if treatments(listed) != treatments(stacked(listed)):
            return  # a function of the user's tells them apart by their shapes
    except ValueError:
        return  # its masks fit only another model
    first, second = (values(run(stacked, seed)) for seed in (0, 1))
    for path, x in values(stacked(run(lambda tree: tree))).items():
        # Random numbers are drawn by leaf, so only their spread can be the same.
        spread = max(np.abs(first[p] - second[p]).max() for p in first)
        is_close = np.allclose(x, first[path], 1e-4, 1e-4 + 4 * spread)
        expect(is_close, f"they differ at {quoted(path)}")
