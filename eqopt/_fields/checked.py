"""Constructor arguments: a field's annotation is its type check and its range."""

import dataclasses
import functools
import math
import re
import reprlib
from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    TypeAlias,
    TypeVar,
    cast,
    get_args,
    get_type_hints,
)

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from beartype.door import is_bearable
from jaxtyping import Array, ArrayLike, Int, Real, TypeCheckError

from .._typing import CONF
from .printing import call_of

_Module = TypeVar("_Module", bound=eqx.Module)


@dataclasses.dataclass(frozen=True, repr=False)
class Range:
    """The Python numbers that a field accepts, and how to say so."""

    text: str
    low: float = -math.inf
    high: float = math.inf
    excluded: float | None = None
    is_whole: bool = False

    def __contains__(self, value: Any) -> bool:
        # 0.07 * 100 counts as whole, although it is a rounding error away from 7.
        if self.is_whole and not np.isclose(value, np.rint(value), 1e-12, 0):
            return False
        return self.low <= value <= self.high and value != self.excluded

    def __repr__(self) -> str:
        return self.text


ANY = Range("a number")
NON_NEGATIVE = Range("at least 0", 0)
POSITIVE = Range("greater than 0", 0, excluded=0)
FRACTION = Range("in [0, 1]", 0, 1)
DECAY = Range("in [0, 1)", 0, 1, excluded=1)
STEPS = Range("a whole number of steps, at least 0", 0, is_whole=True)
SOME_STEPS = Range("a whole number of steps, at least 1", 0, excluded=0, is_whole=True)


class _Named(type):
    """A long annotation under a short name, which is what `help` then shows."""

    kinds: tuple[type, ...]

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.kinds)  # beartype is not re-entrant


def _named(name: str, *kinds: Any) -> type:
    return _Named(name, (), {"kinds": kinds, "__module__": "builtins"})


if TYPE_CHECKING:
    Schedule: TypeAlias = Callable[[Int[Array, ""]], ArrayLike]
    Number: TypeAlias = float | Real[ArrayLike, ""]
    # Callers may pass a schedule, but a rule only ever reads its value.
    _Hyper: TypeAlias = Any
else:
    Schedule = _named("Schedule", Callable)
    Number = _named("Number", float, int, *get_args(Real[ArrayLike, ""]))
    _Hyper = _named("Hyper", Number, Schedule)

Hyper: TypeAlias = Annotated[_Hyper, ANY]
"""A hyperparameter: a Python number, a scalar array, or a schedule."""
NonNegative: TypeAlias = Annotated[_Hyper, NON_NEGATIVE]
"""A hyperparameter that is at least 0, such as a learning rate."""
Positive: TypeAlias = Annotated[_Hyper, POSITIVE]
"""A hyperparameter that is greater than 0."""
Fraction: TypeAlias = Annotated[_Hyper, FRACTION]
"""A hyperparameter in [0, 1], such as a momentum."""
Decay: TypeAlias = Annotated[_Hyper, DECAY]
"""A hyperparameter in [0, 1), such as the decay of a debiased average."""
Steps: TypeAlias = Annotated[_Hyper, STEPS]
"""A hyperparameter that counts steps, such as the length of a warm-up."""

Size: TypeAlias = Annotated[int, POSITIVE]
"""A whole number that is at least 1, such as a period."""
Index: TypeAlias = Annotated[int, NON_NEGATIVE]
"""A whole number that is at least 0."""


def _range(hint: Any) -> Range | None:
    for part in get_args(hint):  # the metadata, or the members of `... | None`
        if found := part if isinstance(part, Range) else _range(part):
            return found
    return None


@functools.cache
def _annotations(cls: type[eqx.Module]) -> dict[str, tuple[Any, Range | None]]:
    hints = get_type_hints(cls, include_extras=True)
    # A mask is checked as it is converted.
    names = (f.name for f in dataclasses.fields(cls) if not f.metadata.get("is_mask"))
    return {name: (hints[name], _range(hints[name])) for name in names}


def _expected(hint: Any, bounds: Range | None) -> str:
    if bounds is None:
        return hint.__name__ if isinstance(hint, type) else str(hint)
    if not is_bearable(0.5, hint, conf=CONF):
        return "a whole number"
    schedulable = is_bearable(abs, hint, conf=CONF)
    return "a number or a scalar array" + (", or a schedule" if schedulable else "")


def _advice(name: str, value: Any) -> str:
    """For a tree or an array in place of one rate."""
    is_many = (
        np.ndim(value) > 0
        if eqx.is_array(value)
        else not jax.tree_util.all_leaves([value])
    )
    if (
        not is_many
        or value is None
        or not re.search("rate|decay|size|value|peak|first|second", name)
    ):
        return ""
    return (
        " For a learning rate or weight decay for each group, layer or element, use "
        "`Multiply`."
    )


def _is_model(value: Any) -> bool:
    """Whether it holds weights, and is no schedule that is learnt."""
    if not isinstance(value, eqx.Module) or isinstance(value, AbstractChecked):
        return False
    if not any(eqx.is_inexact_array(x) for x in jax.tree.leaves(value)):
        return False
    if type(value).__module__.startswith("equinox.nn"):
        return True
    try:
        return eqx.filter_eval_shape(cast(Any, value), jnp.int32(0)).shape != ()
    except Exception:  # a model fails on a step's number in a way of its own
        return True


class AbstractChecked(eqx.Module):
    """A Module whose constructor checks each field against its annotation.

    Its `repr` is the call that builds it.
    """

    _prefix: ClassVar[str] = ""

    def _arguments(self) -> dict[str, Any]:
        """Those of the constructor that are not kept as they came, for `repr`."""
        return {}

    def __pdoc__(self, **options: Any) -> Any:
        name = self._prefix + type(self).__name__
        return call_of(self, name, self._arguments(), options)

    def __check_init__(self) -> None:
        for name, (hint, bounds) in _annotations(type(self)).items():
            value = getattr(self, name)
            what = f"{type(self).__name__}: `{name}`"
            if bounds and isinstance(value, type):
                raise TypeCheckError(
                    f"{what} is the class {value.__name__}; pass an instance, "
                    f"{value.__name__}(...)."
                )
            if bounds and _is_model(value):
                raise TypeCheckError(
                    f"{what} is a {type(value).__name__}, which looks like the model. "
                    "Unlike in PyTorch, an optimizer is built from its settings alone, "
                    "and the model goes to `opt.init(model)`."
                )
            is_flag = bounds and isinstance(value, bool)
            if is_flag or not is_bearable(value, hint, conf=CONF):
                raise TypeCheckError(
                    f"{what} must be {_expected(hint, bounds)}, "
                    f"but got {reprlib.repr(value)}.{_advice(name, value)}"
                )
            is_number = isinstance(value, int | float | np.number)
            if bounds and is_number and value not in bounds:
                is_ascent = name == "learning_rate" and value < 0
                advice = " To climb, wrap it in `Maximize`." if is_ascent else ""
                if bounds.is_whole and value > 0:
                    advice = " Check the order of the arguments, or `round` it."
                raise ValueError(
                    f"{what} must be {bounds.text}, but got {value}.{advice}"
                )


def hyperparameters(module: eqx.Module) -> dict[str, Any]:
    """The numeric fields of `module` that are leaves, by name."""
    annotations = _annotations(type(module))
    return {
        field.name: getattr(module, field.name)
        for field in dataclasses.fields(module)
        if not field.metadata.get("static") and annotations[field.name][1]
    }


def resolve_schedules(module: _Module, count: Int[Array, ""]) -> _Module:
    """`module` with each schedule among its fields replaced by its value at `count`."""
    values: dict[str, Any] = {
        name: value(count)
        for name, value in hyperparameters(module).items()
        if callable(value)
    }
    for name, value in values.items():
        is_one = eqx.is_array_like(value) and np.ndim(value) == 0
        if not is_one:
            raise ValueError(
                f"{type(module).__name__}: the schedule for `{name}` must return a "
                f"scalar, but returned {eqx.tree_pformat(value)}.{_advice(name, value)}"
            )
    if not values:
        return module
    return eqx.tree_at(
        lambda m: [getattr(m, name) for name in values],
        module,
        [jnp.asarray(value) for value in values.values()],
    )


def is_zero(value: Any) -> bool:
    """Whether a hyperparameter is switched off at compile time."""
    return value is None or (isinstance(value, int | float) and value == 0)
