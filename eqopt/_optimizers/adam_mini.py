from dataclasses import KW_ONLY
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.arithmetic import bounded
from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractRule,
    Decay,
    Layout,
    Leaf,
    Mask,
    NonNegative,
    Summary,
    Views,
    abs2,
    debias,
    ema,
    mask_field,
    views_field,
)
from ._formulas import divide_by_root


class AdamMiniState(AbstractCountedState):
    """Adam's `mu`, and a `nu` with one number for each row of a matrix."""

    mu: PyTree
    nu: Summary


class AdamMini(AbstractRule[AdamMiniState]):
    r"""AdamW with one second moment for each neuron or token: half the memory.

    $$v \leftarrow \beta_2 v + (1 - \beta_2) \, \text{mean}_\text{in}(g^2)$$

    Vectors, and parameters whose view is `None`, keep a full $v$. This is the part of
    *Adam-mini: Use Fewer Learning Rates To Gain More*, arXiv 2406.16793, that needs no
    knowledge of the model: the paper also pools queries and keys by head. The authors'
    code also pools a norm's $v$, and decays no norm or bias. For the latter, pass
    `mask=select.matrices`.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.
        views: A dict from selectors to a `View`, for parameters with an unusual layout.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> eqopt.AdamMini(1e-3).init(jnp.ones((4, 100))).nu.shape
        (4, 1)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    _: KW_ONLY
    mask: Mask = mask_field()
    views: Views = views_field()

    kinds: ClassVar[tuple[str, ...]] = ("matrix", "embedding")
    bounds_gradients: ClassVar[bool] = False  # it leaves room for a row's sum
    scales_like: ClassVar[str | None] = "adam"

    def _pooled(self, square: Array, layout: Layout | None) -> Array:
        return (
            layout.row_means(square) if layout and layout.kind in self.kinds else square
        )

    def init_leaf(self, param: Array) -> AdamMiniState:
        return AdamMiniState(jnp.zeros_like(param), jnp.zeros_like(param.real))

    def adapt_state(self, state: AdamMiniState, layout: Layout | None) -> AdamMiniState:
        return AdamMiniState(state.mu, self._pooled(state.nu, layout))

    def direction(
        self, grad: Array, state: AdamMiniState, leaf: Leaf
    ) -> tuple[Array, AdamMiniState]:
        grad = bounded(grad, power=3)
        mu = ema(state.mu, grad, self.b1)
        nu = ema(state.nu, self._pooled(abs2(grad), leaf.layout), self.b2)
        mean, square = debias(mu, self.b1, leaf.t), debias(nu, self.b2, leaf.t)
        return divide_by_root(mean, square, self.eps), AdamMiniState(mu, nu)
