"""One leaf's step, before it is written."""

from typing import Any, NamedTuple

import equinox as eqx
from jaxtyping import Array

from .._fields.checked import is_zero
from .._numerics.arrays import as_operand, cast_like, widen
from .._typing import PyTree


class Step(NamedTuple):
    """One parameter's update, in parts: `-learning_rate * (direction + decay * w)`.

    A rule can return a `Step` instead of a direction, to set its own learning rate or
    weight decay.

    Attributes:
        direction: The direction, which points uphill as the gradient does.
        learning_rate: A number, or an array that broadcasts against the weight.
        weight_decay: A number or such an array, or `None` for no weight decay.
    """

    direction: Array
    learning_rate: Any
    weight_decay: Any = None

    def update(self, weight: Array) -> Array:
        """The change to `weight`."""
        if is_zero(self.weight_decay):
            return -self.learning_rate * self.direction
        decay = self.weight_decay * as_operand(weight)
        return -self.learning_rate * (self.direction + decay)


def is_step(x: Any) -> bool:
    return isinstance(x, Step)


def times(x: Any, factor: Any) -> Any:
    """`x * factor`, where `None` is no decay, or no factor."""
    return x if x is None or factor is None else x * factor


def scale_rate(result: Array | Step, factor: Any) -> Array | Step:
    """An update or a step, at `factor` times its learning rate."""
    if isinstance(result, Step):
        return result._replace(learning_rate=times(result.learning_rate, factor))
    return cast_like(times(widen(result), factor), widen(result))


def merge(*results: PyTree) -> PyTree:
    """Join the results for disjoint parts of a model."""
    return eqx.combine(*results, is_leaf=is_step)
