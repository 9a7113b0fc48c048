from dataclasses import KW_ONLY
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.norm import clip_to
from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractRule,
    Decay,
    Layout,
    Leaf,
    Mask,
    NonNegative,
    mask_field,
    norm,
)
from .adam import adam


class MARSState(AbstractCountedState):
    """Adam's `mu` and `nu`, and each matrix's last gradient, `previous_gradient`."""

    mu: PyTree
    nu: PyTree
    previous_gradient: PyTree


class MARS(AbstractRule[MARSState]):
    r"""`AdamW` on a clipped gradient whose variance is reduced by the one before.

    $$c = g_t + \gamma \frac{\beta_1}{1 - \beta_1} (g_t - g_{t-1}), \qquad
    u = \operatorname{adam}\left(\frac{c}{\max(1, \|c\|)}\right), \qquad g_0 = 0$$

    The norm is taken for each parameter, so the steps depend on the scale of the loss.
    Vectors and scalars take plain Adam's direction, with the same betas; the authors'
    code gives them betas of their own. To do the same, use a `Route`.

    This is the one-gradient variant from Yuan et al., *MARS: Unleashing the Power of
    Variance Reduction for Training Large Models*, arXiv 2411.10438.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        gamma: $\gamma$, the strength of the correction.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.MARS(3e-3, weight_decay=0.1)
    """

    learning_rate: NonNegative
    b1: Decay = 0.95
    b2: Decay = 0.99
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    gamma: NonNegative = 0.025
    _: KW_ONLY
    mask: Mask = mask_field()

    scales_like: ClassVar[str | None] = "adam"

    def init_leaf(self, param: Array) -> MARSState:
        return MARSState(*map(jnp.zeros_like, (param, param.real, param)))

    def direction(
        self, grad: Array, state: MARSState, leaf: Leaf
    ) -> tuple[Array, MARSState]:
        c, previous = grad, state.previous_gradient
        if previous is not None:
            c = grad + self.gamma * self.b1 / (1 - self.b1) * (grad - previous)
            c, previous = clip_to(c, norm(c), 1.0), grad
        u, mu, nu = adam(c, state, leaf.t, self.b1, self.b2, self.eps)
        return u, MARSState(mu, nu, previous)

    def adapt_state(self, state: MARSState, layout: Layout | None) -> MARSState:
        is_vector = layout is None or layout.kind == "vector"
        return MARSState(state.mu, state.nu, None) if is_vector else state
