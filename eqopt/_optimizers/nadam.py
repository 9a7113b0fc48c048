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
