from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._fields.checked import Number, Schedule
from .._numerics.arithmetic import bounded
from .._numerics.rarely import rarely
from .._numerics.scalars import bounded_total, inner_product, saturated, total
from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    Context,
    Decay,
    InitContext,
    Mask,
    NonNegative,
    Params,
    Positive,
    Precise,
    Sensitive,
    Shared,
    Updates,
    abs2,
    divide,
    each,
    ema,
    mask_field,
    sqrt,
)
from ._distance import AbstractDistanceAdam


class ProdigyState(AbstractCountedState):
    """$m$, $v$, $s$, $w_0$, $d$ and $r$ of `Prodigy`, in that order."""

    exp_avg: PyTree
    exp_avg_sq: PyTree
    grad_sum: Sensitive
    params0: Precise
    estim_lr: Shared[Float[Array, ""]]
    numerator_weighted: Shared[Float[Array, ""]]


def _first_weights(kept: Params, context: Context) -> Params:
    """The weights before their first step, which may have been loaded since `init`."""
    is_first = each(lambda t: t == 1, context.ages)
    return rarely(
        is_first, lambda: each(jnp.where, is_first, context.weights, kept), kept
    )


class Prodigy(AbstractDistanceAdam[ProdigyState]):
    r"""AdamW that estimates its learning rate, faster than `DAdaptAdamW` does.

    With $\gamma = d \eta \sqrt{1 - \beta_2^t} / (1 - \beta_1^t)$, and Adam's averages
    $m$ of $d g$ and $v$ of $|d g|^2$:

    $$r \leftarrow \beta_3 r + \frac{\gamma d}{d_0} \langle g, w_0 - w \rangle, \qquad
    s \leftarrow \beta_3 s + \frac{\gamma d}{d_0} g$$

    $$d \leftarrow \max\left(d, \frac{c r}{\|s\|_1}\right), \qquad
    w \leftarrow w - \gamma \left(\frac{m}{\sqrt v + d \epsilon} + \lambda w\right)$$

    From Mishchenko and Defazio, *Prodigy: An Expeditiously Adaptive Parameter-Free
    Learner*, arXiv 2306.06101.

    Args:
        learning_rate: A factor $\eta$ on the estimated learning rate. Leave it at 1, or
            give a schedule that peaks there.
        betas: The decay rates $\beta_1$ and $\beta_2$ of Adam's moments.
        beta3: The decay rate $\beta_3$ of $r$ and $s$; by default $\sqrt{\beta_2}$.
        eps: A small $\epsilon$ that prevents division by zero.
        estim_lr0: The initial estimate $d_0$ of the distance to the solution.
        estim_lr_coef: The factor $c$ on the estimated distance.
        weight_decay: Decoupled weight decay $\lambda$.
        safeguard_warmup: Whether $s$ uses $d$ for $\gamma$, so that a warm-up does not
            inflate $d$.
        weight_decay_mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Prodigy(weight_decay=0.1)
    """

    learning_rate: NonNegative = 1.0
    betas: tuple[Number | Schedule, Number | Schedule] = (0.9, 0.999)
    beta3: Decay | None = None
    eps: NonNegative = 1e-8
    estim_lr0: Positive = 1e-6
    estim_lr_coef: Positive = 1.0
    weight_decay: NonNegative = 0.0
    safeguard_warmup: bool = eqx.field(default=False, static=True)
    weight_decay_mask: Mask = mask_field()

    bounds_gradients: ClassVar[bool] = False  # each use does

    def init_state(self, context: InitContext) -> ProdigyState:
        weights = context.weights
        return ProdigyState(params0=weights, **self._fresh(weights))

    def direction(
        self, grads: Updates, state: ProdigyState, context: Context
    ) -> tuple[PyTree, ProdigyState]:
        def direction(m: Array, v: Array, t: Array) -> Array:
            # 1, except for a leaf that joined late and has a bias of its own.
            own = divide(self._rate(d, state.count, t), rate)
            return own * divide(m, sqrt(v) + distance * self.eps)

        def agreement(grad: Array, start: Array, weight: Array) -> Array:
            return inner_product(grad, start - weight)

        (b1, b2), d = self._betas(state.count), state.estim_lr
        b3 = b2**0.5 if self.beta3 is None else self.beta3
        rate, growth = self._rate(d, state.count, context.t), d / self.estim_lr0
        first = _first_weights(state.params0, context)
        past = context._of_weights(lambda w: bounded_total(agreement, grads, first, w))
        grads = each(bounded, grads)
        numerator = b3 * state.numerator_weighted + growth * rate * past
        numerator = saturated(numerator)
        share = growth * (d if self.safeguard_warmup else rate)
        grad_sum = each(lambda g, s: b3 * s + share * g, grads, state.grad_sum)
        estimate = self.estim_lr_coef * divide(numerator, total(jnp.abs, grad_sum))
        distance = jnp.maximum(d, estimate)
        scaled = each(lambda g: bounded(d * g), grads)
        mean = each(lambda g, m: ema(m, g, b1), scaled, state.exp_avg)
        square = each(lambda g, v: ema(v, abs2(g), b2), scaled, state.exp_avg_sq)
        directions = each(direction, mean, square, context.ages)
        steps = context.steps(directions, rate, self.weight_decay)
        return steps, ProdigyState(mean, square, grad_sum, first, distance, numerator)
