"""Sums whose terms are too small for floating point, with no array for the remainder.

After 100,000 steps a running mean moves by less than half of its last place, so every
step would be rounded away. `dithered_sum` rounds away from the nearest value on just
the share of the steps that makes up for that. The steps are picked by the multiples of
the golden ratio, which fill the unit interval more evenly than random numbers do.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

_GOLDEN = np.uint32(0x9E3779B9)  # 2**32 over the golden ratio


def dithered_sum(x: Array, change: Array, count: Int[Array, ""]) -> Array:
    """`x + change`, rounded so that the errors of successive `count`s cancel."""
    if jnp.iscomplexobj(x):
        real = dithered_sum(x.real, change.real, count)
        return lax.complex(real, dithered_sum(x.imag, change.imag, count))
    total = x + change
    x, change, nearest = lax.stop_gradient((x, change, total))
    lost = change - (nearest - x)
    phase = ((count.astype(jnp.uint32) * _GOLDEN).astype(x.dtype) + 1) * 2.0**-32
    # This differs from `nearest` if `lost` is more than `phase` of a last place.
    towards = nearest + lost * (0.5 / phase)
    nudge = lax.nextafter(nearest, towards) - nearest
    return total + jnp.where(jnp.isfinite(nudge), nudge, 0)
