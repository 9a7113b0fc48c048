from dataclasses import KW_ONLY
from typing import ClassVar, Literal

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._bases.tree import NEGLIGIBLE, AbstractGlobal, Context
from .._core.fields import Hyper, NonNegative
from .._core.masks import Mask, mask_field
from .._core.norm import norm
from .._core.numerics import sqrt
from .._core.scalars import scalar
from .._core.state import CountState
from .._typing import PyTree


class PolyakSGD(AbstractGlobal[CountState]):
    r"""Gradient descent whose rate comes from the loss, the extra argument `value`.

    $$\eta = s \min\left(\frac{f - f_\min}{\|s g\|^2 + \epsilon}, \eta_\max\right)$$

    From Loizou et al., *Stochastic Polyak Step-size for SGD*, arXiv 2002.10542.

    Args:
        max_learning_rate: $\eta_\max$.
        scaling: $s$. As in Optax it is inside the norm too, so until the cap is met a
            smaller one gives a longer step.
        f_min: A lower bound on the loss.
        eps: $\epsilon$.
        variant: With `"sps+"`, a loss below `f_min` gives no step. With `"sps"` it
            gives one uphill.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.PolyakSGD(), jnp.array(2.0)
        >>> print(opt.step(2 * w, w, opt.init(w), value=w**2)[0])
        1.0
    """

    max_learning_rate: NonNegative = 1.0
    scaling: NonNegative = 1.0
    f_min: Hyper = 0.0
    eps: NonNegative = 0.0
    variant: Literal["sps", "sps+"] = eqx.field(default="sps", static=True)
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    bounds_gradients: ClassVar[bool] = False

    def _start(self, weights: PyTree, key: Array | None) -> CountState:
        return CountState()

    def _advance(
        self, grads: PyTree, state: CountState, view: Context
    ) -> tuple[PyTree, CountState]:
        gap = view.value - self.f_min
        if self.variant == "sps+":
            gap = jnp.maximum(gap, 0)
        size = norm([self.scaling * norm(grads), sqrt(scalar(self.eps, grads))])
        is_flat = size <= NEGLIGIBLE**0.5
        size = jnp.where(is_flat, 1, size)
        rate = jnp.minimum(gap / size / size, self.max_learning_rate)
        rate = jnp.where(is_flat, 0, self.scaling * rate)
        return view.steps(grads, rate, self.weight_decay), CountState()
