import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, TypeVar, runtime_checkable

import equinox as eqx
from jaxtyping import Array, ArrayLike, Int

from ..extend import (
    AbstractState,
    AbstractWrapper,
    OptState,
    Outcome,
    Shared,
    Updates,
    WrapperContext,
    WrapperInitContext,
    increment,
    zero_count,
)
from ._predicate import as_predicate


@runtime_checkable
class ConditionFn(Protocol):
    """Says whether `inner` runs, given the number of calls so far."""

    def __call__(self, step: Int[Array, ""], **extra_args: Any) -> ArrayLike: ...


class ConditionallyMaskState(AbstractState):
    """The state of `ConditionallyMask`. `step` counts the calls, skipped ones too."""

    step: Shared[Int[Array, ""]]
    inner_state: OptState


class ConditionallyTransformState(AbstractState):
    """The state of `ConditionallyTransform`. `step` counts the calls."""

    inner_state: OptState
    step: Shared[Int[Array, ""]]


State = TypeVar("State", ConditionallyMaskState, ConditionallyTransformState)


class _AbstractConditional(AbstractWrapper[State]):
    should_transform_fn: eqx.AbstractVar[Callable[..., ArrayLike]]
    forward_extra_args: eqx.AbstractVar[bool]

    flattenable: ClassVar[bool] = True
    _state: ClassVar[Callable[..., Any]]

    def init_state(self, inner_state: OptState, context: WrapperInitContext) -> State:
        return self._state(step=zero_count(), inner_state=inner_state)

    def wrap(
        self, grads: Updates, state: State, context: WrapperContext
    ) -> tuple[Outcome, State]:
        def otherwise() -> tuple[Outcome, None]:
            idle = context.skip()
            return idle.with_steps(grads) if self.passes_gradients else idle, None

        extra = context.extra if self.forward_extra_args else {}
        runs = self.should_transform_fn(state.step, **extra)
        outcome, _ = context.cond(
            as_predicate(runs, "should_transform_fn"),
            lambda: (context.run(grads), None),
            otherwise,
        )
        return outcome, dataclasses.replace(state, step=increment(state.step))


class ConditionallyMask(_AbstractConditional[ConditionallyMaskState]):
    """Run `inner` when a condition holds, and otherwise skip the update.

    Args:
        inner: An optimizer or an Optax transformation.
        should_transform_fn: The condition: a function from the number of calls so far
            to a scalar bool. See `ConditionFn`.
        forward_extra_args: Whether the condition also gets the extra keyword arguments
            of `step` or `update`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.ConditionallyMask(eqopt.SGD(0.5), lambda step: step >= 100)
        >>> w = jnp.ones(2)
        >>> print(opt.step(w, w, opt.init(w))[0])
        [1. 1.]
    """

    should_transform_fn: Callable[..., ArrayLike]
    forward_extra_args: bool = eqx.field(default=False, static=True)

    _state: ClassVar[Callable[..., Any]] = ConditionallyMaskState


class ConditionallyTransform(_AbstractConditional[ConditionallyTransformState]):
    """Run `inner` when a condition holds, and otherwise pass the gradients on.

    Use it around a gradient transformation in a `Chain`, such as clipping. Around the
    optimizer itself, the raw gradients would be added to the parameters, so `step`
    raises an error. To skip an optimizer's steps, use `ConditionallyMask`.

    Args:
        inner: An optimizer or an Optax transformation.
        should_transform_fn: The condition: a function from the number of calls so far
            to a scalar bool. See `ConditionFn`.
        forward_extra_args: Whether the condition also gets the extra keyword arguments
            of `step` or `update`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> clip = eqopt.ClipByGlobalNorm(1.0)
        >>> early = eqopt.ConditionallyTransform(clip, lambda step: step < 100)
        >>> opt = eqopt.Chain(early, eqopt.SGD(1.0))
        >>> w = jnp.array([4.0])
        >>> print(opt.step(w, w, opt.init(w))[0])
        [3.]
    """

    should_transform_fn: Callable[..., ArrayLike]
    forward_extra_args: bool = eqx.field(default=False, static=True)

    _state: ClassVar[Callable[..., Any]] = ConditionallyTransformState
    passes_gradients: ClassVar[bool] = True
