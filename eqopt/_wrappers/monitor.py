from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from ..extend import (
    AbstractCountedState,
    AbstractWrapper,
    Layout,
    OptState,
    Outcome,
    Size,
    Summary,
    Updates,
    WrapperContext,
    WrapperInitContext,
    cast_like,
    divide,
    each,
    widen,
)


class MonitorState(AbstractCountedState):
    """The state of `Monitor`: each leaf's latest norms, with one for each layer."""

    grad_norm: Summary
    update_norm: Summary
    weight_norm: Summary
    inner_state: OptState


@jax.jit  # so that it is traced once for each shape
def _norms(old: Array, x: Array | None) -> Array:
    """The norm over the axes that `old` lacks, free of overflow. `None` gives 0."""
    if x is None:
        return jnp.zeros_like(old)
    x, axes = jnp.abs(widen(lax.stop_gradient(x))), tuple(range(old.ndim, x.ndim))
    peak = jnp.max(x, axes, initial=0, keepdims=True)
    size = peak * jnp.sqrt(jnp.sum(divide(x, peak) ** 2, axes, keepdims=True))
    size = jnp.where(jnp.isfinite(peak), size, peak)
    return cast_like(size.squeeze(axes), old)


class Monitor(AbstractWrapper[MonitorState]):
    """Log each parameter's gradient norm, update norm and weight norm in `metrics`.

    Their keys are `monitor/grad_norm/PATH`, `monitor/update_norm/PATH` and
    `monitor/weight_norm/PATH`. A parameter that holds stacked layers has a norm for
    each layer. The weight is the one before the step, and the update is how far the
    step moved it. Parameters that `inner` freezes are left out. Inside `MultiSteps`,
    `Monitor` sees the accumulated gradient; outside, it sees each microbatch's.

    Args:
        inner: An optimizer or an Optax transformation.
        every: How often to compute the norms: at the first step, and at each multiple
            of this number.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Monitor(eqopt.SGD(0.5))
        >>> w = {"a": jnp.array([3.0, 4.0])}
        >>> w, state = opt.step(w, w, opt.init(w))
        >>> print(eqopt.metrics(opt, state)["monitor/update_norm/a"])
        2.5
    """

    every: Size = eqx.field(default=1, static=True)

    reads_gradients: ClassVar[bool] = True  # pyright: ignore[reportIncompatibleMethodOverride]

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> MonitorState:
        def blank(weight: Array, layout: Layout | None) -> Array:
            shape = weight.shape[: 0 if layout is None else layout.stacked]
            return jnp.zeros(shape, weight.real.dtype)

        norms = each(blank, context.trained, context.layouts)
        return MonitorState(norms, norms, norms, inner_state)

    def wrap(
        self, grads: Updates, state: MonitorState, context: WrapperContext
    ) -> tuple[Outcome, MonitorState]:
        outcome, before = context.run(grads), context.weights
        after = outcome.weights
        old = state.grad_norm, state.update_norm, state.weight_norm

        def measure() -> tuple[Summary, ...]:
            updates = each(jnp.subtract, after, before)
            return tuple(each(_norms, old[0], x) for x in (grads, updates, before))

        is_due = (context.count == 0) | ((context.count + 1) % self.every == 0)
        new = measure() if self.every == 1 else lax.cond(is_due, measure, lambda: old)
        return outcome, MonitorState(new[0], new[1], new[2], outcome.inner_state)

    def metrics(self, state: MonitorState) -> dict[str, ArrayLike]:
        return {
            f"monitor/{name}/{_dotted(path)}".rstrip("/"): norms
            for name in ("grad_norm", "update_norm", "weight_norm")
            for path, norms in jax.tree.leaves_with_path(getattr(state, name))
        }


def _dotted(path: tuple[object, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
