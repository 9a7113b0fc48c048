from dataclasses import KW_ONLY
from typing import ClassVar

import equinox as eqx

from ..extend import AbstractRule, Decay, Mask, NonNegative, mask_field
from .adam import AbstractAdam, AdamState


class NAdam(AbstractAdam, AbstractRule[AdamState]):
    r"""`Adam` with Nesterov's momentum, which replaces the debiased average by

    $$\frac{\beta_1 m}{1 - \beta_1^{t+1}} + \frac{(1 - \beta_1) g}{1 - \beta_1^t}$$

    From Dozat, *Incorporating Nesterov Momentum into Adam*, 2016.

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
