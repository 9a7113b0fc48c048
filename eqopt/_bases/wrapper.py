"""The base of optimizers that change how one other optimizer is run."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._model.layers import as_reading
from .._model.views import Views
from .._numerics.arrays import as_operand, cast_like, widen
from .._numerics.trees import each, leaves
from .._optax.bridge import as_optimizer
from .._protocol.call import Call, Want
from .._protocol.optimizer import AbstractAround, AbstractOptimizer
from .._protocol.state import (
    AbstractAnchoredState,
    AbstractCountedState,
    Role,
    declarations,
    fields_of,
)
from .._protocol.traits import is_ours, within
from .._protocol.walk import Child
from .._typing import KeyPath, OptState, Params, PyTree, Updates
from .hooked import AbstractHooked, helpers
from .outcome import Outcome, WrapperContext, WrapperInitContext

State = TypeVar("State")


class WrapperState(AbstractCountedState):
    """The state of a wrapper that remembers nothing else."""

    inner_state: OptState


class AbstractWrapper(AbstractHooked[State], AbstractAround[State]):
    """The base of an optimizer that decides what happens around `inner`.

    `wrap` decides whether `inner` runs, on which gradients, and what becomes of its
    result. The state has a field `inner_state`, which the library keeps up to date.

    Attributes:
        inner: An optimizer or an Optax transformation.
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)

    def init_state(self, inner_state: OptState, context: WrapperInitContext) -> State:
        """Return the state around `inner_state`; by default a `WrapperState`."""
        return cast(State, WrapperState(inner_state))

    @abc.abstractmethod
    def wrap(
        self, grads: Updates, state: State, context: WrapperContext
    ) -> tuple[Outcome, State]:
        """Return an `Outcome` from `context`, and the wrapper's new state.

        The library fills in that state's `inner_state`. Schedules among the fields of
        `self` have been replaced by their values.
        """

    def eval_weights(self, state: State, weights: Params) -> Params | None:
        """Return the weights for `eval_params`, with `None` to keep the model's own.

        The default returns `None` for the whole pytree, so that `inner` decides.
        """
        return None

    @property
    def reads_gradients(self) -> bool:
        return not is_ours(self)  # `wrap` is given them, so assume that it does

    @property
    def averages(self) -> bool:
        return type(self).eval_weights is not AbstractWrapper.eval_weights

    def _inner_field(self, state: Any) -> str:
        for name in fields_of(state, Role.INNER):
            if declarations(type(state))[name].optimizer == "inner":
                return name
        raise TypeError(
            f"{type(self).__name__}: the state of a wrapper must be an `AbstractState` "
            "with a field `inner_state`."
        )

    def _child(self, inner_state: OptState, params: Params, model: PyTree) -> Child:
        """`inner`, with the weights and the reading of the model that it gets."""
        return Child(self.inner, inner_state, params, is_optional=self.passes_gradients)

    def _init_inner(self, params: Params, model: PyTree, key: Array | None) -> OptState:
        return self.inner._init(params, model, key)

    def _children(self, state: State, params: Params, model: PyTree) -> Sequence[Child]:
        if self.shares_state:
            return [self._child(state, params, model)]
        inner_state = getattr(state, self._inner_field(state))
        return [self._child(inner_state, params, model), *helpers(self, state)]

    def _init(self, params: Params, model: PyTree, key: Array | None) -> State:
        self._mask_members(model)  # a mask that does not fit fails now
        inner = self._child(None, params, model)
        reading = model if inner.model is None else inner.model
        inner = inner._replace(state=self._init_inner(inner.params, reading, key))
        if self.shares_state:
            return inner.state
        key = None if key is None else jax.random.fold_in(key, 1)
        rule = self._before_init(model)
        context = WrapperInitContext(rule, params, model, key, inner)
        state = self._first_state(rule.init_state(inner.state, context), key)
        self._inner_field(state)
        return _anchored(state, params)

    def _apply(
        self, grads: Updates, state: State, params: Params, call: Call
    ) -> tuple[PyTree, State]:
        state = self._started(state, params, call.model)
        if isinstance(state, AbstractAnchoredState) and not self.shares_state:
            call.need_params(self)
            state = _following_edits(state, params, call.model)
        own = None if self.shares_state else state
        wrapper, (inner, *_) = (
            self._at_step(own),
            self._children(state, params, call.model),
        )
        form = Want.STEPS if self.needs_step else call.want
        context = WrapperContext(
            wrapper, params, call.model, grads, own, call, inner, form
        )
        outcome, returned = wrapper.wrap(grads, state, context)
        results = outcome._finished()
        if self.shares_state:
            return results, outcome.inner_state
        new = self._next_state(returned, state, context._still(results))
        if isinstance(new, AbstractAnchoredState):
            new = _anchored(new, eqx.combine(call.moved(results, params), params))
        return results, self._completed(new, state, outcome.inner_state)

    def _completed(self, new: Any, old: Any, inner_state: OptState) -> Any:
        """`new` in the dtypes of `old`, which fills each `None`."""
        name = self._inner_field(old)
        new, old = (dataclasses.replace(x, **{name: None}) for x in (new, old))
        filled = eqx.combine(each(cast_like, new, old), old)
        return dataclasses.replace(filled, **{name: inner_state})

    def _views(self) -> Views:
        """Its own, and after them those of the optimizers inside."""
        hooked = (x for x in within(self) if isinstance(x, AbstractHooked))
        return [pair for x in hooked for pair in x._optional_field("views", ())]


def weights_to_evaluate(
    wrapper: AbstractWrapper[Any], state: Any, params: Params, model: PyTree
) -> Params | None:
    """The result of `eval_weights`, after any edit of the model since the last step."""
    state = wrapper._started(state, params, model)
    if isinstance(state, AbstractAnchoredState) and not wrapper.shares_state:
        state = _following_edits(state, params, model)
    return wrapper._at_step(state).eval_weights(state, jax.tree.map(as_operand, params))


def _anchored(state: Any, weights: Params) -> Any:
    if not (copies := fields_of(state, Role.COPY)):
        return state
    if not isinstance(state, AbstractAnchoredState):
        raise TypeError(
            f"{type(state).__name__} has a `Copy`, so it must be an "
            "`AbstractAnchoredState`."
        )
    copy, *_ = copies.values()
    anchor = each(lambda _, w: jnp.copy(w), copy, weights)
    return dataclasses.replace(state, anchor=anchor)


def _following_edits(state: Any, params: Params, model: PyTree) -> Any:
    """Move the copies as far as the weights were moved since the last step."""
    weights, anchors, stored = (
        leaves(params),
        leaves(state.anchor),
        as_reading(model).weights,
    )

    def follow(path: KeyPath, copy: Array) -> Array:
        anchor, info = widen(anchors[path]), jnp.finfo(stored[path].dtype)
        edit = widen(weights[path]) - anchor
        # What a rounding to the stored dtype can explain is no edit.
        slack = float(info.eps) * jnp.maximum(jnp.abs(anchor), float(info.tiny))
        return cast_like(jnp.where(jnp.abs(edit) > slack, copy + edit, copy), copy)

    copies = fields_of(state, Role.COPY)
    moved = {name: jax.tree.map_with_path(follow, x) for name, x in copies.items()}
    return dataclasses.replace(state, **moved)
