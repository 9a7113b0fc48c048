"""Annotations, and the run-time checking of public signatures."""

import functools
import inspect
import re
import reprlib
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

import jax
from beartype import BeartypeConf, beartype
from beartype.door import is_bearable
from jaxtyping import ArrayLike, Inexact, Shaped, TypeCheckError, jaxtyped

# jaxtyping's `PyTree` and JAX's `KeyPath` are unknown types to a static checker, which
# would report everything that users get from us as partly unknown.
if TYPE_CHECKING:
    PyTree: TypeAlias = Any
    _Inexact: TypeAlias = Any
    _Arrays: TypeAlias = Any
else:
    from jaxtyping import PyTree as PyTree

    _Inexact = PyTree[Inexact[ArrayLike, "..."]]
    _Arrays = PyTree[Shaped[ArrayLike, "..."]]

Params: TypeAlias = _Inexact
"""Weights in the model's structure, with `None` in place of all else."""
Updates: TypeAlias = _Inexact
"""Gradients or updates in the model's structure. `None` leaves a leaf alone."""
OptState: TypeAlias = _Arrays
"""An optimizer's state, every leaf of which is an array."""
KeyPath: TypeAlias = tuple[Any, ...]

_Function = TypeVar("_Function", bound=Callable[..., Any])

# As for static checkers, an int is a fine float.
CONF = BeartypeConf(is_pep484_tower=True, is_color=False)
_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


def checked(fn: _Function) -> _Function:
    """Check each call of `fn` against its annotations."""
    typed = jaxtyped(typechecker=beartype(conf=CONF))(fn)

    @functools.wraps(fn)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return typed(*args, **kwargs)
        except TypeCheckError:
            _name_the_argument(fn, args, kwargs)
            raise

    return cast(_Function, run)


def _name_the_argument(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise an error of one line, where jaxtyping's prints the whole model."""
    signature = inspect.signature(fn)
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        parameter = signature.parameters[name]
        hint, is_one = parameter.annotation, parameter.kind not in _VARIADIC
        if (
            is_one
            and hint is not parameter.empty
            and not is_bearable(value, hint, conf=CONF)
        ):
            wanted = re.sub(r"\b[\w.]+\.|<class '|'>", "", str(hint))
            raise TypeCheckError(
                f"{fn.__qualname__}: parameter '{name}' must be "
                f"{textwrap.shorten(wanted, 120)}, but got {reprlib.repr(value)}."
            ) from None


def promoting(fn: _Function) -> _Function:
    """Run `fn` under JAX's usual promotion of dtypes and ranks, whatever is set.

    Formulas mix counts, hyperparameters and weights of any dtype on purpose, and cast
    each result to the dtype that it is stored in.
    """

    @functools.wraps(fn)
    def run(*args: Any, **kwargs: Any) -> Any:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return fn(*args, **kwargs)

    return cast(_Function, run)
