"""The base of optimizers whose step for one leaf depends on all the others."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.arrays import cast_like, widen, working_dtype, zeros_like
from .._core.call import Call
from .._core.fields import resolve_schedules
from .._core.masks import Paths
from .._core.numerics import bounded
from .._core.objective import loss_value, objective
from .._core.optimizer import AbstractStage
from .._core.scalars import scalar
from .._core.state import AbstractCountedState, increment, zero_count
from .._core.tail import Tail, decaying
from .._core.trees import each, leaves, only
from .._typing import KeyPath, PyTree
from .leaf import Counted, age

NEGLIGIBLE = 2.0**-52
"""A squared norm up to this gives no step, where a step would divide by it."""


def real_zeros_like(weight: Array) -> Array:
    return zeros_like(weight, jnp.finfo(weight.dtype).dtype)


@dataclasses.dataclass(frozen=True)
class Context:
    """What a whole-tree rule may know about the step that it is working on.

    Its trees have holes where the gradients do.
    """

    rule: "AbstractGlobal[Any]"
    call: Call
    params: PyTree
    state: AbstractCountedState
    given: Paths
    decaying: Paths

    @property
    def weights(self) -> PyTree:
        """The weights, in at least float32."""
        self.call.need_params(self.rule)
        return jax.tree.map(widen, only(self.params, self.given))

    @property
    def value(self) -> Float[Array, ""]:
        """The loss."""
        return scalar(loss_value(self.call, self.rule), self.params)

    @property
    def t(self) -> Float[Array, ""]:
        """The number of this step, from 1."""
        return scalar(self.state.count, self.params) + 1

    @property
    def ages(self) -> PyTree:
        """`t` for each leaf, which counts from when the leaf joined the run."""
        return jax.tree.map_with_path(
            lambda path, weight: scalar(age(self.state, path), weight) + 1,
            only(self.params, self.given),
        )

    def steps(self, directions: PyTree, rate: Any, decay: Any) -> PyTree:
        return Tail(rate, decay, self.decaying).steps(directions)

    def penalized(self, grads: PyTree) -> PyTree:
        """The gradients with the weight decay added, as an L2 penalty."""

        def add(path: KeyPath, grad: Array, weight: Array) -> Array:
            decays = path in self.decaying
            return grad + self.rule.weight_decay * weight if decays else grad

        return jax.tree.map_with_path(add, grads, self.weights)

    def objective(self, name: str = "value_fn") -> Callable[[PyTree], Array]:
        return objective(self.call, self.rule, self.params, name)


class AbstractGlobal(AbstractStage[Counted]):
    """An optimizer that states its rule for whole trees.

    Holes, dtypes, schedules, the count and the weight decay's mask are handled here.
    """

    weight_decay: eqx.AbstractVar[Any]
    mask: eqx.AbstractVar[Any]

    flattenable: ClassVar[bool] = True
    # Whether gradients are clamped to where their squares are finite.
    bounds_gradients: ClassVar[bool] = True
    _descends: ClassVar[bool | None] = True

    @abc.abstractmethod
    def _start(self, weights: PyTree, key: Array | None) -> Counted:
        """The state, without its count. 16-bit weights arrive as float32."""

    @abc.abstractmethod
    def _advance(
        self, grads: PyTree, state: Counted, view: Context
    ) -> tuple[PyTree, Counted]:
        """A `Step` for each gradient, and the next state. Its holes stay as they were.

        Schedules among the fields of `self` have been replaced by their values.
        """

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> Counted:
        decaying(self, params, model)  # a mask that does not fit fails now
        state = resolve_schedules(self, zero_count())._start(
            jax.tree.map(widen, params), key
        )
        return dataclasses.replace(state, count=zero_count())

    def _apply(
        self, grads: PyTree, state: Counted, params: PyTree, call: Call
    ) -> tuple[PyTree, Counted]:
        def prepare(grad: Array, weight: Array) -> Array:
            grad = jnp.asarray(grad, working_dtype(weight))
            return bounded(grad) if self.bounds_gradients else grad

        rule = resolve_schedules(self, state.count)
        if paths := decaying(rule, params, call.model):
            call.need_params(self)
        view = Context(rule, call, params, state, frozenset(leaves(grads)), paths)
        steps, new = rule._advance(each(prepare, grads, params), state, view)
        new = dataclasses.replace(new, count=increment(state.count))
        return call.emit(steps, params), eqx.combine(each(cast_like, new, state), state)
