import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from .._fields.checked import POSITIVE, Schedule
from .._numerics.rounding import fold
from .._numerics.scalars import scalar
from .._numerics.trees import dotted, is_none
from .._precision.codec import Stored, is_compressed, load, store
from .._protocol.state import Accumulator
from .._protocol.windows import Window, any_open, windows
from .._typing import KeyPath, PyTree
from ..extend import (
    AbstractState,
    AbstractWrapper,
    Inner,
    OptState,
    Outcome,
    Shared,
    Updates,
    WrapperContext,
    WrapperInitContext,
    cast_like,
    divide,
    each,
    increment,
    zero_count,
    zeros_like,
)
from ._predicate import as_predicate


class MultiStepsState(AbstractState):
    """The state of `MultiSteps`.

    Attributes:
        mini_step: How many gradients have been accumulated since the last update.
        gradient_step: How many accumulations have been completed.
        acc_grads: The mean or sum of the accumulated gradients. While `mini_step` is 0
            it still holds the previous result, since zeroing it would cost a pass over
            memory.
        skip_state: What `should_skip_update_fn` returned last.
        acc_value: The mean or sum of the accumulated losses.
        acc_weight: The sum of the microbatches' `weight` arguments, or -1 if each
            counts as 1.
        value_weight: The same sum, over the microbatches that came with a loss.
        skipped: How many gradients were rejected in all.
        skipped_in_a_row: How many gradients in a row, up to the last, were rejected.
    """

    mini_step: Shared[Int[Array, ""]]
    gradient_step: Shared[Int[Array, ""]]
    inner_opt_state: Inner
    acc_grads: Accumulator
    skip_state: Shared[PyTree] = ()
    _: KW_ONLY
    acc_value: Shared[Any] = None
    acc_weight: Shared[Any] = None
    value_weight: Shared[Any] = None
    skipped: Shared[Any] = None
    skipped_in_a_row: Shared[Any] = None


def with_totals(state: MultiStepsState) -> MultiStepsState:
    """`state` with the first values of the fields that Optax's lacks."""
    zero = scalar(0, eqx.filter(state.acc_grads, eqx.is_inexact_array))
    none = jnp.zeros_like(state.mini_step)
    return dataclasses.replace(
        state,
        acc_value=zero,
        acc_weight=zero - 1,
        value_weight=zero,
        skipped=none,
        skipped_in_a_row=none,
    )


class MultiSteps(AbstractWrapper[MultiStepsState]):
    """Gradient accumulation: run `inner` once for every `k` gradients.

    The loss, passed as `value`, is accumulated in the same way. A gradient of `None`
    counts as zero, and a parameter whose `k` gradients are all `None` is not updated.

    The extra argument `weight`, such as a number of tokens, weights a microbatch in the
    mean. A gradient with a weight of 0 is left out, even if it is NaN. If all `k`
    weights are 0, no step is taken. `flush` applies the gradients accumulated so far,
    for example at the end of an epoch.

    Args:
        inner: An optimizer or an Optax transformation.
        every_k_schedule: The number `k` of gradients to accumulate, or a function from
            the number of completed accumulations to `k`.
        use_grad_mean: Whether `inner` gets the mean of the gradients, or their sum.
        should_skip_update_fn: A test such as `skip_not_finite`; see
            `ShouldSkipUpdateFunction`. A gradient that it rejects, or whose loss is not
            finite, is left out and does not count towards `k`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.MultiSteps(eqopt.SGD(1.0), every_k_schedule=2)
        >>> w = jnp.zeros(())
        >>> state = opt.init(w)
        >>> for g in 1.0, 3.0:
        ...     w, state = opt.step(jnp.array(g), w, state)
        ...     print(w, opt.has_updated(state))
        0.0 False
        -2.0 True
    """

    every_k_schedule: Annotated[int | Int[ArrayLike, ""] | Schedule, POSITIVE]
    use_grad_mean: bool = eqx.field(default=True, static=True)
    should_skip_update_fn: Callable[..., tuple[ArrayLike, PyTree]] | None = None

    flattenable: ClassVar[bool] = True

    @property
    def guards(self) -> bool:
        return self.should_skip_update_fn is not None

    @property
    def pools_batches(self) -> bool:
        return not isinstance(self.every_k_schedule, int) or self.every_k_schedule > 1

    def has_updated(self, state: MultiStepsState) -> Bool[Array, ""]:
        """Whether the last call completed an accumulation, so that `inner` ran."""
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> MultiStepsState:
        acc_grads, skip_state = jax.tree.map(zeros_like, context.weights), ()
        if self.should_skip_update_fn is not None:
            _, shapes = eqx.filter_eval_shape(
                self.should_skip_update_fn, acc_grads, zero_count(), context.weights
            )
            skip_state = jax.tree.map(jnp.zeros_like, shapes)
        return with_totals(
            MultiStepsState(
                zero_count(), zero_count(), inner_state, acc_grads, skip_state
            )
        )

    def wrap(
        self, grads: Updates, state: MultiStepsState, context: WrapperContext
    ) -> tuple[Outcome, MultiStepsState]:
        if self.should_skip_update_fn is None:
            return self._accumulate(grads, state, context)
        skips, log = self.should_skip_update_fn(
            grads, state.gradient_step, context.weights if context.has_weights else None
        )
        skips = jnp.asarray(as_predicate(skips, "should_skip_update_fn"), bool)
        skips |= jnp.logical_not(context._has_sound_numbers())
        state = dataclasses.replace(
            state,
            inner_opt_state=None,
            skip_state=jax.tree.map(cast_like, log, state.skip_state),
            skipped=jnp.where(skips, increment(state.skipped), state.skipped),
            skipped_in_a_row=jnp.where(skips, increment(state.skipped_in_a_row), 0),
        )
        return context.cond(
            ~skips,
            lambda: self._accumulate(grads, state, context),
            lambda: (context.skip(), state),
            usually=True,
        )

    def metrics(self, state: MultiStepsState) -> dict[str, ArrayLike]:
        found: dict[str, ArrayLike] = {"steps": state.gradient_step}
        if self.should_skip_update_fn is not None:
            found |= dict(
                skipped=state.skipped, skipped_in_a_row=state.skipped_in_a_row
            )
        if isinstance(state.skip_state, dict) and "num_not_finite" in state.skip_state:
            found["num_not_finite"] = state.skip_state["num_not_finite"]
        return found

    def _window(self, state: MultiStepsState) -> Window:
        return Window(state.mini_step > 0, state.acc_value)

    def _added(self, acc: Array, x: Array, before: Array, weight: Array) -> Array:
        """The mean or sum `acc`, whose weight is `before`, with `x` in it."""
        share = divide(weight, before + weight).astype(acc.dtype)
        x = x.astype(acc.dtype)
        new = acc + (x - acc) * share if self.use_grad_mean else acc + x
        # Selecting, not scaling by zero, so that a NaN does not outlive its window.
        first = jnp.where(weight > 0, x, 0)
        return cast_like(
            jnp.where(before == 0, first, jnp.where(weight > 0, new, acc)), acc
        )

    def _accumulate(
        self, grads: Updates, state: MultiStepsState, context: WrapperContext
    ) -> tuple[Outcome, MultiStepsState]:
        n, k, objective = state.mini_step, self.every_k_schedule, context.objective
        k = k(state.gradient_step) if callable(k) else k
        extra = context._call.extra
        flushes = extra.get("flush") is True
        weight = _weight(extra.get("weight"), state.acc_weight)
        before = jnp.where((n == 0) | (state.acc_weight < 0), n, state.acc_weight)

        def add(
            path: KeyPath, grad: Array | None, old: Stored, trains: bool, dtype: Any
        ) -> Stored | None:
            if grad is None and not trains:
                return None
            acc = load(old, dtype)
            grad = jnp.zeros_like(acc) if grad is None else grad
            new = self._added(acc, grad, before, weight)
            if not is_compressed(old):
                return new
            return store(new, old, fold(state.gradient_step, n, dotted(path)))

        olds = state.acc_grads, context.trains, context.dtypes
        added = jax.tree.map_with_path(add, grads, *olds, is_leaf=is_none)
        added = context._unless_dropped(added, state.acc_grads)
        value, valued = state.acc_value, jnp.where(n == 0, 0, state.value_weight)
        if objective.has("value"):
            value = self._added(value, objective.value, valued, weight)
            valued += weight

        def take() -> tuple[Outcome, None]:
            # Loaded in the branch, or a compressed window would be copied as float32.
            window = each(
                lambda dtype, x: x if x is None else load(x, dtype),
                context.dtypes,
                added,
            )
            pooled = objective.pooled(value if objective.has("value") else None, window)
            # A leaf without a gradient now may have had one earlier in the window.
            had_one = each(
                lambda x, g: (
                    (x != 0).any() if g is None or (flushes and not inside) else None
                ),
                window,
                grads,
            )
            # A MultiSteps further in needs the window's weight, and to hear of a flush.
            told = {
                name: x
                for name, x in extra.items()
                if inside or name not in ("flush", "has_batch")
            }
            if extra.get("weight") is not None:
                told["weight"] = (before + weight) / jnp.asarray(k).astype(weight.dtype)
            call = dataclasses.replace(context._call, extra=told)
            outcome = dataclasses.replace(context, _call=call).run(
                window,
                objective=pooled if self.pools_batches else objective,
                where=had_one,
            )
            return outcome, None

        # A flush is no call of its own, unless it brings a window from further out.
        inside = windows(context._inner, context._model) if flushes else []
        is_last = (n > 0) | (weight > 0) if flushes else n + 1 >= k
        has_mean = extra.get("weight") is None or before + weight != 0
        outcome, _ = context.cond(
            (is_last & has_mean) | any_open(inside),
            take,
            lambda: (context.skip(), None),
        )
        ended = jnp.where(is_last, increment(state.gradient_step), state.gradient_step)
        return outcome, dataclasses.replace(
            state,
            mini_step=jnp.where(is_last | flushes, 0, n + 1),
            gradient_step=ended,
            acc_grads=eqx.combine(added, state.acc_grads),
            acc_value=value,
            acc_weight=before + weight,
            value_weight=valued,
        )


def _weight(given: ArrayLike | None, like: Array) -> Array:
    if given is not None and jnp.shape(given) != ():
        raise ValueError(
            f"MultiSteps: `weight` must be a scalar, but has shape {jnp.shape(given)}. "
            "Take its sum."
        )
    return jnp.asarray(1 if given is None else given).astype(like.dtype)
