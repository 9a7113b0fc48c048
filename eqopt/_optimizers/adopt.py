from dataclasses import KW_ONLY
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._fields.checked import Schedule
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
    divide,
    ema,
    mask_field,
    sqrt,
)
from ._formulas import componentwise


class ADOPTState(AbstractCountedState):
    """The averages of the normalised gradient, `mu`, and of the squared one, `nu`."""

    mu: PyTree
    nu: PyTree


def _fourth_root(step: Array) -> Array:
    return step**0.25


class ADOPT(AbstractRule[ADOPTState]):
    r"""`Adam` that normalises first, by the earlier gradients, and then averages.

    $$u = m \leftarrow \beta_1 m + (1 - \beta_1) \operatorname{clip}
    \frac{g}{\max(\sqrt v, \epsilon)}, \qquad
    v \leftarrow \beta_2 v + (1 - \beta_2) |g|^2$$

    The first step only sets $v = |g|^2$.

    From Taniguchi et al., *ADOPT: Modified Adam Can Converge with Any $\beta_2$ with
    the Optimal Rate*, arXiv 2411.02853.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: $\beta_1$, the decay of the average normalised gradient.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        eps: The lower bound $\epsilon$ on the denominator.
        nesterov: Whether to use Nesterov's momentum, which looks a step ahead.
        use_clipping: Whether to clip the normalised gradient.
        clip_value_fn: A function from the number of earlier steps to the clipping
            limit.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.ADOPT(1e-3)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Fraction = 0.9999
    eps: NonNegative = 1e-6
    _: KW_ONLY
    nesterov: bool = eqx.field(default=False, static=True)
    use_clipping: bool = eqx.field(default=True, static=True)
    clip_value_fn: Schedule = eqx.field(default=_fourth_root, static=True)
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    flattenable: ClassVar[bool] = True
    scales_like: ClassVar[str | None] = "adam"

    def init_leaf(self, param: Array) -> ADOPTState:
        return ADOPTState(jnp.zeros_like(param), jnp.zeros_like(param.real))

    def direction(
        self, grad: Array, state: ADOPTState, leaf: Leaf
    ) -> tuple[Array, ADOPTState]:
        scaled = divide(grad, jnp.maximum(sqrt(state.nu), self.eps))
        if self.use_clipping:
            limit = jnp.asarray(self.clip_value_fn((leaf.t - 1).astype(jnp.int32)))
            scaled = componentwise(lambda x: jnp.clip(x, -limit, limit), scaled)
        is_first = leaf.t == 1
        b1 = jnp.where(is_first, 1, self.b1)
        mu = ema(state.mu, scaled, b1)
        nu = state.nu + jnp.where(is_first, 1, 1 - self.b2) * (abs2(grad) - state.nu)
        return ema(mu, scaled, b1) if self.nesterov else mu, ADOPTState(mu, nu)
