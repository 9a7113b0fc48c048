from dataclasses import KW_ONLY
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractLeafTransform,
    AbstractRule,
    Fraction,
    Leaf,
    Mask,
    NonNegative,
    mask_field,
)


class TraceState(AbstractCountedState):
    """`trace` is the momentum, and holds no arrays if there is none."""

    trace: PyTree


def traced(
    grad: Array, state: TraceState, decay: Any, nesterov: bool
) -> tuple[Array, TraceState]:
    trace = grad + decay * state.trace
    return grad + decay * trace if nesterov else trace, TraceState(trace)


class SGD(AbstractRule[TraceState]):
    r"""Gradient descent, with or without momentum.

    $$m \leftarrow g + \mu m, \qquad u = m \text{, or with Nesterov } g + \mu m$$

    From Sutskever et al., *On the importance of initialization and momentum in deep
    learning*, 2013.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        momentum: The momentum $\mu$. With `None` there is no momentum, and no state for
            it.
        nesterov: Whether to use Nesterov's momentum, which looks a step ahead.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.SGD(0.25, momentum=0.9)
        >>> w = jnp.ones(2)
        >>> print(opt.step(w, w, opt.init(w))[0])
        [0.75 0.75]
    """

    learning_rate: NonNegative
    momentum: Fraction | None = None
    nesterov: bool = eqx.field(default=False, static=True)
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False
    scales_like: ClassVar[str | None] = "sgd"
    reads_age: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> TraceState:
        return TraceState(None if self.momentum is None else jnp.zeros_like(param))

    def direction(
        self, grad: Array, state: TraceState, leaf: Leaf
    ) -> tuple[Array, TraceState]:
        if self.momentum is None:
            return grad, state
        return traced(grad, state, self.momentum, self.nesterov)


class Trace(AbstractLeafTransform[TraceState]):
    """The momentum of `SGD`, as a stage of a `Chain`.

    Args:
        decay: The momentum.
        nesterov: Whether to use Nesterov's momentum, which looks a step ahead.

    Examples:
        >>> import eqopt
        >>> sgd = eqopt.Chain(eqopt.Trace(0.9), eqopt.ScaleByLearningRate(0.1))
    """

    decay: Fraction
    nesterov: bool = eqx.field(default=False, static=True)

    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False
    reads_age: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> TraceState:
        return TraceState(jnp.zeros_like(param))

    def direction(
        self, grad: Array, state: TraceState, leaf: Leaf
    ) -> tuple[Array, TraceState]:
        return traced(grad, state, self.decay, self.nesterov)
