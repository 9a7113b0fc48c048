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
    r"""Step only where `inner`'s direction agrees with the gradient.

    $$k = [u g > 0], \qquad u \leftarrow \frac{k u}{\max(\text{mean}(k), 10^{-3})}$$

    The mean is over each leaf, or layer of a stack. Weight decay and stored momentum
    are not masked. The state is `inner`'s.

    From Liang et al., *Cautious Optimizers*, arXiv 2411.16085.

    Args:
        inner: An optimizer that gives its direction, rate and decay apart.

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
    r"""Decay a weight only where `inner`'s direction does not move it away from zero.

    $$w \leftarrow w - \eta (u + \lambda w [u w \ge 0])$$

    $\lambda$ and its mask are `inner`'s, and so is the state.

    From Chen et al., *Cautious Weight Decay*, arXiv 2510.12402.

    Args:
        inner: An optimizer that gives its direction, rate and decay apart.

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
