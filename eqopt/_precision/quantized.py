"""How an array in eight or four bits appears in a state."""

import equinox as eqx
from jaxtyping import Array, BFloat16, Int8

from .._protocol.state import AbstractEncoded


class Quantized(AbstractEncoded):
    """An array kept as small integers, with a scale for each group of them.

    Attributes:
        codes: Shaped like the array. With four `bits`, two neighbours along `axis`
            share a byte, the first in its low half.
        scales: Shaped like the array, but with one entry for each `group_size` along
            `axis`. A negative scale marks a group whose codes have signs.
    """

    codes: Int8[Array, "..."]
    scales: BFloat16[Array, "..."]
    axis: int = eqx.field(static=True)
    group_size: int = eqx.field(static=True)
    bits: int = eqx.field(default=8, static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's."""
        sizes = enumerate(self.codes.shape)
        return tuple(n * 8 // self.bits if i == self.axis else n for i, n in sizes)
