"""Tests by which `MultiSteps` leaves a gradient out of the accumulation."""

from typing import Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from .._numerics.norm import all_finite, count_not_finite
from .._typing import PyTree, checked, promoting
from ..extend import Params, Updates, norm


@runtime_checkable
class ShouldSkipUpdateFunction(Protocol):
    """Returns whether to skip `updates`, and a tree of arrays to keep for logging."""

    def __call__(
        self, updates: Updates, gradient_step: Array, params: Params, /
    ) -> tuple[ArrayLike, PyTree]: ...


@checked
@promoting
def skip_not_finite(
    updates: Updates, gradient_step: ArrayLike | None, params: Params
) -> tuple[Bool[Array, ""], dict[str, Array]]:
    """For `MultiSteps`: skip a gradient with inf or NaN, and log how many there are.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.MultiSteps(
        ...     eqopt.Adam(1e-3), 8, should_skip_update_fn=eqopt.skip_not_finite
        ... )
    """
    should_skip, found = ~all_finite(updates), count_not_finite(updates)
    return should_skip, {"should_skip": should_skip, "num_not_finite": found}


@checked
@promoting
def skip_large_updates(
    updates: Updates,
    gradient_step: ArrayLike | None,
    params: Params,
    max_squared_norm: ArrayLike,
) -> tuple[Bool[Array, ""], dict[str, Array]]:
    """For `MultiSteps`: skip a gradient whose squared norm is too large, or NaN.

    The squared norm must be under `max_squared_norm`, and is logged.

    Examples:
        >>> import functools, eqopt
        >>> large = functools.partial(eqopt.skip_large_updates, max_squared_norm=100.0)
        >>> opt = eqopt.MultiSteps(
        ...     eqopt.Adam(1e-3), every_k_schedule=8, should_skip_update_fn=large
        ... )
    """
    size = norm(updates)
    should_skip = ~(size**2 < max_squared_norm)
    # Only a gradient that is not finite itself logs a norm that is not.
    logged = jnp.minimum(size**2, jnp.finfo(size.dtype).max)
    logged = jnp.where(jnp.isfinite(size), logged, size)
    return should_skip, {"should_skip": should_skip, "norm_squared": logged}
