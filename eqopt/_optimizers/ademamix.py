from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from .._fields.checked import Steps, is_zero
from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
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
from ._formulas import divide_by_root


class AdEMAMixState(AbstractCountedState):
    """The fast and slow average gradients, `m1` and `m2`, and Adam's `nu`."""

    m1: PyTree
    m2: PyTree
    nu: PyTree


class AdEMAMix(AbstractRule[AdEMAMixState]):
    r"""`Adam` with a second, much slower average of the gradient.

    With Adam's bias-corrected moments $\hat m$ and $\hat v$:

    $$s \leftarrow \beta_3 s + (1 - \beta_3) g, \qquad
    u = \frac{\hat m + \alpha s}{\sqrt{\hat v + \epsilon_\text{root}} + \epsilon}$$

    From Pagliardini et al., *The AdEMAMix Optimizer: Better, Faster, Older*,
    arXiv 2409.03137.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: $\beta_1$, the decay of the fast average.
        b2: The decay rate $\beta_2$ of the squared gradient's moving average.
        b3: $\beta_3$, the decay of the slow average.
        alpha: $\alpha$, the slow average's weight.
        eps: A small $\epsilon$ that prevents division by zero.
        eps_root: A small $\epsilon_\text{root}$ added inside the square root.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.
        warmup_steps: Over this many steps $\alpha$ rises linearly from 0, and the
            half-life of $s$ from that of `b1` to that of `b3`.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.AdEMAMix(1e-3, weight_decay=0.1, warmup_steps=10_000)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.999
    b3: Decay = 0.9999
    alpha: NonNegative = 5.0
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()
    warmup_steps: Steps = 0

    flattenable: ClassVar[bool] = True
    scales_like: ClassVar[str | None] = "adam"

    def init_leaf(self, param: Array) -> AdEMAMixState:
        return AdEMAMixState(*map(jnp.zeros_like, (param, param, param.real)))

    def _warmed(self, t: Array) -> tuple[Any, Any]:
        """`alpha` and `1 - b3` at step `t`."""
        if is_zero(self.warmup_steps):
            return self.alpha, 1 - self.b3
        done = t / jnp.maximum(t, self.warmup_steps)
        # From `b - 1`, since float32 holds few digits of a decay's distance from 1.
        life = (1 - done) / jnp.log1p(self.b1 - 1.0) + done / jnp.log1p(self.b3 - 1.0)
        return done * self.alpha, -jnp.expm1(1 / life)

    def direction(
        self, grad: Array, state: AdEMAMixState, leaf: Leaf
    ) -> tuple[Array, AdEMAMixState]:
        alpha, rate = self._warmed(leaf.t)
        m1 = ema(state.m1, grad, self.b1)
        m2 = state.m2 + rate * (grad - state.m2)
        nu = ema(state.nu, abs2(grad), self.b2)
        mix = debias(m1, self.b1, leaf.t) + alpha * m2
        u = divide_by_root(mix, debias(nu, self.b2, leaf.t), self.eps, self.eps_root)
        return u, AdEMAMixState(m1, m2, nu)
