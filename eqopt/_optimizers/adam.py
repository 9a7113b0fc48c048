from dataclasses import KW_ONLY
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
from ._formulas import corrected, divide_by_root


class AdamState(AbstractCountedState):
    """The averages of the gradient, `mu`, and of its square, `nu`."""

    mu: PyTree
    nu: PyTree


def adam(
    grad: Array,
    state: Any,
    t: Array,
    b1: Any,
    b2: Any,
    eps: Any,
    eps_root: Any = 0.0,
    nesterov: bool = False,
) -> tuple[Array, Array, Array]:
    """Adam's direction and the next `mu` and `nu`, for any state that has those two."""
    mu = ema(state.mu, grad, b1)
    nu = ema(state.nu, abs2(grad), b2)
    mean = corrected(mu, grad, b1, t, nesterov)
    return divide_by_root(mean, debias(nu, b2, t), eps, eps_root), mu, nu


class AbstractAdam(AbstractLeafwise[AdamState]):
    b1: eqx.AbstractVar[Any]
    b2: eqx.AbstractVar[Any]
    eps: eqx.AbstractVar[Any]
    eps_root: eqx.AbstractVar[Any]
    nesterov: eqx.AbstractVar[bool]

    flattenable: ClassVar[bool] = True

    def init_leaf(self, param: Array) -> AdamState:
        return AdamState(jnp.zeros_like(param), jnp.zeros_like(param.real))

    def direction(
        self, grad: Array, state: AdamState, leaf: Leaf
    ) -> tuple[Array, AdamState]:
        u, mu, nu = adam(
            grad,
            state,
            leaf.t,
            self.b1,
            self.b2,
            self.eps,
            self.eps_root,
            self.nesterov,
        )
        return u, AdamState(mu, nu)


class Adam(AbstractAdam, AbstractRule[AdamState]):
    r"""Divide the average gradient by its root mean square.

    $$m \leftarrow \beta_1 m + (1 - \beta_1) g, \qquad
    v \leftarrow \beta_2 v + (1 - \beta_2) |g|^2$$

    $$u = \frac{m / (1 - \beta_1^t)}
    {\sqrt{v / (1 - \beta_2^t) + \epsilon_\text{root}} + \epsilon}$$

    From Kingma and Ba, *Adam: A Method for Stochastic Optimization*, arXiv 1412.6980.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.
        nesterov: Whether to use Nesterov's momentum, which looks a step ahead.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Adam(1.0)
        >>> w = jnp.array([3.0, -50.0])
        >>> print(opt.step(w, w, opt.init(w))[0].round())
        [  2. -49.]
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()
    nesterov: bool = eqx.field(default=False, static=True)

    scales_like: ClassVar[str | None] = "adam"


class AdamW(AbstractAdam, AbstractRule[AdamState]):
    r"""`Adam` with decoupled weight decay: $w \leftarrow w - \eta (u + \lambda w)$.

    From Loshchilov and Hutter, *Decoupled Weight Decay Regularization*,
    arXiv 1711.05101.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.
        nesterov: Whether to use Nesterov's momentum, which looks a step ahead.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.AdamW(1e-3, weight_decay=0.1, mask=eqopt.select.matrices)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    _: KW_ONLY
    weight_decay: NonNegative = 1e-4
    mask: Mask = mask_field()
    nesterov: bool = eqx.field(default=False, static=True)

    scales_like: ClassVar[str | None] = "adam"


class ScaleByAdam(AbstractAdam, AbstractLeafTransform[AdamState]):
    r"""The direction of `Adam`, as a stage of a `Chain`.

    Args:
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.
        nesterov: Whether to use Nesterov's momentum, which looks a step ahead.

    Examples:
        >>> import eqopt
        >>> adam = eqopt.Chain(eqopt.ScaleByAdam(), eqopt.ScaleByLearningRate(1e-3))
    """

    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    _: KW_ONLY
    nesterov: bool = eqx.field(default=False, static=True)
