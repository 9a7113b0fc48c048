import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from .._bases.wrapper import AbstractWrapper
from .._core.arrays import cast_like, widen, working_dtype, zeros_like
from .._core.bridge import as_optimizer
from .._core.call import Call
from .._core.fields import POSITIVE, Schedule
from .._core.optimizer import AbstractOptimizer
from .._core.state import AbstractState, increment, zero_count
from .._core.trees import dotted, each, is_none
from .._core.walk import Part
from .._precision.codec import Stored, is_compressed, load, store
from .._precision.rounding import fold
from .._typing import KeyPath, PyTree
from ._when import as_predicate, when


class MultiStepsState(AbstractState):
    """The state of `MultiSteps`.

    Attributes:
        mini_step: How many gradients the current window holds.
        gradient_step: How many windows have ended.
        acc_grads: Their mean or sum. While `mini_step` is 0 it is the last window's,
            since zeroing it would cost a pass over memory.
        skip_state: What `should_skip_update_fn` returned last.
    """

    mini_step: Int[Array, ""]
    gradient_step: Int[Array, ""]
    inner_opt_state: Any
    acc_grads: PyTree
    skip_state: PyTree = ()


class MultiSteps(AbstractWrapper[MultiStepsState]):
    """Accumulate gradients, and run `inner` once on every `k` of them.

    Within one window the same leaves must have gradients.

    Args:
        inner: An optimizer or an Optax transformation.
        every_k_schedule: `k`, or a function from the number of windows so far to `k`.
        use_grad_mean: Whether `inner` gets the mean of the gradients, or their sum.
        should_skip_update_fn: A `ShouldSkipUpdateFunction`. A gradient that it rejects
            is left out, and the window waits for another.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.MultiSteps(eqopt.SGD(1.0), 2), jnp.zeros(())
        >>> state = opt.init(w)
        >>> for g in 1.0, 3.0:
        ...     w, state = opt.step(jnp.array(g), w, state)
        ...     print(w, opt.has_updated(state))
        0.0 False
        -2.0 True
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)
    every_k_schedule: Annotated[int | Int[ArrayLike, ""] | Schedule, POSITIVE]
    use_grad_mean: bool = eqx.field(default=True, static=True)
    should_skip_update_fn: Callable[..., tuple[ArrayLike, PyTree]] | None = None

    def has_updated(self, state: MultiStepsState) -> Bool[Array, ""]:
        """Whether a window has just ended, so that `inner` ran."""
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def _init(
        self, params: PyTree, model: PyTree, key: Array | None
    ) -> MultiStepsState:
        acc_grads, skip_state = jax.tree.map(zeros_like, params), ()
        if self.should_skip_update_fn is not None:
            _, shapes = eqx.filter_eval_shape(
                self.should_skip_update_fn, acc_grads, zero_count(), params
            )
            skip_state = jax.tree.map(jnp.zeros_like, shapes)
        inner_state = self.inner._init(params, model, key)
        return MultiStepsState(
            zero_count(), zero_count(), inner_state, acc_grads, skip_state
        )

    def _apply(
        self, grads: PyTree, state: MultiStepsState, params: PyTree, call: Call
    ) -> tuple[PyTree, MultiStepsState]:
        if self.should_skip_update_fn is None:
            return self._accumulate(grads, state, params, call)
        should_skip, log = self.should_skip_update_fn(
            grads, state.gradient_step, params if call.has_params else None
        )
        log = jax.tree.map(cast_like, log, state.skip_state)
        state = dataclasses.replace(state, skip_state=log)
        return when(
            jnp.logical_not(as_predicate(should_skip, "should_skip_update_fn")),
            lambda: self._accumulate(grads, state, params, call),
            state,
            params,
            call,
        )

    def _accumulate(
        self, grads: PyTree, state: MultiStepsState, params: PyTree, call: Call
    ) -> tuple[PyTree, MultiStepsState]:
        n, k = state.mini_step, self.every_k_schedule
        k = k(state.gradient_step) if callable(k) else k

        def add(
            path: KeyPath, grad: Array | None, old: Stored, weight: Array
        ) -> Stored:
            if grad is None:
                return old
            grad, acc = widen(grad), load(old, working_dtype(weight))
            share = 1 / (n + 1).astype(acc.real.dtype)
            new = acc + (grad - acc) * share if self.use_grad_mean else acc + grad
            # Selecting, not scaling by zero, so that a NaN does not outlive its window.
            new = cast_like(jnp.where(n == 0, grad, new), acc)
            if not is_compressed(old):
                return new
            return store(new, old, fold(state.gradient_step, n, dotted(path)))

        acc_grads = jax.tree.map_with_path(
            add, grads, state.acc_grads, params, is_leaf=is_none
        )

        def take() -> tuple[PyTree, Any]:
            # Loaded in the branch, or a compressed window would be copied as float32.
            window = each(
                lambda _, acc, w: load(acc, working_dtype(w)), grads, acc_grads, params
            )
            return self.inner._apply(window, state.inner_opt_state, params, call)

        is_last = n + 1 >= k
        results, inner_state = when(is_last, take, state.inner_opt_state, params, call)
        return results, MultiStepsState(
            jnp.where(is_last, 0, n + 1),
            jnp.where(is_last, increment(state.gradient_step), state.gradient_step),
            inner_state,
            acc_grads,
            state.skip_state,
        )

    def _parts(
        self, state: MultiStepsState, params: PyTree, model: PyTree
    ) -> Sequence[Part]:
        return [Part(self.inner, state.inner_opt_state, params)]
