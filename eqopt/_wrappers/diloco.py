from collections.abc import Hashable
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from ..extend import (
    AbstractAnchoredState,
    AbstractCountedState,
    AbstractWrapper,
    Copy,
    Decay,
    NonNegative,
    OptState,
    Outcome,
    Params,
    Shared,
    Size,
    Updates,
    WrapperContext,
    WrapperInitContext,
    cast_like,
    each,
    zero_count,
    zeros_like,
)


class DiLoCoState(AbstractCountedState, AbstractAnchoredState):
    """The state of `DiLoCo`: `inner`'s, `slow` weights, and this worker's momentum."""

    inner_state: OptState
    steps_since_sync: Shared[Int[Array, ""]]
    slow: Copy
    trace: Updates


class DiLoCo(AbstractWrapper[DiLoCoState]):
    r"""Take local steps, and use the model's change as an outer gradient (local SGD).

    Every `sync_period` steps, slow weights $s$ take a Nesterov step along that outer
    gradient $d$, and the model continues from them:

    $$d = s - w, \qquad b \leftarrow \mu b + d, \qquad
    w \leftarrow s \leftarrow \text{mean}_\text{workers}(s - \alpha (d + \mu b))$$

    `inner`'s state is kept. `eval_params` gives $s$, so end a run on a multiple of
    `sync_period`. With one worker and no momentum this is `Lookahead`.

    From Douillard et al., *DiLoCo: Distributed Low-Communication Training of Language
    Models*, arXiv 2311.08105.

    Args:
        inner: An optimizer or an Optax transformation.
        sync_period: The number of steps from one outer step to the next.
        outer_lr: The learning rate $\alpha$ of the outer step.
        outer_momentum: The momentum $\mu$ of the outer step.
        axis_name: The axis of the `jax.shard_map` that the step runs in, along which
            the workers lie. Workers do not communicate between outer steps. By default
            there is one worker.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.DiLoCo(
        ...     eqopt.SGD(1.0), sync_period=2, outer_lr=0.5, outer_momentum=0.5
        ... )
        >>> w = jnp.zeros(())
        >>> state = opt.init(w)
        >>> for _ in range(2):
        ...     w, state = opt.step(jnp.ones(()), w, state)
        ...     print(w)
        -1.0
        -1.5
    """

    sync_period: Size
    outer_lr: NonNegative
    outer_momentum: Decay
    _: KW_ONLY
    axis_name: Hashable = eqx.field(default=None, static=True)

    flattenable: ClassVar[bool] = True
    owns_weights: ClassVar[bool] = True

    @property
    def exchanges(self) -> bool:
        return self.axis_name is not None

    def _model_axes(self) -> set[Hashable]:
        return {self.axis_name}

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> DiLoCoState:
        slow = context.trained
        return DiLoCoState(inner_state, zero_count(), slow, each(zeros_like, slow))

    def wrap(
        self, grads: Updates, state: DiLoCoState, context: WrapperContext
    ) -> tuple[Outcome, DiLoCoState]:
        def descend(gap: Array, trace: Array, slow: Array) -> Array:
            ahead = gap + self.outer_momentum * trace
            return cast_like(slow - self.outer_lr * ahead, slow)

        def accumulate(gap: Array, trace: Array) -> Array:
            return cast_like(self.outer_momentum * trace + gap, trace)

        def shared(own: Array) -> Array:
            # The select gives the mean the type of an array that each worker has apart.
            return jnp.where(True, lax.pmean(own, self.axis_name), own)

        def sync() -> tuple[Outcome, Any]:
            gaps = each(lambda w, slow: slow - w, fast.weights, state.slow)
            trace = each(accumulate, gaps, state.trace)
            slow = each(descend, gaps, trace, state.slow)
            # The step is linear, so the mean can come last. There it also brings
            # together workers whose slow weights differ.
            slow = each(shared, slow) if self.exchanges else slow
            return fast.with_weights(slow), eqx.combine((slow, trace), old)

        fast, steps = context.run(grads), state.steps_since_sync + 1
        is_due, old = steps >= self.sync_period, (state.slow, state.trace)
        outcome, new = context.cond(is_due, sync, lambda: (fast, old))
        steps = jnp.where(is_due, 0, steps)
        return outcome, DiLoCoState(outcome.inner_state, steps, *new)

    def eval_weights(self, state: DiLoCoState, weights: Params) -> Params:
        return state.slow
