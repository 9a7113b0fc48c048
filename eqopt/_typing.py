"""Annotations, and the run-time checking of public signatures."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from beartype import BeartypeConf, beartype
from jaxtyping import jaxtyped

# jaxtyping's `PyTree` and JAX's `KeyPath` are unknown types to a static checker, which
# would report everything that users get from us as partly unknown.
if TYPE_CHECKING:
    PyTree: TypeAlias = Any
else:
    from jaxtyping import PyTree as PyTree
KeyPath: TypeAlias = tuple[Any, ...]

_Function = TypeVar("_Function", bound=Callable[..., Any])

# As for static checkers, an int is a fine float.
CONF = BeartypeConf(is_pep484_tower=True, is_color=False)


def checked(fn: _Function) -> _Function:
    """Check each call of `fn` against its annotations."""
    return jaxtyped(typechecker=beartype(conf=CONF))(fn)
