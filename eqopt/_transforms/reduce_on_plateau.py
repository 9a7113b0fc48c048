import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._core.arrays import cast_like, widen
from .._core.call import Call
from .._core.fields import (
    Decay,
    Fraction,
    NonNegative,
    Size,
    is_zero,
    resolve_schedules,
)
from .._core.objective import loss_value
from .._core.optimizer import AbstractStage
from .._core.scalars import scalar
from .._core.state import AbstractCountedState, increment, zero_count
from .._core.trees import each
from .._typing import PyTree


class ReduceOnPlateauState(AbstractCountedState):
    """The state of `ReduceOnPlateau`.

    Attributes:
        scale: The factor on the updates.
        best_value: The lowest mean loss so far.
        plateau_count: How many means have not improved on it.
        cooldown_count: How many more means are not counted.
        avg_value: The mean of the losses that are waiting to be judged.
    """

    scale: Float[Array, ""]
    best_value: Float[Array, ""]
    plateau_count: Int[Array, ""]
    cooldown_count: Int[Array, ""]
    avg_value: Float[Array, ""]


class ReduceOnPlateau(AbstractStage[ReduceOnPlateauState]):
    r"""Shrink the updates when the loss stops falling. It goes after an optimizer.

    It reads the extra argument `value`, which improves on the best so far, $f^*$, if

    $$f < (1 - \text{rtol}) f^* - \text{atol}$$

    Args:
        factor: What the scale is multiplied by on a plateau.
        patience: How many values without improvement make a plateau.
        rtol: The relative improvement that counts.
        atol: The absolute improvement that counts.
        cooldown: How many values after a plateau do not count towards the next.
        accumulation_size: The number of steps whose mean loss is one value.
        min_scale: The scale's floor.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Chain(eqopt.SGD(1.0), eqopt.ReduceOnPlateau(0.5, patience=1))
        >>> w = jnp.zeros(())
        >>> state = opt.init(w)
        >>> for _ in range(3):
        ...     w, state = opt.step(jnp.ones(()), w, state, value=1.0)
        >>> print(w, state[1].scale)
        -1.75 0.25
    """

    factor: Decay = 0.1
    patience: NonNegative = 10
    rtol: Fraction = 1e-4
    atol: NonNegative = 0.0
    cooldown: NonNegative = 0
    accumulation_size: Size = 1
    min_scale: NonNegative = 0.0

    flattenable: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if is_zero(self.factor):
            raise ValueError("ReduceOnPlateau: `factor` must be in (0, 1), but got 0.")

    def _init(
        self, params: PyTree, model: PyTree, key: Array | None
    ) -> ReduceOnPlateauState:
        return ReduceOnPlateauState(
            scale=scalar(1, params),
            best_value=scalar(jnp.finfo(scalar(0, params).dtype).max, params),
            plateau_count=zero_count(),
            cooldown_count=zero_count(),
            avg_value=scalar(0, params),
            count=zero_count(),
        )

    def _judged(self, state: ReduceOnPlateauState, mean: Array) -> ReduceOnPlateauState:
        improves = mean < (1 - self.rtol) * state.best_value - self.atol
        is_cooling = state.cooldown_count > 0
        waited = jnp.where(improves | is_cooling, 0, increment(state.plateau_count))
        reduces = (waited > 0) & (waited >= self.patience)
        scale = jnp.where(reduces, state.scale * self.factor, state.scale)
        return ReduceOnPlateauState(
            scale=jnp.maximum(scale, self.min_scale),
            best_value=jnp.where(improves, mean, state.best_value),
            plateau_count=jnp.where(reduces, 0, waited),
            cooldown_count=jnp.where(
                reduces, self.cooldown, state.cooldown_count - is_cooling
            ),
            avg_value=jnp.zeros_like(mean),
            count=state.count,
        )

    def _apply(
        self, grads: PyTree, state: ReduceOnPlateauState, params: PyTree, call: Call
    ) -> tuple[PyTree, ReduceOnPlateauState]:
        value = scalar(loss_value(call, self), state.avg_value)
        seen = state.count % self.accumulation_size
        mean = (seen * state.avg_value + value) / (seen + 1)
        judged = resolve_schedules(self, state.count)._judged(state, mean)
        is_due = seen + 1 == self.accumulation_size
        state = each(
            lambda new, old: cast_like(jnp.where(is_due, new, old), old),
            judged,
            dataclasses.replace(state, avg_value=mean),
        )
        updates = each(lambda u: cast_like(state.scale * u, widen(u)), grads)
        state = dataclasses.replace(state, count=increment(state.count))
        return call.emit(updates, params), state
