"""Schedules that start with a warm-up."""

from typing import (
    Annotated,
    Literal,
    final,
)

import equinox as eqx
from jaxtyping import Array

from .._fields.checked import FRACTION, AbstractChecked
from .._typing import checked, promoting
from ._base import (
    AbstractSchedule,
    Count,
    Length,
    NonNegativeValue,
    PositiveLength,
    PositiveValue,
    Scalar,
    Value,
    are_known,
    half_cosine,
    mix,
    power_of,
    progress,
)


@final
class WarmupConstant(AbstractSchedule):
    """A linear warm-up, then a constant; Optax's `warmup_constant_schedule`.

    Attributes:
        init_value: The value that the warm-up starts from.
        peak_value: The value after the warm-up.
        warmup_steps: The length of the warm-up. With 0 the value is always
            `peak_value`.

    Examples:
        >>> from eqopt.schedules import WarmupConstant
        >>> schedule = WarmupConstant(init_value=0.0, peak_value=1.0, warmup_steps=2)
        >>> [float(schedule(t)) for t in range(4)]
        [0.0, 0.5, 1.0, 1.0]
    """

    init_value: Value
    peak_value: Value
    warmup_steps: Length

    @checked
    @promoting
    def __call__(self, count: Count) -> Array:
        done = progress(count, 0, self.warmup_steps)
        return mix(self.init_value, self.peak_value, done)


@final
class WarmupCosine(AbstractSchedule):
    """A linear warm-up, then a cosine decay.

    This is Optax's `warmup_cosine_decay_schedule`, whose `peak_value` and `decay_steps`
    are `peak` and `total_steps` here.

    Attributes:
        peak: The value at the end of the warm-up.
        warmup_steps: The length of the warm-up.
        total_steps: The step at which the decay ends, counting the warm-up.
        init_value: The value that the warm-up starts from.
        end_value: The value from `total_steps` on.
        exponent: The power to which the cosine factor is raised, as in `Cosine`.

    Examples:
        >>> from eqopt.schedules import WarmupCosine
        >>> schedule = WarmupCosine(peak=1.0, warmup_steps=10, total_steps=110)
        >>> [round(float(schedule(t)), 3) for t in (0, 5, 10, 60, 110)]
        [0.0, 0.5, 1.0, 0.5, 0.0]
    """

    peak: NonNegativeValue
    warmup_steps: Length
    total_steps: PositiveLength
    init_value: NonNegativeValue = 0.0
    end_value: NonNegativeValue = 0.0
    exponent: NonNegativeValue = 1.0

    def __check_init__(self) -> None:
        AbstractChecked.__check_init__(self)  # Equinox runs a subclass's check first
        warmup, total = self.warmup_steps, self.total_steps
        if are_known(warmup, total) and warmup > total:
            raise ValueError(
                f"WarmupCosine: `total_steps` includes the warm-up, so it must be at "
                f"least `warmup_steps`, {warmup}, but got {total}."
            )
        first, peak = self.init_value, self.peak
        if are_known(first, peak, total) and first > peak and first >= total:
            raise ValueError(
                f"WarmupCosine: the warm-up would fall from {first} to {peak}, so the "
                "arguments seem to be in Optax's order. Here the order is `(peak, "
                "warmup_steps, total_steps, init_value)`."
            )

    @checked
    @promoting
    def __call__(self, count: Count) -> Array:
        warmup = self.warmup_steps
        rising = mix(self.init_value, self.peak, progress(count, 0, warmup))
        left = half_cosine(progress(count, warmup, self.total_steps - warmup))
        return mix(self.end_value, rising, power_of(left, self.exponent))


@final
class WarmupStableDecay(AbstractSchedule):
    """A linear warm-up, a constant, then a decay over the last steps.

    With a fraction `s` of the decay's steps done, the remaining fraction of the drop to
    `end_value` is `(1 - s) ** power`, or for a square-root cooldown
    `(1 - sqrt(s)) ** power`.

    Attributes:
        peak: The value between the warm-up and the decay.
        warmup_steps: The length of the warm-up.
        total_steps: The step at which the decay ends, counting all three phases.
        decay_steps: The length of the decay.
        init_value: The value that the warm-up starts from.
        end_value: The value from `total_steps` on.
        cooldown: `"linear"` or `"sqrt"`.
        power: The exponent of a power law.

    Examples:
        >>> from eqopt.schedules import WarmupStableDecay
        >>> schedule = WarmupStableDecay(
        ...     peak=1.0, warmup_steps=10, total_steps=100, decay_steps=20
        ... )
        >>> [float(schedule(t)) for t in (5, 10, 80, 90, 100)]
        [0.5, 1.0, 1.0, 0.5, 0.0]
    """

    peak: NonNegativeValue
    warmup_steps: Length
    total_steps: PositiveLength
    decay_steps: Length
    init_value: NonNegativeValue = 0.0
    end_value: NonNegativeValue = 0.0
    cooldown: Literal["linear", "sqrt"] = eqx.field(default="linear", static=True)
    power: PositiveValue = 1.0

    def __check_init__(self) -> None:
        AbstractChecked.__check_init__(self)  # Equinox runs a subclass's check first
        least, total = self.warmup_steps + self.decay_steps, self.total_steps
        if are_known(least, total) and least > total:
            raise ValueError(
                f"WarmupStableDecay: `total_steps` must be at least `warmup_steps + "
                f"decay_steps`, {least}, but got {total}."
            )

    @checked
    @promoting
    def __call__(self, count: Count) -> Array:
        warmed = progress(count, 0, self.warmup_steps)
        done = progress(count, self.total_steps - self.decay_steps, self.decay_steps)
        left = 1 - (power_of(done, 0.5) if self.cooldown == "sqrt" else done)
        left = power_of(left, self.power)
        return mix(self.end_value, mix(self.init_value, self.peak, warmed), left)


@final
class OneCycle(AbstractSchedule):
    """A cosine rise, then a cosine fall; Optax's `cosine_onecycle_schedule`.

    Attributes:
        transition_steps: The length of the whole cycle.
        peak_value: The highest value.
        pct_start: The fraction of the cycle spent rising, rounded down to whole steps.
        div_factor: The peak divided by the first value.
        final_div_factor: The first value divided by the last.

    Examples:
        >>> from eqopt.schedules import OneCycle
        >>> schedule = OneCycle(transition_steps=100, peak_value=1.0)
        >>> [round(float(schedule(t)), 6) for t in (0, 30, 100)]
        [0.04, 1.0, 4e-06]
    """

    transition_steps: PositiveLength
    peak_value: Value
    pct_start: Annotated[Scalar, FRACTION] = 0.3
    div_factor: PositiveValue = 25.0
    final_div_factor: PositiveValue = 1e4

    @checked
    @promoting
    def __call__(self, count: Count) -> Array:
        top = self.pct_start * self.transition_steps // 1
        first = self.peak_value / self.div_factor
        rising = mix(self.peak_value, first, half_cosine(progress(count, 0, top)))
        left = half_cosine(progress(count, top, self.transition_steps - top))
        return mix(first / self.final_div_factor, rising, left)
