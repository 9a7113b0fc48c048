import jax.numpy as jnp
from jaxtyping import Array, Float

from .._fields.checked import Number, Schedule
from .._numerics.scalars import inner_product, saturated, two_totals
from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    Context,
    InitContext,
    Mask,
    NonNegative,
    Positive,
    Sensitive,
    Shared,
    Updates,
    abs2,
    divide,
    each,
    ema,
    mask_field,
)
from ._distance import AbstractDistanceAdam
from ._formulas import divide_by_root


class DAdaptAdamWState(AbstractCountedState):
    """$m$, $v$, $s$, $d$ and $r$ of `DAdaptAdamW`, in that order."""

    exp_avg: PyTree
    exp_avg_sq: PyTree
    grad_sum: Sensitive
    estim_lr: Shared[Float[Array, ""]]
    numerator_weighted: Shared[Float[Array, ""]]


class DAdaptAdamW(AbstractDistanceAdam[DAdaptAdamWState]):
    r"""AdamW that sets its learning rate from a bound $d$ on the distance to go.

    With $\gamma = d \eta \sqrt{1 - \beta_2^t} / (1 - \beta_1^t)$, $b = \sqrt{\beta_2}$,
    and Adam's averages $m$ of $\gamma g$ and $v$ of $|g|^2$:

    $$r \leftarrow b r + (1 - b) \gamma
    \left\langle g, \frac{s}{\sqrt v + \epsilon} \right\rangle, \qquad
    s \leftarrow b s + (1 - b) \gamma g$$

    $$d \leftarrow \max\left(d, \frac{r}{(1 - b) \|s\|_1}\right), \qquad
    w \leftarrow w - \frac{m}{\sqrt v + \epsilon} - \gamma \lambda w$$

    Leave `learning_rate` at 1, or give it a schedule that peaks there. $d$ starts at
    `estim_lr0`.

    From Defazio and Mishchenko, *Learning-Rate-Free Learning by D-Adaptation*,
    arXiv 2301.07733.

    Args:
        learning_rate: $\eta$, a factor on the estimated learning rate.
        betas: $\beta_1$ and $\beta_2$, the decays of Adam's averages.
        eps: A small $\epsilon$ that prevents division by zero.
        estim_lr0: The initial $d$, which must be an underestimate.
        weight_decay: Decoupled weight decay $\lambda$, which is multiplied by the
            estimated learning rate.
        weight_decay_mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.DAdaptAdamW(weight_decay=0.1)
    """

    learning_rate: NonNegative = 1.0
    betas: tuple[Number | Schedule, Number | Schedule] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    estim_lr0: Positive = 1e-6
    weight_decay: NonNegative = 0.0
    weight_decay_mask: Mask = mask_field()

    def init_state(self, context: InitContext) -> DAdaptAdamWState:
        weights = context.weights
        return DAdaptAdamWState(**self._fresh(weights))

    def direction(
        self, grads: Updates, state: DAdaptAdamWState, context: Context
    ) -> tuple[PyTree, DAdaptAdamWState]:
        def agreement(grad: Array, s: Array, v: Array) -> Array:
            # Saturated, so that XLA stores this product alone, and not its factors.
            return saturated(inner_product(grad, divide_by_root(s, v, self.eps)))

        def momentum(grad: Array, m: Array, t: Array) -> Array:
            return ema(m, self._rate(state.estim_lr, state.count, t) * grad, b1)

        b1, b2 = self._betas(state.count)
        b3, rate = b2**0.5, self._rate(state.estim_lr, state.count, context.t)
        grad_sum = each(lambda g, s: ema(s, rate * g, b3), grads, state.grad_sum)
        terms = each(agreement, grads, state.grad_sum, state.exp_avg_sq)
        past, size = two_totals(terms, each(jnp.abs, grad_sum))
        numerator = ema(state.numerator_weighted, rate * past, b3)
        numerator = saturated(numerator)
        mean = each(momentum, grads, state.exp_avg, context.ages)
        square = each(lambda g, v: ema(v, abs2(g), b2), grads, state.exp_avg_sq)
        estimate = divide(numerator, (1 - b3) * size)
        distance = jnp.maximum(state.estim_lr, estimate)
        # The rate is inside the momentum, which goes on when the rate is zero.
        directions = each(lambda m, v: divide_by_root(m, v, self.eps), mean, square)
        steps = context.steps(directions, 1.0, rate * self.weight_decay)
        return steps, DAdaptAdamWState(mean, square, grad_sum, distance, numerator)
