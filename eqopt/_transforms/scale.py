"""Stages that multiply the updates by a number."""

from typing import ClassVar

import equinox as eqx
from jaxtyping import Array

from .._bases.leaf import AbstractScaling, Leaf
from .._core.call import Step
from .._core.fields import Hyper, NonNegative
from .._core.state import CountState


class _AbstractScale(AbstractScaling[CountState]):
    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False
    _descends: ClassVar[bool | None] = None

    def init_leaf(self, param: Array) -> CountState:
        return CountState()


class Scale(_AbstractScale):
    """Multiply the updates by `step_size`, which may be negative or a schedule.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, g = eqopt.Scale(-2.0), jnp.ones(2)
        >>> print(opt.update(g, opt.init(g))[0])
        [-2. -2.]
    """

    step_size: Hyper

    def direction(
        self, grad: Array, state: CountState, leaf: Leaf
    ) -> tuple[Array, CountState]:
        return self.step_size * grad, state


class ScaleBySchedule(_AbstractScale):
    """Multiply the updates by `step_size_fn(count)`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, g = eqopt.ScaleBySchedule(lambda count: 2 / (count + 1)), jnp.ones(2)
        >>> print(opt.update(g, opt.init(g))[0])
        [2. 2.]
    """

    step_size_fn: Hyper

    def direction(
        self, grad: Array, state: CountState, leaf: Leaf
    ) -> tuple[Array, CountState]:
        return self.step_size_fn * grad, state


class ScaleByLearningRate(_AbstractScale):
    """Multiply the updates by `-learning_rate`, or without `flip_sign` by the rate.

    With no rate it changes nothing.

    Examples:
        >>> import eqopt
        >>> adam = eqopt.Chain(eqopt.ScaleByAdam(), eqopt.ScaleByLearningRate(1e-3))
    """

    learning_rate: NonNegative | None = None
    flip_sign: bool = eqx.field(default=True, static=True, kw_only=True)

    def direction(
        self, grad: Array, state: CountState, leaf: Leaf
    ) -> tuple[Array | Step, CountState]:
        if self.learning_rate is None:
            return grad, state
        if self.flip_sign:
            return Step(grad, self.learning_rate), state
        return self.learning_rate * grad, state
