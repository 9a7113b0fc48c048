"""The base of optimizers that change how one other optimizer is run."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._model.layers import as_reading
from .._model.views import Views
from .._numerics.arrays import cast_like, widen
from .._numerics.trees import each, leaves
from .._optax.bridge import as_optimizer
from .._protocol.call import Call, Want, no_direction
from .._protocol.node import Child, within
from .._protocol.optimizer import AbstractAround, AbstractOptimizer
from .._protocol.state import (
    AbstractAnchoredState,
    AbstractCountedState,
    Role,
    declarations,
    fields_of,
)
from .._typing import KeyPath, OptState, Params, PyTree, Updates
from .hooked import AbstractHooked
from .outcome import Outcome, WrapperContext, WrapperInitContext

State = TypeVar("State")


class WrapperState(AbstractCountedState):
    """The state of a wrapper that remembers nothing else."""

    inner_state: OptState


class AbstractWrapper(AbstractHooked[State], AbstractAround[State]):
    """The base of an optimizer that decides what happens around `inner`.

    `wrap` says whether `inner` runs, on what, and what becomes of its result. The state
    has a field `inner_state`, which the library keeps up to date.

    Attributes:
        inner: An optimizer or an Optax transformation.
        needs_step: Whether `wrap` reads `Outcome.steps`. An `inner` that has none is
            then refused.
        shares_state: Whether the state is `inner`'s own, with nothing around it. The
            wrapper then has no count, and so no schedules.
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)

    needs_step: ClassVar[bool] = False
    shares_state: ClassVar[bool] = False

    def init_state(self, inner_state: OptState, context: WrapperInitContext) -> State:
        """The state around `inner_state`. By default it is a `WrapperState`."""
        return cast(State, WrapperState(inner_state))

    @abc.abstractmethod
    def wrap(
        self, grads: Updates, state: State, context: WrapperContext
    ) -> tuple[Outcome, State]:
        """An outcome from `context`, and the next state apart from `inner`'s.

        Schedules among the fields of `self` have been replaced by their values.
        """

    def eval_weights(self, state: State, weights: Params) -> Params | None:
        """The weights for `eval_params`, with holes where they are the model's.

        The default, `None`, leaves that to `inner`.
        """
        return None

    @property
    def averages(self) -> bool:
        """Whether it averages the weights; by default, if it has `eval_weights`."""
        return type(self).eval_weights is not AbstractWrapper.eval_weights

    def __check_init__(self) -> None:
        name, inside = type(self).__name__, within(self.inner)
        if self.needs_step and not self.inner.gives_step:
            owners = [type(x).__name__ for x in inside if x.owns_weights]
            advice = f"Put {owners[0]} outside {name}." if owners else no_direction()
            raise ValueError(
                f"{name} cannot wrap {_lacking_step(self.inner)}. {advice}"
            )
        for shared in (type(x).__name__ for x in inside if x.exchanges):
            if self.guards:
                raise ValueError(
                    f"{name} would let one worker skip a step of {shared}, and the "
                    f"others wait for it. Put it inside: `{shared}({name}(...))`."
                )
        for detour in (type(x).__name__ for x in inside if x.takes_detours):
            if self.averages:
                raise ValueError(
                    f"{name} would average in the detours of {detour}. Put it inside: "
                    f"`{detour}({name}(...))`."
                )

    def _inner_field(self, state: Any) -> str:
        for name in fields_of(state, Role.INNER):
            if declarations(type(state))[name].optimizer == "inner":
                return name
        raise TypeError(
            f"{type(self).__name__}: the state of a wrapper must be an `AbstractState` "
            "with a field `inner_state`."
        )

    def _inner(self, state: Any, params: Params) -> Child:
        if not self.shares_state:
            state = getattr(state, self._inner_field(state))
        return Child(self.inner, state, params, is_optional=self.passes_gradients)

    def _init(self, params: Params, model: PyTree, key: Array | None) -> State:
        self._mask_members(model)  # a mask that does not fit fails now
        inner = Child(self.inner, self.inner._init(params, model, key), params)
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
        own = None if self.shares_state else state
        if isinstance(own, AbstractAnchoredState):
            call.need_params(self)
            own = state = _following_edits(own, params, call.model)
        rule, inner = self._at_step(own), self._inner(state, params)
        form = Want.STEPS if self.needs_step else call.want
        context = WrapperContext(
            rule, params, call.model, grads, own, call, inner, form
        )
        outcome, new = rule.wrap(grads, state, context)
        results = outcome._finished()
        if self.shares_state:
            return results, outcome.inner_state
        new = self._next_state(new, state)
        if isinstance(new, AbstractAnchoredState):
            new = _anchored(new, eqx.combine(call.moved(results, params), params))
        name = self._inner_field(state)
        new, old = (
            dataclasses.replace(cast(Any, x), **{name: None}) for x in (new, own)
        )
        new = eqx.combine(each(cast_like, new, old), old)
        return results, dataclasses.replace(new, **{name: outcome.inner_state})

    def _children(self, state: State, params: Params, model: PyTree) -> Sequence[Child]:
        return [self._inner(state, params)]

    def _helpers(self, state: State) -> Sequence[Child]:
        return () if self.shares_state else super()._helpers(state)

    def _readings(self, state: State) -> Mapping[str, ArrayLike]:
        return self.metrics(state) if self.shares_state else super()._readings(state)

    def _evaluated(self, state: State, params: Params, model: PyTree) -> Params | None:
        if isinstance(state, AbstractAnchoredState) and not self.shares_state:
            state = _following_edits(state, params, model)
        rule = self._at_step(None if self.shares_state else state)
        return rule.eval_weights(state, jax.tree.map(widen, params))

    def _views(self) -> Views:
        """Its own, and after them those of the optimizers inside."""
        hooked = (x for x in within(self) if isinstance(x, AbstractHooked))
        return [pair for x in hooked for pair in x._optional_field("views", ())]


def _lacking_step(optimizer: AbstractOptimizer[Any]) -> str:
    """The outermost optimizer that is to blame for giving no `Step`."""
    found = (x for x in within(optimizer) if not (x.gives_step or x._only_routes))
    return type(next(found, optimizer)).__name__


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
