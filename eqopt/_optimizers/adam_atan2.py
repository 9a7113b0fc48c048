from dataclasses import KW_ONLY
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractRule,
    Decay,
    Leaf,
    Mask,
    NonNegative,
    Positive,
    abs2,
    debias,
    ema,
    mask_field,
    sqrt,
)
from ._formulas import componentwise


class AdamAtan2State(AbstractCountedState):
    """The averages of the gradient, `mu`, and of its square, `nu`."""

    mu: PyTree
    nu: PyTree


def _angle(y: Array, x: Array) -> Array:
    """`atan2` for `x >= 0`, with a finite derivative at the origin."""
    angle = jnp.arctan2(y, jnp.where(x == 0, 1, x))
    return jnp.where(x == 0, jnp.sign(y) * (jnp.pi / 2), angle)


class AdamAtan2(AbstractRule[AdamAtan2State]):
    r"""`Adam` with no $\epsilon$, so that the scale of the gradients does not matter.

    With Adam's bias-corrected moments $\hat m$ and $\hat v$:

    $$u = a \operatorname{atan2}(\hat m, b \sqrt{\hat v})$$

    In float32 the square of a gradient below about 1e-18 is lost, and $|u|$ is then
    $a \pi / 2$.

    From Everett et al., *Scaling Exponents Across Parameterizations and Optimizers*,
    arXiv 2407.05872.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: The decay rate $\beta_1$ of the gradient's moving average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        a: The factor on the step.
        b: The factor on the root mean square.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.AdamAtan2(1e-3)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.99
    weight_decay: NonNegative = 0.0
    a: Positive = 1.27
    b: Positive = 1.0
    _: KW_ONLY
    mask: Mask = mask_field()

    flattenable: ClassVar[bool] = True
    scales_like: ClassVar[str | None] = "adam"

    def init_leaf(self, param: Array) -> AdamAtan2State:
        return AdamAtan2State(jnp.zeros_like(param), jnp.zeros_like(param.real))

    def direction(
        self, grad: Array, state: AdamAtan2State, leaf: Leaf
    ) -> tuple[Array, AdamAtan2State]:
        mu = ema(state.mu, grad, self.b1)
        nu = ema(state.nu, abs2(grad), self.b2)
        size = self.b * sqrt(debias(nu, self.b2, leaf.t))
        angle = componentwise(lambda m: _angle(m, size), debias(mu, self.b1, leaf.t))
        return self.a * angle, AdamAtan2State(mu, nu)
