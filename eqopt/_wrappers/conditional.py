from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, TypeVar, runtime_checkable

import equinox as eqx
from jaxtyping import Array, ArrayLike, Int

from .._bases.wrapper import AbstractWrapper
from .._core.bridge import as_optimizer
from .._core.call import Call
from .._core.optimizer import AbstractOptimizer
from .._core.state import AbstractState, increment, zero_count
from .._core.walk import Part
from .._typing import PyTree
from ._when import as_predicate, when


@runtime_checkable
class ConditionFn(Protocol):
    """Says whether `inner` runs, given the number of calls so far."""

    def __call__(self, step: Int[Array, ""], **extra_args: Any) -> ArrayLike: ...


class ConditionallyMaskState(AbstractState):
    """The state of `ConditionallyMask`. `step` counts the calls, skipped ones too."""

    step: Int[Array, ""]
    inner_state: Any


class ConditionallyTransformState(AbstractState):
    """The state of `ConditionallyTransform`. `step` counts the calls."""

    inner_state: Any
    step: Int[Array, ""]


State = TypeVar("State", ConditionallyMaskState, ConditionallyTransformState)


class _AbstractConditional(AbstractWrapper[State]):
    should_transform_fn: eqx.AbstractVar[Callable[..., ArrayLike]]
    forward_extra_args: eqx.AbstractVar[bool]

    _state: ClassVar[Callable[..., Any]]
    _passes_gradients: ClassVar[bool]

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> State:
        inner_state = self.inner._init(params, model, key)
        return self._state(step=zero_count(), inner_state=inner_state)

    def _apply(
        self, grads: PyTree, state: State, params: PyTree, call: Call
    ) -> tuple[PyTree, State]:
        extra = call.extra_for(params) if self.forward_extra_args else {}
        runs = self.should_transform_fn(state.step, **extra)
        results, inner_state = when(
            as_predicate(runs, "should_transform_fn"),
            lambda: self.inner._apply(grads, state.inner_state, params, call),
            state.inner_state,
            params,
            call,
            otherwise=grads if self._passes_gradients else None,
        )
        return results, self._state(step=increment(state.step), inner_state=inner_state)

    def _parts(self, state: State, params: PyTree, model: PyTree) -> Sequence[Part]:
        return [Part(self.inner, state.inner_state, params)]


class ConditionallyMask(_AbstractConditional[ConditionallyMaskState]):
    """Run `inner` when a condition holds, and otherwise leave the weights alone.

    Args:
        inner: An optimizer or an Optax transformation.
        should_transform_fn: A `ConditionFn`.
        forward_extra_args: Whether the condition also gets the extra arguments.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.ConditionallyMask(eqopt.SGD(0.5), lambda step: step >= 100)
        >>> w = jnp.ones(2)
        >>> print(opt.step(w, w, opt.init(w))[0])
        [1. 1.]
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)
    should_transform_fn: Callable[..., ArrayLike]
    forward_extra_args: bool = eqx.field(default=False, static=True)

    _state: ClassVar[Callable[..., Any]] = ConditionallyMaskState
    _passes_gradients: ClassVar[bool] = False


class ConditionallyTransform(_AbstractConditional[ConditionallyTransformState]):
    """Run `inner` when a condition holds, and otherwise pass the gradients on.

    It is meant for a stage of a `Chain`.

    Args:
        inner: An optimizer or an Optax transformation.
        should_transform_fn: A `ConditionFn`.
        forward_extra_args: Whether the condition also gets the extra arguments.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> clip = eqopt.ClipByGlobalNorm(1.0)
        >>> early = eqopt.ConditionallyTransform(clip, lambda step: step < 100)
        >>> opt, w = eqopt.Chain(early, eqopt.SGD(1.0)), jnp.array([4.0])
        >>> print(opt.step(w, w, opt.init(w))[0])
        [3.]
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)
    should_transform_fn: Callable[..., ArrayLike]
    forward_extra_args: bool = eqx.field(default=False, static=True)

    _state: ClassVar[Callable[..., Any]] = ConditionallyTransformState
    _passes_gradients: ClassVar[bool] = True
