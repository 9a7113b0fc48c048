"""Schedules: Modules that map a step count, from 0, to a hyperparameter's value.

Their numbers are leaves, so `vmap` sweeps them and `grad` differentiates them. A phase
of zero steps is over as soon as it begins.
"""

import inspect
import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    TypeAlias,
    cast,
    final,
)

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Real

from ._core.fields import (
    ANY,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    AbstractChecked,
    Hyper,
    Number,
    Schedule,
)
from ._typing import checked, promoting

__all__ = [
    "Constant",
    "Cosine",
    "Exponential",
    "Join",
    "Linear",
    "OneCycle",
    "Piecewise",
    "Polynomial",
    "Product",
    "Restarts",
    "WarmupConstant",
    "WarmupCosine",
    "WarmupStableDecay",
]

if TYPE_CHECKING:
    _Number: TypeAlias = Any  # to pyright an ArrayLike may be a bool or complex
else:
    _Number = Number

_Value: TypeAlias = Annotated[_Number, ANY]
_NonNegative: TypeAlias = Annotated[_Number, NON_NEGATIVE]
_Positive: TypeAlias = Annotated[_Number, POSITIVE]
_Count: TypeAlias = Real[ArrayLike, "..."]


def _float(x: ArrayLike) -> Array:
    # Dividing int32 counts would give float32 even where float64 is on.
    return jnp.asarray(x, float)


def _progress(count: ArrayLike, begin: ArrayLike, steps: ArrayLike) -> Array:
    """How much of the phase of `steps` steps from `begin` is done, from 0 to 1."""
    elapsed = _float(count) - begin
    # The inner `where` keeps 0 / 0 out of the gradient.
    done = jnp.maximum(elapsed, 0) / jnp.where(_float(steps) > 0, steps, 1)
    return jnp.where(elapsed < steps, done, 1)


def _mix(start: _Number, end: _Number, fraction: Array) -> Array:
    return start * (1 - fraction) + end * fraction  # exact at both ends


def _power(base: Array, exponent: ArrayLike) -> Array:
    """`base ** exponent`, with finite gradients where `base` is 0."""
    safe = jnp.where(base > 0, base, 1) ** exponent
    return jnp.where(base > 0, safe, _float(exponent) == 0)


def _half_cosine(fraction: Array) -> Array:
    """Falls from 1 to 0."""
    return (1 + jnp.cos(jnp.pi * fraction)) / 2


def _known(*values: Any) -> bool:
    return not any(isinstance(value, Array) for value in values)


class _AbstractSchedule(AbstractChecked):
    _prefix: ClassVar[str] = "schedules."
    __array_ufunc__ = None  # so that a NumPy number on the left defers to `__rmul__`

    def __mul__(self, other: Hyper) -> "Product":
        return Product(self, other)

    def __rmul__(self, other: Hyper) -> "Product":
        return Product(other, self)


@final
class Product(_AbstractSchedule):
    """The product of two schedules, or of one and a number. `*` makes one.

    Attributes:
        first: A number, a scalar array or any schedule.
        second: Likewise.

    Examples:
        >>> from eqopt.schedules import Linear
        >>> schedule = 0.5 * Linear(0.0, 1.0, 4) * (lambda t: 1 / t)
        >>> float(schedule(2))
        0.125
    """

    first: Hyper
    second: Hyper

    @checked
    @promoting
    def __call__(self, count: _Count) -> Array:
        x, y = (f(count) if callable(f) else f for f in (self.first, self.second))
        return jnp.ones_like(_float(count)) * cast(Array, x) * cast(Array, y)


@final
class Constant(_AbstractSchedule):
    """The same value at every step; Optax's `constant_schedule`.

    Attributes:
        value: The value.

    Examples:
        >>> from eqopt.schedules import Constant
        >>> float(Constant(0.5)(100))
        0.5
    """

    value: _Value

    @checked
    @promoting
    def __call__(self, count: _Count) -> Array:
        return jnp.full_like(_float(count), self.value)


@final
class Linear(_AbstractSchedule):
    """A straight line between two values; Optax's `linear_schedule`.

    Attributes:
        init_value: The value until the transition begins.
        end_value: The value once it is over.
        transition_steps: Its length. With 0 the value jumps to `end_value`.
        transition_begin: The step at which it begins.

    Examples:
        >>> from eqopt.schedules import Linear
        >>> schedule = Linear(1.0, 0.0, transition_steps=4)
        >>> [float(schedule(t)) for t in (0, 1, 4, 9)]
        [1.0, 0.75, 0.0, 0.0]
    """

    init_value: _Value
    end_value: _Value
    transition_steps: _NonNegative
    transition_begin: _NonNegative = 0

    @checked
    @promoting
    def __call__(self, count: _Count) -> Array:
        done = _progress(count, self.transition_begin, self.transition_steps)
        return _mix(self.init_value, self.end_value, done)


@final
class Polynomial(_AbstractSchedule):
    r"""A polynomial between two values; Optax's `polynomial_schedule`.

    With a fraction $s$ of the transition done, the value is

    $$v_\text{end} + (v_\text{init} - v_\text{end}) (1 - s)^p.$$

    Attributes:
        init_value: The value until the transition begins.
        end_value: The value once it is over.
        power: The exponent $p$.
        transition_steps: Its length. With 0 the value jumps to `end_value`.
        transition_begin: The step at which it begins.

    Examples:
        >>> from eqopt.schedules import Polynomial
        >>> float(Polynomial(1.0, 0.0, power=2, transition_steps=4)(2))
        0.25
    """

    init_value: _Value
    end_value: _Value
    power: _NonNegative
    transition_steps: _NonNegative
    transition_begin: _NonNegative = 0

    @checked
    @promoting
    def __call__(self, count: _Count) -> Array:
        done = _progress(count, self.transition_begin, self.transition_steps)
        return _mix(self.end_value, self.init_value, _power(1 - done, self.power))


@final
class Cosine(_AbstractSchedule):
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
        >>> schedule = Cosine(1.0, decay_steps=100, alpha=0.1)
        >>> [round(float(schedule(t)), 3) for t in (0, 50, 100)]
        [1.0, 0.55, 0.1]
    """

    init_value: _Value
    decay_steps: _Positive
    alpha: _NonNegative = 0.0
    exponent: _NonNegative = 1.0

    @checked
    @promoting
    def __call__(self, count: _Count) -> Array:
        left = _half_cosine(_progress(count, 0, self.decay_steps))
        return self.init_value * _mix(self.alpha, 1, _power(left, self.exponent))


@final
class WarmupConstant(_AbstractSchedule):
    """A linear warm-up, then a constant; Optax's `warmup_constant_schedule`.

    Attributes:
        init_value: The value that the warm-up starts from.
        peak_value: The value after it.
        warmup_steps: Its length. With 0 the value is always `peak_value`.

    Examples:
        >>> from eqopt.schedules import WarmupConstant
        >>> schedule = WarmupConstant(0.0, 1.0, warmup_steps=2)
        >>> [float(schedule(t)) for t in range(4)]
        [0.0, 0.5, 1.0, 1.0]
    """

    init_value: _Value
    peak_value: _Value
    warmup_steps: _NonNegative

    @checked
    @promoting
    def __call__(self, count: _Count) -> Array:
        done = _progress(count, 0, self.warmup_steps)
        return _mix(self.init_value, self.peak_value, done)


@final
class WarmupCosine(_AbstractSchedule):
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

    peak: _NonNegative
    warmup_steps: _NonNegative
    total_steps: _Positive
    init_value: _NonNegative = 0.0
    end_value: _NonNegative = 0.0
    exponent: _NonNegative = 1.0

    def __check_init__(self) -> None:
        AbstractChecked.__check_init__(self)  # Equinox runs a subclass's check first
        warmup, total = self.warmup_steps, self.total_steps
        if _known(warmup, total) and warmup > total:
            raise ValueError(
                f"WarmupCosine: `total_steps` includes the warm-up, so it must be at "
                f"least `warmup_steps`, {warmup}, but got {total}."
            )

    @checked
    @promoting
    def __call__(self, count: _Count) -> Array:
        warmup = self.warmup_steps
        rising = _mix(self.init_value, self.peak, _progress(count, 0, warmup))
        left = _half_cosine(_progress(count, warmup, self.total_steps - warmup))
        return _mix(self.end_value, rising, _power(left, self.exponent))


@final
class WarmupStableDecay(_AbstractSchedule):
    """A linear warm-up, a constant, then a decay over the last steps.

    With the share `s` of the decay done, the share of the way that is left is
    `(1 - s) ** power`, or for a square-root cooldown `(1 - sqrt(s)) ** power`.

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
        >>> schedule = WarmupStableDecay(1.0, 10, total_steps=100, decay_steps=20)
        >>> [float(schedule(t)) for t in (5, 10, 80, 90, 100)]
        [0.5, 1.0, 1.0, 0.5, 0.0]
    """

    peak: _NonNegative
    warmup_steps: _NonNegative
    total_steps: _Positive
    decay_steps: _NonNegative
    init_value: _NonNegative = 0.0
    end_value: _NonNegative = 0.0
    cooldown: Literal["linear", "sqrt"] = eqx.field(default="linear", static=True)
    power: _Positive = 1.0

    def __check_init__(self) -> None:
        AbstractChecked.__check_init__(self)  # Equinox runs a subclass's check first
        least, total = self.warmup_steps + self.decay_steps, self.total_steps
        if _known(least, total) and least > total:
            raise ValueError(
                f"WarmupStableDecay: `total_steps` must be at least `warmup_steps + "
                f"decay_steps`, {least}, but got {total}."
            )

    @checked
    @promoting
    def __call__(self, count: _Count) -> Array:
        warmed = _progress(count, 0, self.warmup_steps)
        done = _progress(count, self.total_steps - self.decay_steps, self.decay_steps)
        left = 1 - (_power(done, 0.5) if self.cooldown == "sqrt" else done)
        left = _power(left, self.power)
        return _mix(self.end_value, _mix(self.init_value, self.peak, warmed), left)


@final
class Exponential(_AbstractSchedule):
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
        >>> schedule = Exponential(1.0, 10, decay_rate=0.5, end_value=0.125)
        >>> [float(schedule(t)) for t in (0, 10, 20, 1000)]
        [1.0, 0.5, 0.25, 0.125]
    """

    init_value: _Value
    transition_steps: _Positive
    decay_rate: _Positive
    transition_begin: _NonNegative = 0
    staircase: bool = eqx.field(default=False, static=True)
    end_value: _Value | None = None

    @checked
    @promoting
    def __call__(self, count: _Count) -> Array:
        elapsed = jnp.maximum(_float(count) - self.transition_begin, 0)
        if self.staircase:
            periods = elapsed // self.transition_steps
        else:
            periods = elapsed / self.transition_steps
        value = self.init_value * self.decay_rate**periods
        if self.end_value is None:
            return value
        past = lax.stop_gradient(value - self.end_value)
        reached = jnp.where(_float(self.decay_rate) < 1, past < 0, past > 0)
        # Growth past the ceiling overflows, which would make the gradient NaN.
        value = self.init_value * self.decay_rate ** jnp.where(reached, 0, periods)
        return jnp.where(reached, self.end_value, value)


@final
class OneCycle(_AbstractSchedule):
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

    transition_steps: _Positive
    peak_value: _Value
    pct_start: Annotated[_Number, FRACTION] = 0.3
    div_factor: _Positive = 25.0
    final_div_factor: _Positive = 1e4

    @checked
    @promoting
    def __call__(self, count: _Count) -> Array:
        top = self.pct_start * self.transition_steps // 1
        first = self.peak_value / self.div_factor
        rising = _mix(self.peak_value, first, _half_cosine(_progress(count, 0, top)))
        left = _half_cosine(_progress(count, top, self.transition_steps - top))
        return _mix(first / self.final_div_factor, rising, left)


@final
class Piecewise(_AbstractSchedule):
    """A value that is multiplied by a factor at each boundary.

    This is Optax's `piecewise_constant_schedule`, or with `interpolate_type` its
    `piecewise_interpolate_schedule`.

    Args:
        init_value: The first value.
        boundaries_and_scales: The factor that applies from each of these steps on.
        interpolate_type: `None` to jump at each boundary, or how to move from one
            boundary's value to the next.

    Examples:
        >>> from eqopt.schedules import Piecewise
        >>> schedule = Piecewise(1.0, {10: 0.5, 20: 0.5})
        >>> [float(schedule(t)) for t in (9, 10, 20)]
        [1.0, 0.5, 0.25]
    """

    init_value: _Value
    boundaries: tuple[_Number, ...]
    scales: tuple[_Number, ...]
    interpolate_type: Literal["linear", "cosine"] | None = eqx.field(static=True)

    @checked
    def __init__(
        self,
        init_value: Number,
        boundaries_and_scales: Mapping[Any, Number] | None = None,
        interpolate_type: Literal["linear", "cosine"] | None = None,
    ):
        scales = boundaries_and_scales or {}
        for step, scale in scales.items():
            if not isinstance(step, numbers.Real) or step not in NON_NEGATIVE:
                raise ValueError(
                    f"Piecewise: the keys of `boundaries_and_scales` must be steps of "
                    f"at least 0, but got {step!r}."
                )
            if _known(scale) and scale not in NON_NEGATIVE:
                raise ValueError(
                    f"Piecewise: `boundaries_and_scales[{step}]` must be at least 0, "
                    f"but got {scale}."
                )
        self.init_value = init_value
        self.boundaries = tuple(sorted(scales))
        self.scales = tuple(scales[step] for step in self.boundaries)
        self.interpolate_type = interpolate_type

    def _arguments(self) -> dict[str, Any]:
        scales = dict(zip(self.boundaries, self.scales, strict=True))
        return {"boundaries_and_scales": scales or None}

    @checked
    @promoting
    def __call__(self, count: _Count) -> Array:
        value = jnp.full_like(_float(count), self.init_value)
        spans = itertools.pairwise((0, *self.boundaries))
        for (begin, end), scale in zip(spans, self.scales, strict=True):
            begin = end if self.interpolate_type is None else begin
            done = _progress(count, begin, end - begin)
            if self.interpolate_type == "cosine":
                done = 1 - _half_cosine(done)
            value *= _mix(1, scale, done)
        return value


def _join(
    schedules: Sequence[Schedule], boundaries: Sequence[Any], count: ArrayLike
) -> Array:
    count = jnp.asarray(count)
    turn = sum(count >= boundary for boundary in boundaries)
    value = jnp.zeros_like(_float(count))
    for i, (schedule, begin) in enumerate(
        zip(schedules, (0, *boundaries), strict=True)
    ):
        # Out of its turn a schedule might give NaN, which would reach the gradient.
        local = jnp.where(turn == i, count - begin, 0)
        value = jnp.where(turn == i, schedule(local), value)
    return value


@final
class Join(_AbstractSchedule):
    """Schedules in turn, each counting from 0; Optax's `join_schedules`.

    Args:
        schedules: Modules from here, or any functions of the count.
        boundaries: The step at which each schedule but the first takes over.

    Examples:
        >>> from eqopt.schedules import Constant, Join, Linear
        >>> schedule = Join([Constant(1.0), Linear(1.0, 0.0, 4)], boundaries=[10])
        >>> [float(schedule(t)) for t in (9, 10, 12)]
        [1.0, 1.0, 0.5]
    """

    schedules: tuple[Schedule, ...]
    boundaries: tuple[_Number, ...]

    @checked
    def __init__(self, schedules: Sequence[Schedule], boundaries: Sequence[_Number]):
        if len(schedules) != len(boundaries) + 1:
            raise ValueError(
                f"Join: `boundaries` needs one step between each two `schedules`, but "
                f"got {len(boundaries)} for {len(schedules)} schedules."
            )
        for i, schedule in enumerate(schedules):
            if not callable(schedule) or isinstance(schedule, type):
                raise TypeError(
                    f"Join: `schedules[{i}]` must be a schedule, such as "
                    f"Constant(0.1), but got {schedule!r}."
                )
        spans = itertools.pairwise((0, *boundaries))
        if _known(*boundaries) and not all(begin <= end for begin, end in spans):
            raise ValueError(
                f"Join: `boundaries` must be at least 0 and in rising order, but got "
                f"{list(boundaries)}. They count from step 0, not from each other."
            )
        self.schedules = tuple(schedules)
        self.boundaries = tuple(boundaries)

    @checked
    @promoting
    def __call__(self, count: _Count) -> Array:
        return _join(self.schedules, self.boundaries, count)


def _cycle(
    init_value: Number,
    peak_value: Number,
    warmup_steps: Number,
    decay_steps: Number,
    end_value: Number = 0.0,
    exponent: Number = 1.0,
) -> WarmupCosine:
    return WarmupCosine(
        peak_value, warmup_steps, decay_steps, init_value, end_value, exponent
    )


@final
class Restarts(_AbstractSchedule):
    """Cycles of warm-up and cosine decay, one after another; Optax's `sgdr_schedule`.

    Args:
        cosine_kwargs: For each cycle a `WarmupCosine`, or Optax's dict: `init_value`,
            `peak_value`, `warmup_steps`, `decay_steps` (the cycle's whole length), and
            optionally `end_value` and `exponent`.

    Examples:
        >>> from eqopt.schedules import Restarts, WarmupCosine
        >>> schedule = Restarts([WarmupCosine(1.0, 0, 10), WarmupCosine(0.5, 0, 20)])
        >>> [round(float(schedule(t)), 3) for t in (0, 5, 10, 20, 30)]
        [1.0, 0.5, 0.5, 0.25, 0.0]
    """

    cycles: tuple[WarmupCosine, ...]

    @checked
    def __init__(self, cosine_kwargs: Iterable[WarmupCosine | Mapping[str, Any]]):
        cycles = []
        for i, cycle in enumerate(cosine_kwargs):
            if not isinstance(cycle, WarmupCosine):
                try:
                    inspect.signature(_cycle).bind(**cycle)
                except TypeError as error:
                    raise TypeError(
                        f"Restarts: `cosine_kwargs[{i}]`: {error}"
                    ) from None
                cycle = _cycle(**cycle)
            cycles.append(cycle)
        if not cycles:
            raise ValueError("Restarts: `cosine_kwargs` needs at least one cycle.")
        self.cycles = tuple(cycles)

    def _arguments(self) -> dict[str, Any]:
        return {"cosine_kwargs": self.cycles}

    @checked
    @promoting
    def __call__(self, count: _Count) -> Array:
        ends = itertools.accumulate(cycle.total_steps for cycle in self.cycles[:-1])
        return _join(self.cycles, tuple(ends), count)
