"""The bases of every state, and the annotations that say what a field is."""

import abc
import contextlib
import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    TypeAlias,
    TypeVar,
    cast,
    get_args,
    get_type_hints,
)

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._numerics.piece import cut
from .._numerics.trees import path_names
from .._typing import KeyPath, Params, PyTree

if TYPE_CHECKING:
    _Count: TypeAlias = Int[Array, ""]
else:  # a rule builds its state with no count, and an import hook would check that
    _Count = Int[Array, ""] | None


class Role(enum.Enum):
    LIKE_WEIGHTS = enum.auto()
    ACCUMULATOR = enum.auto()
    COPY = enum.auto()
    SUMMARY = enum.auto()
    SHARED = enum.auto()
    KEY = enum.auto()
    INNER = enum.auto()


@dataclasses.dataclass(frozen=True)
class Declaration:
    """What one field of a state is.

    Attributes:
        is_compressible: Whether it is safe to compress, or a function of the state.
        optimizer: For an inner state, the field of the stage that holds its optimizer.
        group: The name under which the tools show that optimizer.
        least_bits: The fewest that it may be compressed to.
    """

    role: Role = Role.LIKE_WEIGHTS
    is_compressible: bool | Callable[[Any], bool] = False
    optimizer: str = "inner"
    group: str | None = None
    least_bits: int = 4


PLAIN = Declaration(is_compressible=True)
T = TypeVar("T")

Precise: TypeAlias = Annotated[PyTree, Declaration()]
"""A tree like the weights that `CompressState` must leave as it is.

A field with none of these annotations is a tree like the weights that is safe to
compress.
"""
Sensitive: TypeAlias = Annotated[
    PyTree, Declaration(is_compressible=True, least_bits=8)
]
"""A tree like the weights that may be compressed to int8, but not to int4.

A running maximum is one, since it keeps every error that rounds up.
"""
Summary: TypeAlias = Annotated[PyTree, Declaration(Role.SUMMARY)]
"""A tree with an entry for each weight, but not of that weight's shape."""
Shared: TypeAlias = Annotated[T, Declaration(Role.SHARED)]
"""What belongs to the whole stage and to no weight, as in `Shared[Array]`."""
Copy: TypeAlias = Annotated[PyTree, Declaration(Role.COPY)]
"""Weights that a wrapper puts back into the model, now or later.

The state must be an `AbstractAnchoredState`. The copy then follows any edit that is
made to the model between steps.
"""
Random: TypeAlias = Annotated[Any, Declaration(Role.KEY)]
"""A source of random numbers, which no restart resets.

If a first state has `None` there, the library keeps `init`'s key in it for the keys of
the hooks. Otherwise those depend only on the stage's field `seed`, or on 0.
"""
Inner: TypeAlias = Annotated[PyTree, Declaration(Role.INNER)]
"""The state of a wrapper's `inner`, in a field that is not named `inner_state`."""
Accumulator: TypeAlias = Annotated[PyTree, Declaration(Role.ACCUMULATOR)]
"""A wrapper's tree like the weights, which it can read and write compressed."""


def precise_if(condition: Callable[[Any], bool]) -> Any:
    """`Annotated[PyTree, precise_if(condition)]` is `Precise` in only some states.

    Args:
        condition: Takes a fresh state, and may read only its structure.
    """
    return Declaration(is_compressible=lambda state: not condition(state))


def state_of(optimizer: str, group: str | None = None) -> Any:
    """Mark a helper's state for the tools: `Annotated[OptState, state_of("helper")]`.

    Args:
        optimizer: The field of the stage that holds the helper.
        group: A name for it in `describe` and `metrics`.
    """
    return Declaration(Role.INNER, optimizer=optimizer, group=group)


class AbstractState(eqx.Module):
    """The base of eqopt's states."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        bases = (x for x in cls.__mro__[1:] if x.__module__ == __name__)
        taken = {name for base in bases for name in inspect.get_annotations(base)}
        for name in sorted(taken & inspect.get_annotations(cls).keys()):
            raise TypeError(
                f"{cls.__name__} has a field `{name}`, which its base already has and "
                "eqopt fills in. Give the field another name."
            )


class AbstractEncoded(eqx.Module):
    """An array in a state that says how it is encoded, so any `scales` are right."""

    scales: eqx.AbstractVar[Array]

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """That of the array itself."""


@functools.cache
def declarations(cls: type[AbstractState]) -> dict[str, Declaration]:
    """What each field of a state is, by name."""

    def declared(field: dataclasses.Field[Any]) -> Declaration:
        hint = field.type
        if isinstance(hint, str):
            with contextlib.suppress(NameError):  # imported for type checkers alone
                hint = get_type_hints(cls, include_extras=True)[field.name]
        marks = (x for x in get_args(hint) if isinstance(x, Declaration))
        is_inner = field.name == "inner_state"
        return next(marks, Declaration(Role.INNER) if is_inner else PLAIN)

    fields = (x for x in dataclasses.fields(cls) if x.name != "joined")
    return {field.name: declared(field) for field in fields}


def fields_of(state: Any, *roles: Role) -> dict[str, Any]:
    """The fields of `state` that have one of these roles, by name."""
    declared = declarations(type(state)) if isinstance(state, AbstractState) else {}
    return {key: getattr(state, key) for key, x in declared.items() if x.role in roles}


class Joined(tuple[Any, ...]):
    """The path and the shape of each leaf in the vector of a `Flatten`.

    Without leaves it equals any other, since Optax's `tree_map_params` lines a state up
    with that of an empty model.
    """

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tuple):
            return False
        return not self or not other or tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return 0


class AbstractCountedState(AbstractState):
    """The state of a stage that has hyperparameters.

    A rule's state subclasses this with one field for each thing that it remembers.
    The rule sees one leaf's values in those fields, and the user sees trees shaped
    like the model, so annotate them as `PyTree`. The library fills in the fields below.

    Attributes:
        count: The number of times that the stage has run. Its schedules read this.
        start: For each leaf that joined late, was frozen in part or had no gradient, by
            path, how many of those steps it has missed.
        joined: Inside `Flatten`, which leaves the vector is made of.
    """

    count: Shared[_Count] = eqx.field(default=cast(Any, None), kw_only=True)
    start: Shared[dict[str, Int[Array, "..."]] | None] = eqx.field(
        default=None, kw_only=True
    )
    joined: tuple[Any, ...] | None = eqx.field(
        default=None, kw_only=True, static=True, repr=False
    )


class CountState(AbstractCountedState):
    """The state of a stage that remembers nothing else."""


class AbstractAnchoredState(AbstractState):
    """The state of a wrapper that has a `Copy`. The library fills in the rest.

    Attributes:
        anchor: The weights after the last step, kept to detect edits between steps.
    """

    anchor: Annotated[Params, Declaration()] = eqx.field(default=None, kw_only=True)


def zero_count() -> Int[Array, ""]:
    """The first value of a counter."""
    return jnp.zeros((), jnp.int32)


def increment(count: Int[Array, ""]) -> Int[Array, ""]:
    """`count + 1`, stopping at the largest integer instead of wrapping."""
    return count + (count < jnp.iinfo(count.dtype).max).astype(count.dtype)


def start_of(state: AbstractCountedState, names: tuple[str, ...]) -> Any:
    """The count at which a leaf joined. Its key is dotted, unless that is ambiguous."""
    start = state.start or {}
    return start.get(repr(names), start.get(".".join(names), 0))


def age(state: AbstractCountedState, path: KeyPath) -> Int[Array, "..."]:
    """How many steps the leaf at `path` has taken, or each of its layers or rows."""
    if not state.start:
        return state.count
    return state.count - cut({path: start_of(state, path_names(path))})[path]
