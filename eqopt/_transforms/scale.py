"""Stages that multiply the updates by a number."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from ..extend import AbstractLeafTransform, CountState, Hyper, Leaf, NonNegative, Step


def _sign_of(factor: Any) -> int | None:
    """That of a number, or of a schedule at a few steps, if it is known and fixed."""
    with jax.ensure_compile_time_eval():
        counts = (jnp.int32(n) for n in (0, 1, 100, 10_000, 1_000_000))
        values: list[Any] = [*map(factor, counts)] if callable(factor) else [factor]
    if any(isinstance(x, jax.core.Tracer) or np.ndim(x) for x in values):
        return None
    signs = {1 if x > 0 else -1 for x in map(float, values) if x != 0}
    return signs.pop() if len(signs) == 1 else None


class _AbstractScale(AbstractLeafTransform[CountState]):
    keeps_gradients: ClassVar[bool] = True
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
        >>> opt = eqopt.Scale(-2.0)
        >>> g = jnp.ones(2)
        >>> print(opt.update(g, opt.init(g))[0])
        [-2. -2.]
    """

    step_size: Hyper

    def _sign(self) -> int | None:
        return _sign_of(self.step_size)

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
        >>> opt = eqopt.ScaleBySchedule(lambda count: 2 / (count + 1))
        >>> g = jnp.ones(2)
        >>> print(opt.update(g, opt.init(g))[0])
        [2. 2.]
    """

    step_size_fn: Hyper

    def _sign(self) -> int | None:
        return _sign_of(self.step_size_fn)

    def direction(
        self, grad: Array, state: CountState, leaf: Leaf
    ) -> tuple[Array, CountState]:
        return self.step_size_fn * grad, state

    def metrics(self, state: CountState) -> dict[str, ArrayLike]:
        return {"step_size": self.step_size_fn}


class ScaleByLearningRate(_AbstractScale):
    """Multiply the updates by `-learning_rate`, as the last stage of an optimizer.

    Without a learning rate, the updates are unchanged.

    Args:
        learning_rate: A number or a schedule. `metrics` reports it, and the factors of
            `Multiply` apply to it.
        flip_sign: Whether to negate the updates, so that they minimize the loss.

    Examples:
        >>> import eqopt
        >>> adam = eqopt.Chain(eqopt.ScaleByAdam(), eqopt.ScaleByLearningRate(1e-3))
    """

    learning_rate: NonNegative | None = None
    flip_sign: bool = eqx.field(default=True, static=True, kw_only=True)

    def _sign(self) -> int | None:
        rate = 1 if self.learning_rate is None else self.learning_rate
        sign = _sign_of(rate) if callable(rate) else 1
        return -sign if sign and self.gives_step else sign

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
