import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._core.arrays import cast_like, widen
from .._core.bridge import as_optimizer
from .._core.call import Call
from .._core.fields import NonNegative, Size, resolve_schedules
from .._core.optimizer import AbstractOptimizer
from .._core.state import AbstractCountedState, increment, zero_count
from .._core.trees import each, leaves, only
from .._core.walk import Part
from .._typing import PyTree
from ..control import maybe_do
from ._evaluated import AbstractEvaluated, restarted, unfrozen


class LookaheadState(AbstractCountedState):
    """The state of `Lookahead`: `inner`'s, and the `slow` weights."""

    fast_state: Any
    steps_since_sync: Int[Array, ""]
    slow: PyTree


class Lookahead(AbstractEvaluated[LookaheadState]):
    r"""Every few steps, move slow weights towards the model, and go on from them.

    $$s \leftarrow s + \alpha (w - s), \qquad w \leftarrow s$$

    The model holds the fast weights $w$, and `eval_params` gives the slow ones.

    From Zhang et al., *Lookahead Optimizer: k steps forward, 1 step back*,
    arXiv 1907.08610.

    Args:
        inner: An optimizer or an Optax transformation.
        sync_period: The number of steps from one such move to the next.
        slow_step_size: $\alpha$.
        reset_state: Whether `inner` then starts afresh, its schedules too.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.Lookahead(eqopt.SGD(1.0), 2, 0.25), jnp.zeros(())
        >>> state = opt.init(w)
        >>> for _ in range(2):
        ...     w, state = opt.step(jnp.ones(()), w, state)
        ...     print(w)
        -1.0
        -0.5
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)
    sync_period: Size
    slow_step_size: NonNegative
    reset_state: bool = eqx.field(default=False, static=True)

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> LookaheadState:
        fast_state = self.inner._init(params, model, key)
        slow = jax.tree.map(widen, unfrozen(self.inner, fast_state, params, model))
        return LookaheadState(fast_state, zero_count(), slow, count=zero_count())

    def _apply(
        self, grads: PyTree, state: LookaheadState, params: PyTree, call: Call
    ) -> tuple[PyTree, LookaheadState]:
        call.need_params(self)
        share = resolve_schedules(self, state.count).slow_step_size

        def sync(carry: tuple[PyTree, PyTree, Any]) -> tuple[PyTree, PyTree, Any]:
            results, slow, fast_state = carry
            met = each(
                lambda s, w: cast_like(s + share * (widen(w) - s), s),
                only(slow, leaves(results)),
                call.weights_after(results, params),
            )
            if self.reset_state:
                weights = eqx.combine(each(cast_like, met, params), params)
                fast_state = restarted(self.inner, fast_state, weights, call.model)
            results = each(cast_like, call.emit_weights(met, params), results)
            return results, eqx.combine(met, slow), fast_state

        results, fast_state = self.inner._apply(grads, state.fast_state, params, call)
        steps = state.steps_since_sync + 1
        is_due = steps >= self.sync_period
        results, slow, fast_state = maybe_do(
            is_due, sync, (results, state.slow, fast_state)
        )
        return results, dataclasses.replace(
            state,
            fast_state=fast_state,
            steps_since_sync=jnp.where(is_due, 0, steps),
            slow=slow,
            count=increment(state.count),
        )

    def _evaluated(self, state: LookaheadState, params: PyTree) -> PyTree:
        return state.slow

    def _parts(
        self, state: LookaheadState, params: PyTree, model: PyTree
    ) -> Sequence[Part]:
        return [Part(self.inner, state.fast_state, params)]
