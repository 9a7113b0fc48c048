from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractLeafTransform,
    AbstractLeafwise,
    AbstractRule,
    Fraction,
    Leaf,
    Mask,
    NonNegative,
    Precise,
    Step,
    abs2,
    debias,
    ema,
    mask_field,
    precise_if,
)
from ._formulas import as_step, divide_by_root, rsqrt
from .sgd import TraceState, traced


def _is_centered(state: "RMSPropState") -> bool:
    """A variance is a small difference of two averages, which rounding would swamp."""
    return bool(jax.tree.leaves(state.mu))


class RMSPropState(AbstractCountedState):
    """`nu` is the average squared gradient.

    The average gradient, `mu`, holds no arrays unless the rule is centred, and the
    momentum of the updates, `trace`, none unless there is one.
    """

    mu: Precise
    nu: Annotated[PyTree, precise_if(_is_centered)]
    trace: PyTree


class AbstractRMSProp(AbstractLeafwise[RMSPropState]):
    decay: eqx.AbstractVar[Any]
    eps: eqx.AbstractVar[Any]
    initial_scale: eqx.AbstractVar[Any]
    eps_in_sqrt: eqx.AbstractVar[bool]
    bias_correction: eqx.AbstractVar[bool]

    flattenable: ClassVar[bool] = True

    @property
    def reads_age(self) -> bool:
        return self.bias_correction

    def __check_init__(self) -> None:
        if (
            self.bias_correction
            and isinstance(self.decay, int | float)
            and self.decay == 1
        ):
            raise ValueError(
                f"{type(self).__name__}: `bias_correction` needs a `decay` below 1."
            )

    def _fresh(self, param: Array, centered: bool, has_momentum: bool) -> RMSPropState:
        return RMSPropState(
            jnp.zeros_like(param) if centered else None,
            jnp.full_like(param.real, self.initial_scale),
            jnp.zeros_like(param) if has_momentum else None,
        )

    def _rescale(
        self, grad: Array, state: RMSPropState, t: Array
    ) -> tuple[Array, RMSPropState]:
        def read(average: Array) -> Array:
            return debias(average, self.decay, t) if self.bias_correction else average

        nu = ema(state.nu, abs2(grad), self.decay)
        mu, square = None, read(nu)
        if state.mu is not None:
            mu = ema(state.mu, grad, self.decay)
            # Rounding can take the variance of a steady gradient below zero.
            square = jnp.maximum(square - abs2(read(mu)), 0)
        state = RMSPropState(mu, nu, state.trace)
        if self.eps_in_sqrt:
            return grad * rsqrt(square, self.eps), state
        return divide_by_root(grad, square, self.eps), state


class RMSProp(AbstractRMSProp, AbstractRule[RMSPropState]):
    r"""Divide the gradient by its recent root mean square.

    $$v \leftarrow \rho v + (1 - \rho) |g|^2, \qquad u = \frac{g}{\sqrt{v + \epsilon}}$$

    From Tieleman and Hinton, *Neural Networks for Machine Learning*, lecture 6.5, 2012.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        decay: The decay rate $\rho$ of the squared gradient's moving average.
        eps: A small $\epsilon$ that prevents division by zero.
        initial_scale: The initial value of $v$.
        eps_in_sqrt: If false, divide by $\sqrt v + \epsilon$, as PyTorch does.
        centered: Subtract the square of the average gradient from $v$.
        momentum: The momentum of the updates $-\eta u$, without the weight decay.
        nesterov: Whether to use Nesterov's momentum, which looks a step ahead.
        bias_correction: Whether to apply bias correction, as `Adam` does.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.RMSProp(1e-3, momentum=0.9)
    """

    learning_rate: NonNegative
    decay: Fraction = 0.9
    eps: NonNegative = 1e-8
    initial_scale: NonNegative = 0.0
    eps_in_sqrt: bool = eqx.field(default=True, static=True)
    centered: bool = eqx.field(default=False, static=True)
    momentum: Fraction | None = None
    nesterov: bool = eqx.field(default=False, static=True)
    bias_correction: bool = eqx.field(default=False, static=True)
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    scales_like: ClassVar[str | None] = "adam"

    def init_leaf(self, param: Array) -> RMSPropState:
        return self._fresh(param, self.centered, self.momentum is not None)

    def direction(
        self, grad: Array, state: RMSPropState, leaf: Leaf
    ) -> tuple[Array | Step, RMSPropState]:
        u, state = self._rescale(grad, state, leaf.t)
        if self.momentum is None:
            return u, state
        rate = self.learning_rate
        update, new = traced(
            -rate * u, TraceState(state.trace), self.momentum, self.nesterov
        )
        shrink = None if leaf.weight_decay is None else rate * leaf.weight_decay
        return as_step(update, rate, shrink), RMSPropState(
            state.mu, state.nu, new.trace
        )


class ScaleByRms(AbstractRMSProp, AbstractLeafTransform[RMSPropState]):
    r"""The direction of `RMSProp`, as a stage of a `Chain`.

    Args:
        decay: $\rho$, the decay of the average square.
        eps: A small $\epsilon$ that prevents division by zero.
        initial_scale: Where that average starts.
        eps_in_sqrt: If false, divide by $\sqrt v + \epsilon$, as PyTorch does.
        bias_correction: Whether to apply bias correction to the averages, as `Adam`
            does.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Chain(eqopt.ScaleByRms(), eqopt.ScaleByLearningRate(1e-3))
    """

    decay: Fraction = 0.9
    eps: NonNegative = 1e-8
    initial_scale: NonNegative = 0.0
    eps_in_sqrt: bool = eqx.field(default=True, static=True)
    bias_correction: bool = eqx.field(default=False, static=True)

    def init_leaf(self, param: Array) -> RMSPropState:
        return self._fresh(param, centered=False, has_momentum=False)

    def direction(
        self, grad: Array, state: RMSPropState, leaf: Leaf
    ) -> tuple[Array, RMSPropState]:
        return self._rescale(grad, state, leaf.t)


class ScaleByStddev(AbstractRMSProp, AbstractLeafTransform[RMSPropState]):
    r"""The direction of a centred `RMSProp`, as a stage of a `Chain`.

    Args:
        decay: $\rho$, the decay of the average square.
        eps: A small $\epsilon$ that prevents division by zero.
        initial_scale: Where that average starts.
        eps_in_sqrt: If false, divide by $\sqrt v + \epsilon$, as PyTorch does.
        bias_correction: Whether to apply bias correction to the averages, as `Adam`
            does.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Chain(eqopt.ScaleByStddev(), eqopt.ScaleByLearningRate(1e-3))
    """

    decay: Fraction = 0.9
    eps: NonNegative = 1e-8
    initial_scale: NonNegative = 0.0
    eps_in_sqrt: bool = eqx.field(default=True, static=True)
    bias_correction: bool = eqx.field(default=False, static=True)

    def init_leaf(self, param: Array) -> RMSPropState:
        return self._fresh(param, centered=True, has_momentum=False)

    def direction(
        self, grad: Array, state: RMSPropState, leaf: Leaf
    ) -> tuple[Array, RMSPropState]:
        return self._rescale(grad, state, leaf.t)
