"""The bases of every optimizer's state."""

from typing import TYPE_CHECKING, Any, TypeAlias, cast

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int

if TYPE_CHECKING:
    _Count: TypeAlias = Int[Array, ""]
else:  # a rule builds its state with no count, and an import hook would check that
    _Count = Int[Array, ""] | None


class AbstractState(eqx.Module):
    """The base of eqopt's states."""


class AbstractCountedState(AbstractState):
    """The state of a stage that has hyperparameters.

    A rule's state subclasses this with one field for each thing that it remembers.
    The rule sees one leaf's values in those fields, and the user sees trees shaped
    like the model, so annotate them as `PyTree`. The library fills in the two below.

    Attributes:
        count: How often the stage has run, which is what its schedules read.
        start: For each leaf that `migrate` added, by path, the count when it joined.
    """

    count: _Count = eqx.field(default=cast(Any, None), kw_only=True)
    start: dict[str, Int[Array, ""]] | None = eqx.field(default=None, kw_only=True)


class CountState(AbstractCountedState):
    """The state of a stage that remembers nothing else."""


SUMMARY = {"like_params": False}
"""Field metadata for a tree whose arrays do not have their weights' shapes."""

SHARED = {"shared": True}
"""Field metadata for what belongs to the whole stage, and is not laid out by leaf."""


def zero_count() -> Int[Array, ""]:
    return jnp.zeros((), jnp.int32)


def increment(count: Int[Array, ""]) -> Int[Array, ""]:
    """`count + 1`, stopping at the largest integer instead of wrapping."""
    return count + (count < jnp.iinfo(count.dtype).max)
