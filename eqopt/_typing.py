"""Run-time checking of public signatures."""

from collections.abc import Callable
from typing import Any, TypeVar

from beartype import BeartypeConf, beartype
from jaxtyping import jaxtyped

_Function = TypeVar("_Function", bound=Callable[..., Any])

# As for static checkers, an int is a fine float.
CONF = BeartypeConf(is_pep484_tower=True, is_color=False)


def checked(fn: _Function) -> _Function:
    """Check each call of `fn` against its annotations."""
    return jaxtyped(typechecker=beartype(conf=CONF))(fn)
