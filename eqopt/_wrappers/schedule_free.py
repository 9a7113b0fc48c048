from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._numerics.dither import dithered_sum
from .._numerics.scalars import scalar
from .._numerics.trees import unzip
from ..extend import (
    AbstractAnchoredState,
    AbstractCountedState,
    AbstractWrapper,
    Copy,
    Inner,
    NonNegative,
    OptState,
    Outcome,
    Params,
    Positive,
    Shared,
    Step,
    Summary,
    Updates,
    WrapperContext,
    WrapperInitContext,
    cast_like,
    divide,
    each,
    lined_up,
)
from ._steps import layer_rates, layer_zeros


class ScheduleFreeState(AbstractCountedState, AbstractAnchoredState):
    """The state of `ScheduleFree`.

    Attributes:
        b1: The value with which the model's weights were last interpolated.
        weight_sum: $S$, for each parameter or layer, since their learning rates may
            differ.
        max_lr: The largest learning rate so far, for each parameter or layer.
        z: The iterate that takes the steps.
    """

    b1: Shared[Float[Array, ""]]
    weight_sum: Summary
    max_lr: Summary
    base_optimizer_state: Inner
    z: Copy


class ScheduleFree(AbstractWrapper[ScheduleFreeState]):
    r"""Schedule-free training: average the iterates, with no learning rate decay.

    The model holds $y$, where gradients are taken, and `eval_params` gives $x$. With
    `inner`'s step $d$ and the largest learning rate so far, $\hat\eta$:

    $$z \leftarrow z + d, \qquad S \leftarrow S + \hat\eta^p, \qquad
    x \leftarrow x + \frac{\hat\eta^p}{S} (z - x), \qquad
    y = \beta_1 x + (1 - \beta_1) z$$

    From Defazio et al., *The Road Less Scheduled*, arXiv 2405.15682.

    Args:
        inner: An optimizer without momentum. Any warm-up goes in its schedule.
        b1: The interpolation $\beta_1$ between $z$ and $x$, which takes the place of
            momentum.
        weight_lr_power: The power $p$ of the learning rate that weights each step in
            the average.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.ScheduleFree(eqopt.SGD(1.0), b1=0.5)
        >>> w = jnp.zeros(())
        >>> state = opt.init(w)
        >>> for _ in range(2):
        ...     w, state = opt.step(jnp.ones(()), w, state)
        >>> print(w, eqopt.eval_params(opt, state, w))
        -1.75 -1.5
    """

    b1: Positive = 0.9
    weight_lr_power: NonNegative = 2.0

    flattenable: ClassVar[bool] = True
    needs_step: ClassVar[bool] = True
    owns_weights: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if isinstance(self.b1, int | float) and self.b1 > 1:
            raise ValueError(
                f"ScheduleFree: `b1` must be in (0, 1], but got {self.b1}."
            )

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> ScheduleFreeState:
        z = context.trained
        weight_sum, max_lr = (each(layer_zeros, z, context.layouts) for _ in range(2))
        return ScheduleFreeState(scalar(self.b1, z), weight_sum, max_lr, inner_state, z)

    def wrap(
        self, grads: Updates, state: ScheduleFreeState, context: WrapperContext
    ) -> tuple[Outcome, ScheduleFreeState]:
        def advance(y: Array, step: Step, z: Array, total: Array, top: Array) -> Any:
            top = jnp.maximum(top, layer_rates(step, top))
            weight = cast_like(top**self.weight_lr_power, total)
            share, ratio = (
                lined_up(divide(weight, total + weight), y.ndim),
                self.b1 / state.b1,
            )
            pull = (1 - ratio + share * ratio).astype(total.dtype)
            push = (1 - self.b1 + share * self.b1).astype(total.dtype)
            d = cast_like(step.update(y), z)
            moved = dithered_sum(y, pull * (z - y) + push * d, state.count)
            return moved - y, z + d, dithered_sum(total, weight, state.count), top

        weights, outcome = context.weights, context.run(grads)
        stepped = each(lambda w, step: step and w, weights, outcome.steps)
        old = state.z, state.weight_sum, state.max_lr
        new = each(advance, stepped, outcome.steps, *old)
        updates, z, weight_sum, max_lr = unzip(new, stepped, 4)
        return outcome.with_steps(updates), ScheduleFreeState(
            scalar(self.b1, state.b1), weight_sum, max_lr, outcome.inner_state, z
        )

    def eval_weights(self, state: ScheduleFreeState, weights: Params) -> Params:
        return each(
            lambda z, y: z + (y - z) / state.b1.astype(z.dtype), state.z, weights
        )
