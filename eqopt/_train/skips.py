"""Training steps that must change nothing: those a guard skips, and empty batches."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from .._inspect.metrics import metrics
from .._numerics.norm import all_finite
from ..extend import (
    AbstractOptimizer,
    AbstractWrapper,
    Outcome,
    Updates,
    WrapperContext,
    within,
)
from .carry import Carry
from .loss import Evaluation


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
    stages = within(opt)
    if workers := [x for x in stages if x.exchanges]:
        # The others wait for this worker, so only its local step is left out.
        def local(x: Any) -> Any:
            if not is_worker(x):
                return x
            return dataclasses.replace(x, inner=unless_empty(x.inner))

        def is_worker(x: Any) -> bool:
            return isinstance(x, AbstractWrapper) and any(x is y for y in workers)

        return jax.tree.map(local, opt, is_leaf=is_worker)
    # MultiSteps leaves such a batch out itself.
    return opt if any(x.pools_batches for x in stages) else _UnlessEmpty(opt)


def check_layers_can_be_kept(opt: AbstractOptimizer[Any]) -> None:
    """Refuse a guard that finds a spike only after its statistics were taken in."""
    for outer in filter(lambda x: x.pools_batches, within(opt)):
        for inner in filter(lambda x: x.guards and x._judges_loss, within(outer)):
            name = type(inner).__name__
            raise ValueError(
                f"{name} inside {type(outer).__name__} would skip a spike only after "
                "its batch has changed the model's running statistics. Put "
                f"{name} outside, or accumulate with `microbatches=k`."
            )


def keeping_layers(
    opt: AbstractOptimizer[Any], old: Carry, new: Carry, found: Evaluation
) -> Carry:
    """`new`, with the old running statistics if the batch was skipped or is empty."""
    if old.layers is None:
        return new
    before, after = (metrics(opt, x.state).get("skipped") for x in (old, new))
    # A guard inside MultiSteps, or Optax's, does not report this batch.
    reasons = [~all_finite((found.value, found.mean))]
    reasons += [found.extra["weight"] == 0] if "weight" in found.extra else []
    reasons += [] if after is None else [after != before]
    is_dropped = jnp.stack(reasons).any()
    kept = jax.tree.map(
        lambda x, y: jnp.where(is_dropped, x, y), old.layers, new.layers
    )
    return new._replace(layers=kept)
