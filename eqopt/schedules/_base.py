"""The base of the schedules, and the arithmetic that they share."""

from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    TypeAlias,
    cast,
    final,
)

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Real

from .._fields.checked import (
    ANY,
    NON_NEGATIVE,
    POSITIVE,
    SOME_STEPS,
    STEPS,
    AbstractChecked,
    Hyper,
    Number,
)
from .._typing import checked, promoting

if TYPE_CHECKING:
    Scalar: TypeAlias = Any  # to pyright an ArrayLike may be a bool or complex
else:
    Scalar = Number

Value: TypeAlias = Annotated[Scalar, ANY]
NonNegativeValue: TypeAlias = Annotated[Scalar, NON_NEGATIVE]
PositiveValue: TypeAlias = Annotated[Scalar, POSITIVE]
Length: TypeAlias = Annotated[Scalar, STEPS]
PositiveLength: TypeAlias = Annotated[Scalar, SOME_STEPS]
Count: TypeAlias = Real[ArrayLike, "..."]


def as_float(x: ArrayLike) -> Array:
    # Dividing int32 counts would give float32 even where float64 is on.
    return jnp.asarray(x, float)


def progress(count: ArrayLike, begin: ArrayLike, steps: ArrayLike) -> Array:
    """How much of the phase of `steps` steps from `begin` is done, from 0 to 1."""
    elapsed = as_float(count) - begin
    # The inner `where` keeps 0 / 0 out of the gradient.
    done = jnp.maximum(elapsed, 0) / jnp.where(as_float(steps) > 0, steps, 1)
    return jnp.where(elapsed < steps, done, 1)


def mix(start: Scalar, end: Scalar, fraction: Array) -> Array:
    return start * (1 - fraction) + end * fraction  # exact at both ends


def power_of(base: Array, exponent: ArrayLike) -> Array:
    """`base ** exponent`, with finite gradients where `base` is 0."""
    safe = jnp.where(base > 0, base, 1) ** exponent
    return jnp.where(base > 0, safe, as_float(exponent) == 0)


def half_cosine(fraction: Array) -> Array:
    """Falls from 1 to 0."""
    return (1 + jnp.cos(jnp.pi * fraction)) / 2


def are_known(*values: Any) -> bool:
    return not any(isinstance(value, Array) for value in values)


class AbstractSchedule(AbstractChecked):
    _prefix: ClassVar[str] = "schedules."
    __array_ufunc__ = None  # so that a NumPy number on the left defers to `__rmul__`

    def __mul__(self, other: Hyper) -> "Product":
        return Product(self, other)

    def __rmul__(self, other: Hyper) -> "Product":
        return Product(other, self)


@final
class Product(AbstractSchedule):
    """The product of two schedules, or of one and a number. `*` makes one.

    Attributes:
        first: A number, a scalar array or any schedule.
        second: The other factor, in the same forms.

    Examples:
        >>> from eqopt.schedules import Linear
        >>> warmup = Linear(init_value=0.0, end_value=1.0, transition_steps=4)
        >>> schedule = 0.5 * warmup * (lambda t: 1 / t)
        >>> float(schedule(2))
        0.125
    """

    first: Hyper
    second: Hyper

    @checked
    @promoting
    def __call__(self, count: Count) -> Array:
        x, y = (f(count) if callable(f) else f for f in (self.first, self.second))
        return jnp.ones_like(as_float(count)) * cast(Array, x) * cast(Array, y)
