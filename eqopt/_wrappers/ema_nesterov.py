from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._fields.checked import Steps
from .._numerics.trees import unzip
from ..extend import (
    AbstractCountedState,
    AbstractWrapper,
    Decay,
    Mask,
    NonNegative,
    OptState,
    Outcome,
    Params,
    Precise,
    Step,
    Summary,
    Updates,
    WrapperContext,
    WrapperInitContext,
    cast_like,
    divide,
    each,
    ema,
    lined_up,
    mask_field,
    zeros_like,
)
from ._steps import layer_rates, layer_zeros


class EMANesterovState(AbstractCountedState):
    r"""The state of `EMANesterov`.

    Attributes:
        velocity: $e$, the moving average of the steps.
        lead: The $\beta$ by which the model is now ahead, for each parameter or layer.
        max_lr: The largest learning rate so far, for each parameter or layer.
    """

    inner_state: OptState
    velocity: Precise
    lead: Summary
    max_lr: Summary


def _ahead(velocity: Array, lead: Array) -> Array:
    return lined_up(lead, velocity.ndim).astype(velocity.dtype) * velocity


class EMANesterov(AbstractWrapper[EMANesterovState]):
    r"""Take gradients ahead of the weights, along a moving average of recent steps.

    The model holds $y$, where gradients are taken, and `eval_params` gives $x$. With
    `inner`'s step $d$, its latest learning rate $\eta$ and its largest so far,
    $\hat\eta$:

    $$y = x + \beta e, \qquad x' = y + d, \qquad
    e \leftarrow \gamma e + (1 - \gamma) (x' - x), \qquad \beta = b \, \eta / \hat\eta$$

    In `EMA(EMANesterov(opt))`, `EMA` averages $y$, which equals $x$ after step `stop`.

    From the EMA-Nesterov paper, arXiv 2605.25395, as it runs in modded-nanogpt's
    optimization track. The defaults are for that track's run of 2,900 steps.

    Args:
        inner: One of eqopt's optimizers, or a `Chain` or `Route` that ends in them.
        lookahead: How far to look ahead at the peak learning rate, $b$.
        decay: The decay rate $\gamma$ of the moving average.
        start: The number of steps before the first that looks ahead.
        stop: The last step that looks ahead.
        pace: A mask. Every parameter uses the largest $\eta / \hat\eta$ among the
            parameters that it selects. By default each parameter uses its own ratio.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.EMANesterov(eqopt.SGD(1.0), lookahead=0.5, decay=0.5, start=0)
        >>> w = jnp.zeros(())
        >>> w, state = opt.step(jnp.ones(()), w, opt.init(w))
        >>> print(w, eqopt.eval_params(opt, state, w))
        -1.25 -1.0
    """

    lookahead: NonNegative = 0.3
    decay: Decay = 0.99
    start: Steps = 300
    stop: Steps = 1950
    _: KW_ONLY
    pace: Mask = mask_field()

    flattenable: ClassVar[bool] = True
    needs_step: ClassVar[bool] = True
    owns_weights: ClassVar[bool] = True

    def __check_init__(self) -> None:
        ends = self.start, self.stop
        if all(isinstance(x, int | float) for x in ends) and self.stop < self.start:
            raise ValueError(
                f"EMANesterov: `stop` is {self.stop}, before `start`, {self.start}."
            )

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> EMANesterovState:
        weights = context.trained
        lead, max_lr = (each(layer_zeros, weights, context.layouts) for _ in range(2))
        return EMANesterovState(inner_state, each(zeros_like, weights), lead, max_lr)

    def _paced(self, shares: Any, context: WrapperContext) -> Any:
        if self.pace is None or not jax.tree.leaves(shares):
            return shares
        picks = each(
            lambda x, ok: x.max() if ok else None, shares, context.is_in(self.pace)
        )
        if not (found := jax.tree.leaves(picks)):
            raise ValueError(
                "EMANesterov: `pace` picks no leaf that takes a step. Select a "
                "parameter that is trained, or leave `pace` out."
            )
        top = jnp.array(found).max()
        return each(lambda x: jnp.full_like(x, top.astype(x.dtype)), shares)

    def wrap(
        self, grads: Updates, state: EMANesterovState, context: WrapperContext
    ) -> tuple[Outcome, EMANesterovState]:
        def advance(y: Array, step: Step, old: Array, lead: Array, share: Array) -> Any:
            d = cast_like(step.update(y), old)
            velocity = ema(old, d + _ahead(old, lead), self.decay)
            lead = cast_like(jnp.where(is_on, self.lookahead * share, 0), lead)
            return d + _ahead(velocity, lead), velocity, lead

        is_on = (self.start <= context.t) & (context.t < self.stop)  # the next step is
        outcome = context.run(grads)
        stepped = each(lambda w, step: step and w, context.weights, outcome.steps)
        rates = each(lambda _, *x: layer_rates(*x), stepped, outcome.steps, state.lead)
        max_lr = each(jnp.maximum, rates, state.max_lr)
        shares = self._paced(each(divide, rates, max_lr), context)
        new = each(advance, stepped, outcome.steps, state.velocity, state.lead, shares)
        updates, velocity, lead = unzip(new, stepped, 3)
        return outcome.with_steps(updates), EMANesterovState(
            outcome.inner_state, velocity, lead, max_lr
        )

    def eval_weights(self, state: EMANesterovState, weights: Params) -> Params:
        return each(
            lambda e, x, y: y - _ahead(e, x), state.velocity, state.lead, weights
        )
