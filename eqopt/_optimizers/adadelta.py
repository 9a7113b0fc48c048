from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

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
    ema,
    mask_field,
    sqrt,
)
from ._formulas import coupled, rsqrt


class AdadeltaState(AbstractCountedState):
    """The average squares of the gradient, `e_g`, and of the direction, `e_x`."""

    # `e_x` feeds on itself, and on `e_g`, so the errors of either would compound.
    e_g: Precise
    e_x: Precise


class AbstractAdadelta(AbstractLeafwise[AdadeltaState]):
    rho: eqx.AbstractVar[Any]
    eps: eqx.AbstractVar[Any]

    flattenable: ClassVar[bool] = True
    reads_age: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> AdadeltaState:
        return AdadeltaState(jnp.zeros_like(param.real), jnp.zeros_like(param.real))

    def _rescale(
        self, grad: Array, state: AdadeltaState
    ) -> tuple[Array, AdadeltaState]:
        e_g = ema(state.e_g, abs2(grad), self.rho)
        u = grad * rsqrt(e_g, self.eps) * sqrt(state.e_x + self.eps)
        return u, AdadeltaState(e_g, ema(state.e_x, abs2(u), self.rho))


class Adadelta(AbstractAdadelta, AbstractRule[AdadeltaState]):
    r"""Scale the gradient by the ratio of recent steps to recent gradients.

    $$v \leftarrow \rho v + (1 - \rho) |g|^2, \qquad
    u = g \sqrt{\frac{x + \epsilon}{v + \epsilon}}, \qquad
    x \leftarrow \rho x + (1 - \rho) |u|^2$$

    From Zeiler, *ADADELTA: An Adaptive Learning Rate Method*, arXiv 1212.5701.

    Args:
        learning_rate: The learning rate, which is 1 in the paper. With `None`, as in
            Optax, the result is $u$ itself, for a `ScaleByLearningRate` to follow.
        rho: $\rho$, the decay of both averages.
        eps: A small $\epsilon$ that prevents division by zero.
        weight_decay: An L2 penalty: $\lambda w$ is added to $g$ first.
        weight_decay_mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Adadelta(1.0)
    """

    learning_rate: NonNegative | None = None
    rho: Fraction = 0.9
    eps: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0
    weight_decay_mask: Mask = mask_field()

    @property
    def descends(self) -> bool:
        return self.learning_rate is not None

    @property
    def gives_step(self) -> bool:
        return self.descends

    @property
    def mask(self) -> Mask:
        return self.weight_decay_mask

    def direction(
        self, grad: Array, state: AdadeltaState, leaf: Leaf
    ) -> tuple[Step, AdadeltaState]:
        u, state = self._rescale(coupled(grad, leaf), state)
        if self.learning_rate is None:
            return Step(-u, 1.0), state
        return Step(u, self.learning_rate), state


class ScaleByAdadelta(AbstractAdadelta, AbstractLeafTransform[AdadeltaState]):
    r"""The direction of `Adadelta`, as a stage of a `Chain`.

    Args:
        rho: $\rho$, the decay of both averages.
        eps: A small $\epsilon$ that prevents division by zero.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Chain(eqopt.ScaleByAdadelta(), eqopt.ScaleByLearningRate(1e-3))
    """

    rho: Fraction = 0.9
    eps: NonNegative = 1e-6

    def direction(
        self, grad: Array, state: AdadeltaState, leaf: Leaf
    ) -> tuple[Array, AdadeltaState]:
        return self._rescale(grad, state)
