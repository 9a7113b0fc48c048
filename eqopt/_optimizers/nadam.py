from dataclasses import KW_ONLY
from typing import ClassVar

import equinox as eqx

from ..extend import AbstractRule, Decay, Mask, NonNegative, mask_field
from .adam import AbstractAdam, AdamState


class NAdam(AbstractAdam, AbstractRule[AdamState]):
    r"""`Adam` with Nesterov's momentum, which replaces the debiased average by

    $$\frac{\beta_1 m}{1 - \beta_1^{t+1}} + \frac{(1 - \beta_1) g}{1 - \beta_1^t}$$

    From Dozat, *Incorporating Nesterov Momentum into Adam*, 2016.

    Args:
        learning_rate: The step size $\eta$.
        b1: $\beta_1$, the decay of the average gradient.
        b2: $\beta_2$, the decay of the average square.
        eps: $\epsilon$, which keeps the divisor from zero.
        eps_root: $\epsilon_\text{root}$, likewise, but under the root.
        weight_decay: $\lambda$. Each step also takes $\eta \lambda w$ from a weight.
        mask: The leaves that decay; by default all.
        nesterov: Whether to use Nesterov's momentum, which looks a step ahead.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.NAdam(1e-3)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()
    nesterov: bool = eqx.field(default=True, static=True)

    scales_like: ClassVar[str | None] = "adam"


class NAdamW(AbstractAdam, AbstractRule[AdamState]):
    r"""`NAdam` with decoupled weight decay: $w \leftarrow w - \eta (u + \lambda w)$.

    Args:
        learning_rate: The step size $\eta$.
        b1: $\beta_1$, the decay of the average gradient.
        b2: $\beta_2$, the decay of the average square.
        eps: $\epsilon$, which keeps the divisor from zero.
        eps_root: $\epsilon_\text{root}$, likewise, but under the root.
        weight_decay: $\lambda$. Each step also takes $\eta \lambda w$ from a weight.
        mask: The leaves that decay; by default all.
        nesterov: Whether to use Nesterov's momentum, which looks a step ahead.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.NAdamW(1e-3, weight_decay=0.1, mask=eqopt.select.matrices)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    _: KW_ONLY
    weight_decay: NonNegative = 1e-4
    mask: Mask = mask_field()
    nesterov: bool = eqx.field(default=True, static=True)

    scales_like: ClassVar[str | None] = "adam"
