"""Training steps that must change nothing: those a guard skips, and empty batches."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._inspect.metrics import metrics
from ..extend import (
    AbstractOptimizer,
    AbstractWrapper,
    Outcome,
    Updates,
    WrapperContext,
    within,
)
from .carry import Carry


class _UnlessEmpty(AbstractWrapper[Any]):
    shares_state: ClassVar[bool] = True

    def wrap(
        self, grads: Updates, state: Any, context: WrapperContext
    ) -> tuple[Outcome, Any]:
        outcome, _ = context.cond(
            context.extra["weight"] != 0,
            lambda: (context.run(grads), None),
            lambda: (context.skip(), None),
            usually=True,
        )
        return outcome, state


def unless_empty(opt: AbstractOptimizer[Any]) -> AbstractOptimizer[Any]:
    """`opt`, taking no step on a batch whose `weight` is 0 and whose mean is 0/0."""
    # MultiSteps leaves such a batch out itself, and workers must all take each step.
    is_exempt = any(x.pools_batches or x.exchanges for x in within(opt))
    return opt if is_exempt else _UnlessEmpty(opt)


def keeping_layers(
    opt: AbstractOptimizer[Any], old: Carry, new: Carry, weight: Array | None
) -> Carry:
    """`new`, with the old running statistics if the batch was skipped or is empty."""
    if old.layers is None:
        return new
    before, after = (metrics(opt, x.state).get("skipped") for x in (old, new))
    reasons = [] if weight is None else [weight == 0]
    reasons += [] if after is None else [after != before]
    if not reasons:
        return new
    is_dropped = jnp.stack(reasons).any()
    kept = jax.tree.map(
        lambda x, y: jnp.where(is_dropped, x, y), old.layers, new.layers
    )
    return new._replace(layers=kept)
