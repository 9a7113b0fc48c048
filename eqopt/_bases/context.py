"""What a hook may know about the model, and about the step that it is working on."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._model.masks import Mask, chosen
from .._numerics.arrays import as_operand, cast_like, placed_leading, working_dtype
from .._numerics.random import as_key
from .._numerics.scalars import of_operands, scalar
from .._numerics.trees import each, leaves, only
from .._optax.bridge import OptimizerLike, as_optimizer
from .._protocol.call import Call, Want
from .._protocol.objective import Objective, split_extra
from .._protocol.slots import slots
from .._protocol.state import AbstractCountedState, Role, age, fields_of
from .._protocol.step import Step, is_step, times
from .._typing import KeyPath, OptState, Params, PyTree, Updates
from .hooked import AbstractHooked


@dataclasses.dataclass(frozen=True, eq=False)
class _Surroundings:
    _stage: AbstractHooked[Any]
    _params: Params
    _model: PyTree

    @property
    def layouts(self) -> PyTree:
        """Each leaf's `Layout`, or `None` if it is empty or its view is `None`."""
        found = self._stage._layouts(self._params, self._model)
        return jax.tree.map_with_path(lambda path, _: found.get(path), self._params)

    @property
    def dtypes(self) -> PyTree:
        """The dtype of arithmetic on each leaf, which is at least float32."""
        return jax.tree.map(working_dtype, self._params)

    def is_in(self, mask: Mask) -> PyTree:
        """For each leaf, a Python bool: whether `mask` picks it. `None` picks all."""
        paths = chosen(True if mask is None else mask, self._model)
        return jax.tree.map_with_path(lambda path, _: path in paths, self._params)


@dataclasses.dataclass(frozen=True, eq=False)
class InitContext(_Surroundings):
    """The context of `init_state`: the weights, their layouts, and a key.

    Attributes:
        key: The key that `init` was given for this stage, or `None`.
    """

    key: PRNGKeyArray | None

    @property
    def weights(self) -> Params:
        """The weights that the stage sees, in at least float32."""
        return jax.tree.map(as_operand, self._params)

    def init(self, helper: OptimizerLike, weights: Params = None) -> OptState:
        """The state of an optimizer that the stage runs on the side, with `update`."""
        weights = self._params if weights is None else weights
        return as_optimizer(helper)._init(weights, self._model, self.key)


@dataclasses.dataclass(frozen=True, eq=False)
class Context(_Surroundings):
    """The context of one step. Its pytrees have the structure of the model."""

    _grads: Updates
    _state: Any
    _call: Call

    @property
    def weights(self) -> Params:
        """The weights, in at least float32. `update` then requires `params`."""
        self._call.need_params(self._stage)
        return jax.tree.map(as_operand, self._params)

    def _of_weights(self, fn: Callable[[Params], Array]) -> Array:
        """`fn(self.weights)`, for a sum or a norm, with no copy of the weights."""
        self._call.need_params(self._stage)
        return of_operands(fn, self._params)

    @property
    def has_weights(self) -> bool:
        """False if `update` was called without `params`."""
        return self._call.has_params

    @property
    def count(self) -> Int[Array, ""]:
        """The number of times that the stage has run before."""
        if not isinstance(self._state, AbstractCountedState):
            raise TypeError(
                f"{type(self._stage).__name__} reads the number of the step, so its "
                "state must be an `AbstractCountedState`."
            )
        return self._state.count

    @property
    def t(self) -> Float[Array, ""]:
        """The number of this step, from 1, as a float."""
        return scalar(self.count, self._params) + 1

    @property
    def ages(self) -> PyTree:
        """`t` for each leaf, as `Leaf.t` is. A wrapper must set `reads_age`."""
        if not self._stage.reads_age and len(leaves(self._grads)) < len(
            leaves(self._params)
        ):
            raise TypeError(
                f"{type(self._stage).__name__} reads `ages`, and a gradient is None. "
                "Set `reads_age = True` on the class, so that such steps are counted."
            )

        def t(path: KeyPath, weight: Array) -> Array:
            return placed_leading(scalar(age(self._state, path), weight) + 1, weight)

        return jax.tree.map_with_path(t, self._params)

    def _still(self, results: PyTree) -> set[KeyPath]:
        """The leaves for which `results` has `None`."""
        moved = dict(jax.tree.leaves_with_path(results, is_step))
        return leaves(self._params).keys() - moved.keys()

    @property
    def key(self) -> PRNGKeyArray:
        """A random key, new at each step. See `Random`."""
        kept = fields_of(self._state, Role.KEY).values()
        data = next(iter(kept), None)
        key = as_key(self._stage._key_data(None) if data is None else data)
        if data is None and (number := self._call.numbers.get(id(self.count))):
            key = jax.random.fold_in(jax.random.split(key)[0], number)
        if self._stage.samples and self._call.shard is not None:
            key = jax.random.fold_in(jax.random.split(key)[1], self._call.shard)
        return jax.random.fold_in(key, self.count)

    @property
    def extra(self) -> Mapping[str, Any]:
        """The call's keyword arguments, with those that make up the `objective`."""
        return self._call.extra | self.objective._as_extra()

    @property
    def objective(self) -> Objective:
        """The loss that the gradients belong to."""
        params = only(self._params, leaves(self._grads))
        return self._call.objective_for(self._stage, params)

    @property
    def decays(self) -> PyTree:
        """Each parameter's weight decay, after the mask and any factors, or `None`."""
        return self._decays(self._stage._optional_field("weight_decay"))

    def steps(
        self, directions: Updates, learning_rate: Any, weight_decay: Any = None
    ) -> PyTree:
        """A `Step` for each direction, with the decay where the stage's mask has it."""
        decays = self._decays(weight_decay)
        return each(lambda u, decay: Step(u, learning_rate, decay), directions, decays)

    def _decays(self, weight_decay: Any) -> PyTree:
        if picks := self._stage._decaying(self._params, self._model):
            self._call.need_params(self._stage)

        def decay(path: KeyPath, weight: Array) -> Any:
            if path not in picks or weight_decay is None:
                return None
            value = times(weight_decay, self._call.decays.get(path))
            return value if picks[path] is True else jnp.where(picks[path], value, 0)

        return jax.tree.map_with_path(decay, self._params)

    def update(
        self,
        helper: OptimizerLike,
        grads: Updates,
        state: OptState,
        weights: Params = None,
        **extra: Any,
    ) -> tuple[Updates, OptState]:
        """Run a second, helper optimizer, and return its updates and its new state.

        Args:
            helper: An optimizer whose state came from `InitContext.init`.
            grads: The gradients to give the helper.
            state: The helper's state. Mark the field that holds it with `state_of`.
            weights: The weights to give the helper; by default, the stage's.
            **extra: Extra arguments, which override the call's own.
        """
        call = dataclasses.replace(self._call, want=Want.UPDATES, rates={}, decays={})
        if extra:
            objective, rest = split_extra({**self.extra, **extra})
            call = dataclasses.replace(call, objective=objective, extra=rest)
        weights = self._params if weights is None else weights
        return as_optimizer(helper)._apply(grads, state, weights, call)

    def restarted(
        self, helper: OptimizerLike, state: OptState, weights: Params = None
    ) -> OptState:
        """Return a fresh state for a helper, which keeps only its random keys."""
        weights = self._params if weights is None else weights
        fresh = leaves(as_optimizer(helper)._init(weights, self._model, None))
        # After a `migrate` the state may have more than a fresh one.
        return jax.tree.structure(state).unflatten(
            x
            if declared.role is Role.KEY
            else cast_like(fresh[path] if path in fresh else jnp.zeros_like(x), x)
            for path, x, _, declared, _ in slots(state, weights)
        )
