import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from .._fields.checked import is_zero
from .._numerics.scalars import scalar
from ..extend import (
    AbstractCountedState,
    AbstractTransform,
    Context,
    Decay,
    Fraction,
    InitContext,
    NonNegative,
    Shared,
    Size,
    Updates,
    cast_like,
    each,
    increment,
    widen,
    zero_count,
)


class ReduceOnPlateauState(AbstractCountedState):
    """The state of `ReduceOnPlateau`.

    Attributes:
        scale: The factor on the updates.
        best_value: The lowest mean loss so far.
        plateau_count: How many means have not improved on it.
        cooldown_count: How many more means are not counted.
        avg_value: The mean of the losses that are waiting to be judged.
    """

    scale: Shared[Float[Array, ""]]
    best_value: Shared[Float[Array, ""]]
    plateau_count: Shared[Int[Array, ""]]
    cooldown_count: Shared[Int[Array, ""]]
    avg_value: Shared[Float[Array, ""]]


class ReduceOnPlateau(AbstractTransform[ReduceOnPlateauState]):
    r"""Reduce the learning rate when the loss stops improving.

    Put it after the optimizer in a `Chain`, where it scales the updates. It reads the
    loss $f$ from the extra argument `value`, which improves on the best so far, $f^*$,
    if

    $$f < f^* - \text{rtol} |f^*| - \text{atol}$$

    One minibatch's loss is too noisy for that. So in `fit` the values are the scores of
    `validate`, or without it the mean training loss of each epoch.

    Args:
        factor: What the scale is multiplied by on a plateau.
        patience: How many values without improvement make a plateau.
        rtol: The relative improvement that counts.
        atol: The absolute improvement that counts.
        cooldown: How many values after a plateau do not count towards the next.
        accumulation_size: The number of steps whose mean loss is one value. With
            `None` no step gives one.
        min_scale: The smallest scale.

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
    accumulation_size: Size | None = 1
    min_scale: NonNegative = 0.0

    flattenable: ClassVar[bool] = True
    _judges_loss: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if is_zero(self.factor):
            raise ValueError("ReduceOnPlateau: `factor` must be in (0, 1), but got 0.")

    def init_state(self, context: InitContext) -> ReduceOnPlateauState:
        zero = scalar(0, context.weights)
        return ReduceOnPlateauState(
            scale=zero + 1,
            best_value=zero + jnp.finfo(zero.dtype).max,
            plateau_count=zero_count(),
            cooldown_count=zero_count(),
            avg_value=zero,
        )

    def _judged(self, state: ReduceOnPlateauState, mean: Array) -> ReduceOnPlateauState:
        best = state.best_value
        improves = mean < best - self.rtol * jnp.abs(best) - self.atol
        is_cooling = state.cooldown_count > 0
        waited = jnp.where(improves | is_cooling, 0, increment(state.plateau_count))
        reduces = (waited > 0) & (waited >= self.patience)
        scale = jnp.where(reduces, state.scale * self.factor, state.scale)
        return dataclasses.replace(
            state,
            scale=jnp.maximum(scale, self.min_scale),
            best_value=jnp.where(improves, mean, state.best_value),
            plateau_count=jnp.where(reduces, 0, waited),
            cooldown_count=jnp.where(
                reduces, self.cooldown, jnp.maximum(state.cooldown_count - 1, 0)
            ),
            avg_value=jnp.zeros_like(mean),
        )

    def transform(
        self, grads: Updates, state: ReduceOnPlateauState, context: Context
    ) -> tuple[Updates, ReduceOnPlateauState]:
        if (size := self.accumulation_size) is not None:
            seen = (state.count % size).astype(state.avg_value.dtype)
            mean = (seen * state.avg_value + context.objective.value) / (seen + 1)
            state = each(
                lambda new, old: jnp.where(seen + 1 == size, cast_like(new, old), old),
                self._judged(state, mean),
                dataclasses.replace(state, avg_value=mean),
            )
        updates = each(lambda u: widen(u) * state.scale.astype(widen(u).dtype), grads)
        return updates, state

    def metrics(self, state: ReduceOnPlateauState) -> dict[str, ArrayLike]:
        return {"plateau_scale": state.scale}
