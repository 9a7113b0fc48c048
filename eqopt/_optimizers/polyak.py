from dataclasses import KW_ONLY
from typing import ClassVar, Literal

import equinox as eqx
import jax.numpy as jnp

from .._numerics.scalars import scalar
from .._typing import PyTree
from ..extend import (
    AbstractTreeRule,
    Context,
    CountState,
    Hyper,
    InitContext,
    Mask,
    NonNegative,
    Updates,
    mask_field,
    norm,
    sqrt,
)
from ._formulas import NEGLIGIBLE


class PolyakSGD(AbstractTreeRule[CountState]):
    r"""Gradient descent with the Polyak step size, which is computed from the loss.

    It needs the loss $f$ as the extra argument `value`, which `make_step` passes.

    $$\eta = s \min\left(\frac{f - f_\min}{\|s g\|^2 + \epsilon}, \eta_\max\right)$$

    From Loizou et al., *Stochastic Polyak Step-size for SGD*, arXiv 2002.10542.

    Args:
        max_learning_rate: The largest learning rate, $\eta_\max$.
        scaling: The factor $s$. As in Optax it is inside the norm too, so below
            `max_learning_rate` a smaller factor gives a longer step.
        f_min: A lower bound on the loss.
        eps: A small $\epsilon$ that prevents division by zero.
        variant: With `"sps+"`, a loss below `f_min` gives no step. With `"sps"`, which
            is Optax's default, such a loss gives a step uphill.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.PolyakSGD()
        >>> w = jnp.array(2.0)
        >>> print(opt.step(2 * w, w, opt.init(w), value=w**2)[0])
        1.0
    """

    max_learning_rate: NonNegative = 1.0
    scaling: NonNegative = 1.0
    f_min: Hyper = 0.0
    eps: NonNegative = 0.0
    variant: Literal["sps", "sps+"] = eqx.field(default="sps+", static=True)
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False

    def init_state(self, context: InitContext) -> CountState:
        return CountState()

    def direction(
        self, grads: Updates, state: CountState, context: Context
    ) -> tuple[PyTree, CountState]:
        gap = context.objective.value - self.f_min
        if self.variant == "sps+":
            gap = jnp.maximum(gap, 0)
        size = norm([self.scaling * norm(grads), sqrt(scalar(self.eps, grads))])
        is_flat = size <= NEGLIGIBLE**0.5
        size = jnp.where(is_flat, 1, size)
        rate = jnp.minimum(gap / size / size, self.max_learning_rate)
        rate = jnp.where(is_flat, 0, self.scaling * rate)
        return context.steps(grads, rate, self.weight_decay), CountState()
