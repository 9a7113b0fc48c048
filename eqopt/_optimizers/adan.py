from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractLeafTransform,
    AbstractLeafwise,
    AbstractRule,
    Decay,
    Leaf,
    Mask,
    NonNegative,
    abs2,
    debias,
    ema,
    mask_field,
)
from ._formulas import divide_by_root, overwriting


class AdanState(AbstractCountedState):
    """The averages `m`, `v` and `n` of `Adan`, and the last gradient, `g`."""

    m: PyTree
    v: PyTree
    n: PyTree
    g: PyTree


class AbstractAdan(AbstractLeafwise[AdanState]):
    b1: eqx.AbstractVar[Any]
    b2: eqx.AbstractVar[Any]
    b3: eqx.AbstractVar[Any]
    eps: eqx.AbstractVar[Any]
    eps_root: eqx.AbstractVar[Any]

    flattenable: ClassVar[bool] = True

    def init_leaf(self, param: Array) -> AdanState:
        return AdanState(*map(jnp.zeros_like, (param, param, param.real, param)))

    def direction(
        self, grad: Array, state: AdanState, leaf: Leaf
    ) -> tuple[Array, AdanState]:
        change = jnp.where(leaf.t == 1, 0, grad - state.g)
        m = ema(state.m, grad, self.b1)
        v = ema(state.v, change, self.b2)
        n = ema(state.n, abs2(grad + (1 - self.b2) * change), self.b3)
        mean = debias(m, self.b1, leaf.t) + (1 - self.b2) * debias(v, self.b2, leaf.t)
        u = divide_by_root(mean, debias(n, self.b3, leaf.t), self.eps, self.eps_root)
        return u, AdanState(m, v, n, overwriting(state.g, grad, leaf.t))


class Adan(AbstractAdan, AbstractRule[AdanState]):
    r"""`Adam` that also follows the change $d$ in the gradient since the last step.

    $$m \leftarrow \beta_1 m + (1 - \beta_1) g, \qquad
    v \leftarrow \beta_2 v + (1 - \beta_2) d, \qquad
    n \leftarrow \beta_3 n + (1 - \beta_3) |g + (1 - \beta_2) d|^2$$

    $$u = \frac{\hat m + (1 - \beta_2) \hat v}
    {\sqrt{\hat n + \epsilon_\text{root}} + \epsilon}$$

    A hat marks a debiased average. The factor on $d$ and $\hat v$ is Optax's.

    From Xie et al., *Adan: Adaptive Nesterov Momentum Algorithm for Faster Optimizing
    Deep Models*, arXiv 2208.06677.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: $\beta_2$, the decay of the average change.
        b3: $\beta_3$, the decay of the average square.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Adan(1e-3, weight_decay=0.02)
    """

    learning_rate: NonNegative
    b1: Decay = 0.98
    b2: Decay = 0.92
    b3: Decay = 0.99
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    scales_like: ClassVar[str | None] = "adam"


class ScaleByAdan(AbstractAdan, AbstractLeafTransform[AdanState]):
    r"""The direction of `Adan`, as a stage of a `Chain`.

    Args:
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: $\beta_2$, the decay of the average change.
        b3: $\beta_3$, the decay of the average square.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Chain(eqopt.ScaleByAdan(), eqopt.ScaleByLearningRate(1e-3))
    """

    b1: Decay = 0.98
    b2: Decay = 0.92
    b3: Decay = 0.99
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
