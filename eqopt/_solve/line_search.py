"""A search for a step that meets the strong Wolfe conditions, one trial at a time.

It lengthens the step until a minimum is bracketed, and then interpolates. Near a
minimum, differences of the loss are lost in rounding long before those of its slope
are. There it goes by the slopes alone, as in Hager and Zhang, *A new conjugate gradient
method with guaranteed descent and an efficient line search*, 2005.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .stopping import choose

_TRIES = 40


class End(NamedTuple):
    """A multiple `t` of the direction, with the loss and its slope there."""

    t: Array
    value: Array
    slope: Array


def _between(low: End, high: End, blur: Array) -> Array:
    """Where the minimum is expected, as a share of the way from `low` to `high`."""
    width = high.t - low.t
    # In units of the fall that the slope at `low` promises over the interval.
    rise = (high.value - low.value) / (-low.slope * width)
    slope = high.slope / -low.slope
    bend = 3 * rise + 2 - slope
    cubic = 1 / (bend + jnp.sqrt(bend**2 + 3 * (slope - 1 - 2 * rise)))
    quadratic = 1 / (2 * rise + 2)
    # A cubic is too hopeful about a loss that explodes.
    share = jnp.where((rise > 0) & (quadratic < cubic), (cubic + quadratic) / 2, cubic)
    share = jnp.where(abs(high.value - low.value) <= blur, 1 / (1 + slope), share)
    otherwise = jnp.where(low.t == 0, 0.1, 0.5)
    return jnp.where(share > 0, jnp.clip(share, otherwise / 10, 0.9), otherwise)


class Search(NamedTuple):
    """A minimum lies beyond `low` and before `high`, and `t` is tried next."""

    start: End
    low: End
    high: End
    t: Array
    tries: Int[Array, ""]

    @classmethod
    def along(cls, value: Array, slope: Array) -> "Search":
        start = End(jnp.zeros_like(value), value, slope)
        high = start._replace(t=jnp.full_like(value, jnp.inf))
        return cls(start, start, high, jnp.ones_like(value), jnp.int32(0))

    @property
    def is_exhausted(self) -> Bool[Array, ""]:
        return self.tries >= _TRIES

    def after(
        self, value: Array, slope: Array, promised: Array, is_bent: Array, eps: float
    ) -> tuple[Bool[Array, ""], "Search"]:
        """Whether to accept the trial at `t`, and the search that goes on otherwise.

        Args:
            promised: The fall in the loss that the gradient at the start predicts.
            is_bent: Whether a bound has bent the path, whose slope may then jump.
        """
        start, new = self.start, End(self.t, value, slope)
        blur, limit = eps ** (2 / 3) * abs(start.value), -0.9 * start.slope
        is_lower = value <= start.value - 1e-4 * jnp.maximum(promised, 0)
        is_lower |= (value <= start.value + blur) & (slope <= limit)
        is_lower &= jnp.isfinite(value) & jnp.isfinite(slope)
        patience = jnp.where(jnp.isinf(self.high.t), _TRIES // 2, _TRIES // 5)
        is_flat = (slope >= -limit) & ((slope <= limit) | is_bent)
        accepts = is_lower & (is_flat | (self.tries >= patience))

        is_short = is_lower & (slope < 0) & (value <= self.low.value + blur)
        low, high = choose(is_short, (new, self.high), (self.low, new))
        secant = self.t * start.slope / (start.slope - slope)
        further = jnp.clip(jnp.where(secant > 0, secant, jnp.inf), max=10 * self.t)
        inside = low.t + _between(low, high, blur) * (high.t - low.t)
        t = jnp.where(jnp.isinf(high.t), further, inside)
        return accepts, Search(start, low, high, t, self.tries + 1)
