"""Schedules that are made of pieces."""

import inspect
import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import (
    Any,
    Literal,
    final,
)

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._fields.checked import (
    NON_NEGATIVE,
    STEPS,
    Number,
    Schedule,
)
from .._typing import checked, promoting
from ._base import (
    AbstractSchedule,
    Count,
    Scalar,
    Value,
    are_known,
    as_float,
    half_cosine,
    mix,
    progress,
)
from ._warmup import WarmupCosine


@final
class Piecewise(AbstractSchedule):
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

    init_value: Value
    boundaries: tuple[Scalar, ...]
    scales: tuple[Scalar, ...]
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
            if not isinstance(step, numbers.Real) or step not in STEPS:
                raise ValueError(
                    f"Piecewise: the keys of `boundaries_and_scales` must be whole "
                    f"steps of at least 0, but got {step!r}."
                )
            if are_known(scale) and scale not in NON_NEGATIVE:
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
    def __call__(self, count: Count) -> Array:
        value = jnp.full_like(as_float(count), self.init_value)
        spans = itertools.pairwise((0, *self.boundaries))
        for (begin, end), scale in zip(spans, self.scales, strict=True):
            begin = end if self.interpolate_type is None else begin
            done = progress(count, begin, end - begin)
            if self.interpolate_type == "cosine":
                done = 1 - half_cosine(done)
            value *= mix(1, scale, done)
        return value


def _join(
    schedules: Sequence[Schedule], boundaries: Sequence[Any], count: ArrayLike
) -> Array:
    count = jnp.asarray(count)
    turn = sum(count >= boundary for boundary in boundaries)
    value = jnp.zeros_like(as_float(count))
    for i, (schedule, begin) in enumerate(
        zip(schedules, (0, *boundaries), strict=True)
    ):
        # Out of its turn a schedule might give NaN, which would reach the gradient.
        local = jnp.where(turn == i, count - begin, 0)
        value = jnp.where(turn == i, schedule(local), value)
    return value


@final
class Join(AbstractSchedule):
    """Schedules in turn, each counting from 0; Optax's `join_schedules`.

    Args:
        schedules: Modules from here, or any functions of the count.
        boundaries: The step at which each schedule but the first takes over.

    Examples:
        >>> from eqopt.schedules import Constant, Join, Linear
        >>> decay = Linear(init_value=1.0, end_value=0.0, transition_steps=4)
        >>> schedule = Join([Constant(1.0), decay], boundaries=[10])
        >>> [float(schedule(t)) for t in (9, 10, 12)]
        [1.0, 1.0, 0.5]
    """

    schedules: tuple[Schedule, ...]
    boundaries: tuple[Scalar, ...]

    @checked
    def __init__(self, schedules: Sequence[Schedule], boundaries: Sequence[Scalar]):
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
        if are_known(*boundaries) and not all(begin <= end for begin, end in spans):
            raise ValueError(
                f"Join: `boundaries` must be at least 0 and in rising order, but got "
                f"{list(boundaries)}. They count from step 0, not from each other."
            )
        if are_known(*boundaries) and not all(step in STEPS for step in boundaries):
            raise ValueError(
                f"Join: `boundaries` must be whole steps, but got {list(boundaries)}."
            )
        self.schedules = tuple(schedules)
        self.boundaries = tuple(boundaries)

    @checked
    @promoting
    def __call__(self, count: Count) -> Array:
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
class Restarts(AbstractSchedule):
    """Cycles of warm-up and cosine decay, one after another; Optax's `sgdr_schedule`.

    Args:
        cosine_kwargs: For each cycle a `WarmupCosine`, or Optax's dict: `init_value`,
            `peak_value`, `warmup_steps`, `decay_steps` (the cycle's whole length), and
            optionally `end_value` and `exponent`.

    Examples:
        >>> from eqopt.schedules import Restarts, WarmupCosine
        >>> first = WarmupCosine(peak=1.0, warmup_steps=0, total_steps=10)
        >>> second = WarmupCosine(peak=0.5, warmup_steps=0, total_steps=20)
        >>> schedule = Restarts([first, second])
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
    def __call__(self, count: Count) -> Array:
        ends = itertools.accumulate(cycle.total_steps for cycle in self.cycles[:-1])
        return _join(self.cycles, tuple(ends), count)
