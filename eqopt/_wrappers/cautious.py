"""Wrappers that drop the part of a step whose sign disagrees with something."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from .._fields.checked import is_zero
from .._numerics.scalars import inner_product
from ..extend import (
    AbstractWrapper,
    Layout,
    Outcome,
    Step,
    Updates,
    WrapperContext,
    by_layer,
    each,
    widen,
)


def _agreement(direction: Array, x: Array) -> Array:
    """Has the sign of `direction * x`, also where that product would underflow."""
    return inner_product(jnp.sign(direction), widen(x))


class _AbstractCautious(AbstractWrapper[Any]):
    needs_step: ClassVar[bool] = True
    gives_step: ClassVar[bool] = True
    shares_state: ClassVar[bool] = True


class Cautious(_AbstractCautious):
    r"""Update only the elements where the optimizer's step agrees with the gradient.

    $$k = [u g > 0], \qquad u \leftarrow \frac{k u}{\max(\text{mean}(k), 10^{-3})}$$

    Here $u$ is the direction of `inner` and $g$ the gradient. The mean is over each
    parameter, or over each layer of stacked layers. Weight decay and stored momentum
    are not masked. The wrapper adds no state.

    From Liang et al., *Cautious Optimizers*, arXiv 2411.16085.

    Args:
        inner: One of eqopt's optimizers, or a `Chain` or `Route` that ends in them. An
            Optax transformation does not expose its learning rate and weight decay.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Cautious(eqopt.AdamW(1e-3))
    """

    reads_layers: ClassVar[bool] = True

    def wrap(
        self, grads: Updates, state: Any, context: WrapperContext
    ) -> tuple[Outcome, Any]:
        def agreeing(direction: Array, grad: Array) -> Array:
            agreement = _agreement(direction, grad)
            kept = (agreement > 0).astype(agreement.dtype)
            scale = 1 / jnp.maximum(jnp.sum(kept) / max(kept.size, 1), 1e-3)
            return direction * kept * scale

        def revise(
            grad: Array, step: Step | None, layout: Layout | None
        ) -> Step | None:
            if step is None:
                return None
            direction = by_layer(agreeing, layout)(step.direction, grad)
            return step._replace(direction=direction)

        outcome = context.run(grads)
        steps = each(revise, grads, outcome.steps, context.layouts)
        return outcome.with_steps(steps), state


class CautiousWeightDecay(_AbstractCautious):
    r"""Apply weight decay only where the step does not move a weight away from zero.

    $$w \leftarrow w - \eta (u + \lambda w [u w \ge 0])$$

    The direction $u$, the learning rate $\eta$, the weight decay $\lambda$ and its mask
    all come from `inner`. The wrapper adds no state.

    From Chen et al., *Cautious Weight Decay*, arXiv 2510.12402.

    Args:
        inner: One of eqopt's optimizers, or a `Chain` or `Route` that ends in them. An
            Optax transformation does not expose its learning rate and weight decay.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.CautiousWeightDecay(eqopt.SGD(1.0, weight_decay=0.5))
        >>> w = jnp.array([4.0, -4.0])
        >>> print(opt.step(jnp.ones(2), w, opt.init(w))[0])
        [ 1. -5.]
    """

    flattenable: ClassVar[bool] = True

    def wrap(
        self, grads: Updates, state: Any, context: WrapperContext
    ) -> tuple[Outcome, Any]:
        def revise(weight: Array, step: Step | None) -> Step | None:
            if step is None or is_zero(step.weight_decay):
                return step
            agreement = _agreement(step.direction, weight)
            decays = (agreement >= 0).astype(agreement.dtype)
            return step._replace(weight_decay=step.weight_decay * decays)

        outcome = context.run(grads)
        if not context.has_weights:  # so `inner` has no decay
            return outcome, state
        return outcome.with_steps(each(revise, context.weights, outcome.steps)), state
