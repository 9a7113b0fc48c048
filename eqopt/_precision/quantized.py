"""How an array in eight bits appears in a state."""

import equinox as eqx
from jaxtyping import Array, BFloat16, Int8

from .._protocol.state import AbstractEncoded


class Quantized(AbstractEncoded):
    """An array kept as `abs(scale) * code * abs(code)`, with a scale for each group.

    Attributes:
        codes: Shaped like the array.
        scales: Shaped like the array, but with one entry for each `group_size` along
            `axis`. A negative scale marks a group whose codes have signs; the codes of
            the other groups are read as 0 to 255.
    """

    codes: Int8[Array, "..."]
    scales: BFloat16[Array, "..."]
    axis: int = eqx.field(static=True)
    group_size: int = eqx.field(static=True)
