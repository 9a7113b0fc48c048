"""A schedule that decays without knowing the length of the run."""

from typing import final

from jaxtyping import Array

from .._typing import checked, promoting
from ._base import (
    AbstractSchedule,
    Count,
    Length,
    NonNegativeValue,
    PositiveLength,
    as_float,
    progress,
)


@final
class WarmupInverseSqrt(AbstractSchedule):
    r"""A linear warm-up from 0, then a decay as the inverse square root of the step.

    At $t$ steps after the warm-up, the value is $v / \sqrt{1 + t / T}$. With
    `timescale=warmup_steps` this is the schedule of *Attention Is All You Need*.

    Attributes:
        peak: The value at the end of the warm-up, $v$.
        warmup_steps: The length of the warm-up.
        timescale: $T$. The value has halved after $3 T$ steps.

    Examples:
        >>> from eqopt.schedules import WarmupInverseSqrt
        >>> schedule = WarmupInverseSqrt(1.0, warmup_steps=10, timescale=100)
        >>> [float(schedule(t)) for t in (5, 10, 310, 1510)]
        [0.5, 1.0, 0.5, 0.25]
    """

    peak: NonNegativeValue
    warmup_steps: Length
    timescale: PositiveLength

    @checked
    @promoting
    def __call__(self, count: Count) -> Array:
        since = (as_float(count) - self.warmup_steps).clip(0)
        warmed = progress(count, 0, self.warmup_steps)
        return self.peak * warmed / (1 + since / self.timescale) ** 0.5
