"""Schedules that follow one curve."""

from typing import (
    final,
)

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._typing import checked, promoting
from ._base import (
    AbstractSchedule,
    Count,
    Length,
    NonNegativeValue,
    PositiveLength,
    PositiveValue,
    Value,
    as_float,
    half_cosine,
    mix,
    power_of,
    progress,
)


@final
class Constant(AbstractSchedule):
    """The same value at every step; Optax's `constant_schedule`.

    Attributes:
        value: The value.

    Examples:
        >>> from eqopt.schedules import Constant
        >>> float(Constant(0.5)(100))
        0.5
    """

    value: Value

    @checked
    @promoting
    def __call__(self, count: Count) -> Array:
        return jnp.full_like(as_float(count), self.value)


@final
class Linear(AbstractSchedule):
    """A straight line between two values; Optax's `linear_schedule`.

    Attributes:
        init_value: The value until the transition begins.
        end_value: The value after the transition.
        transition_steps: The length of the transition. With 0 the value jumps to
            `end_value`.
        transition_begin: The step at which the transition begins.

    Examples:
        >>> from eqopt.schedules import Linear
        >>> schedule = Linear(init_value=1.0, end_value=0.0, transition_steps=4)
        >>> [float(schedule(t)) for t in (0, 1, 4, 9)]
        [1.0, 0.75, 0.0, 0.0]
    """

    init_value: Value
    end_value: Value
    transition_steps: Length
    transition_begin: Length = 0

    @checked
    @promoting
    def __call__(self, count: Count) -> Array:
        done = progress(count, self.transition_begin, self.transition_steps)
        return mix(self.init_value, self.end_value, done)


@final
class Polynomial(AbstractSchedule):
    r"""A polynomial between two values; Optax's `polynomial_schedule`.

    With a fraction $s$ of the transition done, the value is

    $$v_\text{end} + (v_\text{init} - v_\text{end}) (1 - s)^p.$$

    Attributes:
        init_value: The value until the transition begins.
        end_value: The value after the transition.
        power: The exponent $p$.
        transition_steps: The length of the transition. With 0 the value jumps to
            `end_value`.
        transition_begin: The step at which the transition begins.

    Examples:
        >>> from eqopt.schedules import Polynomial
        >>> schedule = Polynomial(
        ...     init_value=1.0, end_value=0.0, power=2, transition_steps=4
        ... )
        >>> float(schedule(2))
        0.25
    """

    init_value: Value
    end_value: Value
    power: NonNegativeValue
    transition_steps: Length
    transition_begin: Length = 0

    @checked
    @promoting
    def __call__(self, count: Count) -> Array:
        done = progress(count, self.transition_begin, self.transition_steps)
        return mix(self.end_value, self.init_value, power_of(1 - done, self.power))


@final
class Cosine(AbstractSchedule):
    r"""Half a cosine wave, falling; Optax's `cosine_decay_schedule`.

    With a fraction $s$ of the decay done, the value is

    $$v \left(\alpha + (1 - \alpha) \left(\frac{1 + \cos \pi s}{2}\right)^p\right).$$

    Attributes:
        init_value: The first value, $v$.
        decay_steps: The length of the decay.
        alpha: The last value, as a multiple of the first.
        exponent: The exponent $p$.

    Examples:
        >>> from eqopt.schedules import Cosine
        >>> schedule = Cosine(init_value=1.0, decay_steps=100, alpha=0.1)
        >>> [round(float(schedule(t)), 3) for t in (0, 50, 100)]
        [1.0, 0.55, 0.1]
    """

    init_value: Value
    decay_steps: PositiveLength
    alpha: NonNegativeValue = 0.0
    exponent: NonNegativeValue = 1.0

    @checked
    @promoting
    def __call__(self, count: Count) -> Array:
        left = half_cosine(progress(count, 0, self.decay_steps))
        return self.init_value * mix(self.alpha, 1, power_of(left, self.exponent))


@final
class Exponential(AbstractSchedule):
    r"""Exponential decay or growth; Optax's `exponential_decay`.

    $$v \, r^{\max(t - t_0, 0) / T}$$

    Attributes:
        init_value: The first value, $v$.
        transition_steps: The number of steps $T$ for one factor of `decay_rate`.
        decay_rate: The factor $r$.
        transition_begin: The step $t_0$ until which the value is constant.
        staircase: Whether to round the exponent down.
        end_value: A floor if `decay_rate` is below 1, and a ceiling otherwise.

    Examples:
        >>> from eqopt.schedules import Exponential
        >>> schedule = Exponential(
        ...     init_value=1.0, transition_steps=10, decay_rate=0.5, end_value=0.125
        ... )
        >>> [float(schedule(t)) for t in (0, 10, 20, 1000)]
        [1.0, 0.5, 0.25, 0.125]
    """

    init_value: Value
    transition_steps: PositiveLength
    decay_rate: PositiveValue
    transition_begin: Length = 0
    staircase: bool = eqx.field(default=False, static=True)
    end_value: Value | None = None

    @checked
    @promoting
    def __call__(self, count: Count) -> Array:
        elapsed = jnp.maximum(as_float(count) - self.transition_begin, 0)
        if self.staircase:
            periods = elapsed // self.transition_steps
        else:
            periods = elapsed / self.transition_steps
        value = self.init_value * self.decay_rate**periods
        if self.end_value is None:
            return value
        past = lax.stop_gradient(value - self.end_value)
        reached = jnp.where(as_float(self.decay_rate) < 1, past < 0, past > 0)
        # Growth past the ceiling overflows, which would make the gradient NaN.
        value = self.init_value * self.decay_rate ** jnp.where(reached, 0, periods)
        return jnp.where(reached, self.end_value, value)
