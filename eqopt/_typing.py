"""Annotations, and the run-time checking of public signatures."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

import jax
from beartype import BeartypeConf, beartype
from jaxtyping import ArrayLike, Inexact, Shaped, jaxtyped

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


def checked(fn: _Function) -> _Function:
    """Check each call of `fn` against its annotations."""
    return jaxtyped(typechecker=beartype(conf=CONF))(fn)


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
