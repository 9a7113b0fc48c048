from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._transforms.trust_ratio import trust_ratio
from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractRule,
    Fraction,
    Leaf,
    Mask,
    NonNegative,
    Step,
    mask_field,
)
from ._formulas import as_step, coupled
from .sgd import TraceState, traced


class LARSState(AbstractCountedState):
    """`trace` is the momentum of the updates."""

    trace: PyTree


class LARS(AbstractRule[LARSState]):
    r"""Momentum SGD with each parameter's gradient scaled to that parameter's norm.

    With $d = g + \lambda w$ and the `trust_coefficient` $c$:

    $$m \leftarrow \mu m - \eta \frac{c \|w\|}{\|d\| + \epsilon} d, \qquad
    w \leftarrow w + m$$

    Where a norm is zero, and outside `trust_ratio_mask`, the ratio is 1.

    From You et al., *Large Batch Training of Convolutional Networks*, arXiv 1708.03888.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        weight_decay: $\lambda$, an L2 penalty.
        weight_decay_mask: The parameters that get weight decay; by default all.
        trust_coefficient: The ratio $c$ of a step's norm to the parameter's norm, at a
            learning rate of 1.
        eps: A small $\epsilon$ that prevents division by zero.
        trust_ratio_mask: The parameters whose gradient is scaled; by default all.
        momentum: The momentum $\mu$.
        nesterov: Whether to use Nesterov's momentum, which looks a step ahead.

    Examples:
        >>> import eqopt
        >>> matrices = eqopt.select.matrices
        >>> opt = eqopt.LARS(
        ...     learning_rate=1.0,
        ...     weight_decay=1e-4,
        ...     weight_decay_mask=matrices,
        ...     trust_ratio_mask=matrices,
        ... )
    """

    learning_rate: NonNegative
    weight_decay: NonNegative = 0.0
    weight_decay_mask: Mask = mask_field(True)
    trust_coefficient: NonNegative = 0.001
    eps: NonNegative = 0.0
    trust_ratio_mask: Mask = mask_field(True)
    momentum: Fraction = 0.9
    nesterov: bool = eqx.field(default=False, static=True)

    bounds_gradients: ClassVar[bool] = False
    reads_age: ClassVar[bool] = False

    @property
    def mask(self) -> Mask:
        return self.weight_decay_mask

    def init_leaf(self, param: Array) -> LARSState:
        return LARSState(jnp.zeros_like(param))

    def direction(
        self, grad: Array, state: LARSState, leaf: Leaf
    ) -> tuple[Step, LARSState]:
        d, rate = coupled(grad, leaf), self.learning_rate
        if "trust_ratio_mask" in leaf.masks:
            d = d * trust_ratio(d, leaf, 0.0, self.trust_coefficient, self.eps)
        old = TraceState(state.trace)
        update, new = traced(-rate * d, old, self.momentum, self.nesterov)
        return as_step(update, rate), LARSState(new.trace)
