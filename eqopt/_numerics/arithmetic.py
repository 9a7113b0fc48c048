"""Arithmetic that stays finite, with its derivatives, at zero and at huge values."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike


@jax.custom_jvp
def sqrt(x: Array) -> Array:
    """A square root whose derivative at zero is zero."""
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    root = sqrt(*primals)
    return root, tangents[0] * divide(0.5, root)


def divide(x: ArrayLike, y: ArrayLike) -> Array:
    """`x / y`, and zero where `y` is zero."""
    return jnp.divide(x, jnp.where(y == 0, jnp.inf, y))


def abs2(x: Array) -> Array:
    """`|x|**2`, which is real."""
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x


def ema(average: Array, x: ArrayLike, decay: Any) -> Array:
    return decay * average + (1 - decay) * x


def debias(average: Array, decay: Any, t: Array) -> Array:
    """Undo the pull towards zero of an `ema` that has seen `t` values."""
    if isinstance(decay, int | float) and decay > 0:
        factor = -1 / jnp.expm1(t * math.log(decay))  # exact also for a decay near 1
    else:
        factor = 1 / (1 - decay**t)
    return average * factor  # one division for the leaf, not one per element


def bounded(x: Array, power: float = 2) -> Array:
    """Clamp `x` to where `x**power` is finite: about 1e18 for a square in float32.

    An infinite value becomes NaN, so that it does not pass for a large one.
    """
    if jnp.iscomplexobj(x):
        return lax.complex(bounded(x.real, power), bounded(x.imag, power))
    limit = x.dtype.type(2.0 ** (jnp.finfo(x.dtype).maxexp // power - 4))
    # The clamp comes last, or XLA stores the result instead of fusing it into each use.
    return lax.clamp(-limit, x + (x - x), limit)
