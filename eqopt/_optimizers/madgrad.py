from dataclasses import KW_ONLY
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from ..extend import (
    AbstractCountedState,
    AbstractRule,
    Decay,
    Leaf,
    Mask,
    NonNegative,
    Precise,
    Step,
    abs2,
    divide,
    mask_field,
)
from ._formulas import as_step, capped_sum, coupled


class MADGRADState(AbstractCountedState):
    """Weighted sums of squared gradients and of gradients, and the first weights.

    After a step, `x0` is the first weights minus the present ones, and `grad_sum_sq`
    is negated to say so. In Optax's state, and in older checkpoints, it is positive.
    """

    grad_sum_sq: Precise  # these two give the weight itself, not a change to it
    s: Precise
    x0: Precise


def _cbrt(x: Array) -> Array:
    """A cube root whose derivative at zero is zero. `jnp.cbrt` is not vectorised."""
    return jnp.where(x == 0, 0, jnp.exp(jnp.log(jnp.where(x == 0, 1, x)) / 3))


class MADGRAD(AbstractRule[MADGRADState]):
    r"""Adaptive dual averaging: step from the first weights by all gradients so far.

    With $\gamma = (\eta + \epsilon) \sqrt t$ and $d = g + \lambda w$:

    $$s \leftarrow s + \gamma d, \qquad v \leftarrow v + \gamma |d|^2, \qquad
    w \leftarrow \mu w + (1 - \mu) \left(w_0 - \frac{s}{\sqrt[3] v + \epsilon}\right)$$

    An edit to the weights moves $w_0$ by the same amount, and so is not undone.

    From Defazio and Jelassi, *Adaptivity without Compromise: A Momentumized, Adaptive,
    Dual Averaged Gradient Method for Stochastic Optimization*, arXiv 2101.11075.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        momentum: $\mu$, the decay of an average of the weights.
        weight_decay: $\lambda$, an L2 penalty.
        eps: A small $\epsilon$ that prevents division by zero.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.MADGRAD(0.01)
    """

    learning_rate: NonNegative
    momentum: Decay = 0.9
    weight_decay: NonNegative = 0.0
    eps: NonNegative = 1e-6
    _: KW_ONLY
    mask: Mask = mask_field()

    flattenable: ClassVar[bool] = True

    def init_leaf(self, param: Array) -> MADGRADState:
        return MADGRADState(*map(jnp.zeros_like, (param.real, param, param)))

    def direction(
        self, grad: Array, state: MADGRADState, leaf: Leaf
    ) -> tuple[Step, MADGRADState]:
        grad = coupled(grad, leaf)
        # In float32 also for float64 weights, which keeps Optax's numbers.
        gamma = (self.learning_rate + self.eps) * jnp.sqrt(leaf.t.astype(jnp.float32))
        total = capped_sum(abs(state.grad_sum_sq) + gamma * abs2(grad))
        s = state.s + gamma * grad
        back = jnp.where(state.grad_sum_sq > 0, state.x0 - leaf.param, state.x0)
        back = jnp.where(state.grad_sum_sq == 0, 0, back)
        size = _cbrt(total) + self.eps
        # It ends in a division, so that XLA stores it for both of its uses.
        update = divide((1 - self.momentum) * (back * size - s), size)
        return as_step(update, self.learning_rate), MADGRADState(
            -total, s, back - update
        )
