"""Small pieces of linear algebra on one matrix, which may be complex."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.lax import Precision
from jaxtyping import Array

FULL = Precision.HIGHEST
# TF32 on a GPU and bfloat16 on a TPU. It is for products whose error nothing
# amplifies: under 1% of the update. Rounding any other product costs 2% to 150%.
FAST = Precision.DEFAULT
# The floor on a momentum's norm, so that one that has died away stops moving a weight.
FADED = 2.0**-60


def adjoint(x: Array) -> Array:
    return x.mT.conj()


def tall(x: Array) -> tuple[Array, Callable[[Array], Array]]:
    """`x`, transposed if it is wide, and the way back."""
    return (x.T, jnp.transpose) if x.shape[0] < x.shape[1] else (x, lambda y: y)


def _contracted(axes: str, x: Array, y: Array, precision: Precision) -> Array:
    return jnp.einsum(f"{axes}->ik", x, y, precision=precision)


def times(x: Array, y: Array, precision: Precision = FULL) -> Array:
    return _contracted("ij,jk", x, y, precision)


def adjoint_times(x: Array, y: Array, precision: Precision = FULL) -> Array:
    """`adjoint(x) @ y`, for which XLA would copy `x` under `vmap`."""
    return _contracted("ji,jk", x.conj(), y, precision)


def times_adjoint(x: Array, y: Array, precision: Precision = FULL) -> Array:
    return _contracted("ij,kj", x, y.conj(), precision)


def peak(*xs: Array) -> Array:
    """The largest magnitude, or 1 if all are zero, as a constant to scale by."""
    top = jnp.array([jnp.abs(lax.stop_gradient(x)).max() for x in xs]).max()
    # The reciprocals of both limits are normal numbers, which are not flushed to zero.
    tiny = jnp.finfo(top.dtype).tiny
    return jnp.where(top == 0, 1, jnp.clip(top, tiny, 1 / tiny))


def unit_peak(x: Array) -> Array:
    """`x` scaled to a peak of 1, for a decomposition whose vectors have no scale."""
    return x * (1 / peak(x))
