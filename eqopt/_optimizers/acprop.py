from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractRule,
    Decay,
    Fraction,
    Leaf,
    Mask,
    NonNegative,
    Precise,
    abs2,
    debias,
    ema,
    mask_field,
)
from ._formulas import divide_by_root


class ACPropState(AbstractCountedState):
    """The average gradient, `mu`, and the average squared deviation from it, `nu`."""

    mu: PyTree
    nu: Precise  # it tells a first gradient by its exact value


class ACProp(AbstractRule[ACPropState]):
    r"""Divide the gradient by the deviation of the gradients before it.

    $$u = \frac{g}{\sqrt{v / (1 - \beta_2^{t-1})} + \epsilon}$$

    $$v \leftarrow \beta_2 v + (1 - \beta_2) |g - m|^2 + \epsilon_\text{root}, \qquad
    m \leftarrow \beta_1 m + (1 - \beta_1) g$$

    At the first step there are no earlier gradients, and the root is taken to be 1.

    From Zhuang et al., *Momentum Centering and Asynchronous Update for Adaptive
    Gradient Methods*, arXiv 2110.05454.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: $\beta_2$, the decay of the average squared deviation.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: $\epsilon_\text{root}$, added to $v$ at each step.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.ACProp(1e-3)
    """

    learning_rate: NonNegative
    b1: Fraction = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-16
    eps_root: NonNegative = 1e-16
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    flattenable: ClassVar[bool] = True
    scales_like: ClassVar[str | None] = "adam"

    def init_leaf(self, param: Array) -> ACPropState:
        return ACPropState(jnp.zeros_like(param), jnp.zeros_like(param.real))

    def direction(
        self, grad: Array, state: ACPropState, leaf: Leaf
    ) -> tuple[Array, ACPropState]:
        past = debias(state.nu, self.b2, jnp.maximum(leaf.t - 1, 1))
        # With nothing but `eps_root` seen so far, this is in effect the first step.
        is_first = past * (1 - self.b2) <= 1.001 * self.eps_root
        u = divide_by_root(grad, jnp.where(is_first, 1, past), self.eps)
        nu = ema(state.nu, abs2(grad - state.mu), self.b2) + self.eps_root
        return u, ACPropState(ema(state.mu, grad, self.b1), nu)
