"""Stages that multiply the updates by a number."""

from typing import ClassVar

import equinox as eqx
from jaxtyping import Array, ArrayLike

from ..extend import AbstractLeafTransform, CountState, Hyper, Leaf, NonNegative, Step


class _AbstractScale(AbstractLeafTransform[CountState]):
    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False
    descends: ClassVar[bool | None] = None

    def init_leaf(self, param: Array) -> CountState:
        return CountState()


class Scale(_AbstractScale):
    """Multiply the updates by `step_size`, which may be negative or a schedule.

    Args:
        step_size: The factor.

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

    Args:
        step_size_fn: A schedule, which may be negative.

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

    def metrics(self, state: CountState) -> dict[str, ArrayLike]:
        return {"step_size": self.step_size_fn}


class ScaleByLearningRate(_AbstractScale):
    """Multiply the updates by `-learning_rate`, or without `flip_sign` by the rate.

    With no rate it changes nothing.

    Args:
        learning_rate: The rate, which `metrics` reports and `Multiply` multiplies.
        flip_sign: Whether to turn the updates downhill.

    Examples:
        >>> import eqopt
        >>> adam = eqopt.Chain(eqopt.ScaleByAdam(), eqopt.ScaleByLearningRate(1e-3))
    """

    learning_rate: NonNegative | None = None
    flip_sign: bool = eqx.field(default=True, static=True, kw_only=True)

    @property
    def gives_step(self) -> bool:
        return self.flip_sign and self.learning_rate is not None

    def direction(
        self, grad: Array, state: CountState, leaf: Leaf
    ) -> tuple[Array | Step, CountState]:
        if self.learning_rate is None:
            return grad, state
        if self.flip_sign:
            return Step(grad, self.learning_rate), state
        return self.learning_rate * grad, state
