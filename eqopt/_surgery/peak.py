"""Rescaling a schedule, so that it keeps its shape and has a given peak."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from .. import schedules as s
from .._fields.checked import is_zero
from .._typing import promoting

# The fields that are in the units of a schedule's value, with its peak first.
_LEVELS: dict[type, tuple[str, ...]] = {
    s.Constant: ("value",),
    s.Cosine: ("init_value",),
    s.OneCycle: ("peak_value",),
    s.WarmupConstant: ("peak_value", "init_value"),
    s.WarmupCosine: ("peak", "init_value", "end_value"),
    s.WarmupInverseSqrt: ("peak",),
    s.WarmupStableDecay: ("peak", "init_value", "end_value"),
}
_DENSE, _LAST = 2**16, 2**31 - 1


@promoting
def _highest(schedule: Callable[..., Any], name: str) -> Any:
    """The largest magnitude at the early steps, and at later ones 0.02% apart."""
    late = np.geomspace(_DENSE, _LAST, _DENSE).astype(np.int32)
    counts = np.concatenate([np.arange(_DENSE, dtype=np.int32), late])
    with jax.ensure_compile_time_eval():
        sizes = jnp.abs(jax.vmap(schedule)(jnp.asarray(counts)))
        peak = jnp.nanmax(sizes)
    if isinstance(peak, jax.core.Tracer):
        return peak
    peak, early = float(peak), np.nanmax(np.asarray(sizes)[counts < _LAST // 2])
    if not 0 < peak < np.inf or peak > 1.01 * early:
        raise ValueError(
            f"`{name}` is a schedule that is always 0 or rises for ever, so a number "
            "cannot set its peak. Pass a schedule, such as `schedules.Constant(value)`."
        )
    return peak


def _is_multiple(product: s.Product) -> bool:
    return not callable(product.first) and callable(product.second)


def with_peak(schedule: Callable[..., Any], peak: Any, name: str) -> Any:
    """`schedule` times a constant. `name` is that of the hyperparameter."""
    while isinstance(schedule, s.Product) and _is_multiple(schedule):
        schedule = schedule.second  # so that products do not pile up
    if type(schedule) in _LEVELS:
        top, *others = _LEVELS[type(schedule)]
        old, levels = getattr(schedule, top), {x: getattr(schedule, x) for x in others}
        levels = {field: x for field, x in levels.items() if not is_zero(x)}
        # A peak that is or may be 0 would lose the ratios of the other levels.
        if not levels or not (is_zero(peak) or eqx.is_array(peak) or is_zero(old)):
            scaled = {field: peak * (x / old) for field, x in levels.items()}
            return dataclasses.replace(schedule, **scaled, **{top: peak})  # pyright: ignore[reportArgumentType]
    return s.Product(peak / _highest(schedule, name), schedule)
