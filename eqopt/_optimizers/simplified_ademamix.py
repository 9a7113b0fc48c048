from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from .._fields.checked import is_zero
from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractRule,
    Decay,
    Fraction,
    Leaf,
    Mask,
    NonNegative,
    abs2,
    debias,
    ema,
    mask_field,
)
from ._formulas import divide_by_root


class SimplifiedAdEMAMixState(AbstractCountedState):
    """The momentum, `m`, and the average squared gradient, `n`."""

    m: PyTree
    n: PyTree


class SimplifiedAdEMAMix(AbstractRule[SimplifiedAdEMAMixState]):
    r"""`AdEMAMix` with the gradient itself in place of the fast average.

    $$m \leftarrow \beta_1 m + g, \qquad n \leftarrow \beta_2 n + (1 - \beta_2) |g|^2$$

    $$u = \frac{m + \alpha g}
    {\sqrt{n / (1 - \beta_2^t) + \epsilon_\text{root}} + \epsilon}$$

    As $m$ is a sum, the learning rate should be about $1 - \beta_1$ times Adam's.

    From Morwani et al., *Connections between Schedule-Free Optimizers, AdEMAMix, and
    Accelerated SGD Variants*, arXiv 2502.02431.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: $\beta_1$, the momentum.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        alpha: $\alpha$, the weight of the gradient itself.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.SimplifiedAdEMAMix(1e-5, alpha=20.0)
    """

    learning_rate: NonNegative
    b1: Fraction = 0.99
    b2: Decay = 0.95
    alpha: NonNegative = 0.0
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    flattenable: ClassVar[bool] = True

    def init_leaf(self, param: Array) -> SimplifiedAdEMAMixState:
        return SimplifiedAdEMAMixState(*map(jnp.zeros_like, (param, param.real)))

    def direction(
        self, grad: Array, state: SimplifiedAdEMAMixState, leaf: Leaf
    ) -> tuple[Array, SimplifiedAdEMAMixState]:
        m = self.b1 * state.m + grad
        n = ema(state.n, abs2(grad), self.b2)
        mix = m if is_zero(self.alpha) else m + self.alpha * grad
        u = divide_by_root(mix, debias(n, self.b2, leaf.t), self.eps, self.eps_root)
        return u, SimplifiedAdEMAMixState(m, n)
