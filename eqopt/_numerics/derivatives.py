"""Refusing a derivative that would be wrong."""

import functools
from typing import Any, NoReturn

import jax

from .._typing import PyTree


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def without_derivative(x: PyTree, error: Exception) -> PyTree:
    """`x`. If it depends on something that is being differentiated, raise `error`."""
    return x


@without_derivative.defjvp
def _refuse(error: Exception, primals: Any, tangents: Any) -> NoReturn:
    raise error
