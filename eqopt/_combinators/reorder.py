from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array

from .._fields.checked import Size
from .._protocol.call import Call
from .._typing import Params, PyTree, Updates
from ._streams import AbstractMultiStream, pack


def _as_spec(output: Any) -> int | tuple[Any, ...]:
    if isinstance(output, tuple | list) and output:
        return tuple(map(_as_spec, output))
    if isinstance(output, bool) or not isinstance(output, int):
        raise TypeError(
            f"Reorder: `output` must be a nested tuple of indices, but has {output!r}."
        )
    return output


class Reorder(AbstractMultiStream[tuple[()]]):
    """Swap, copy, drop or nest the streams of updates at the top of a `Chain`'s stack.

    Args:
        output: A nested tuple of indices, where 0 is the top. `(1, 0)` swaps, `(0, 0)`
            duplicates, `(0, (1, 1))` nests, and `None` changes nothing.
        n_in: The number of streams to replace; by default, as many as `output` needs.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> swap = eqopt.Reorder((1, 0))
        >>> streams = (jnp.zeros(1), jnp.ones(1))
        >>> print(*swap.update(streams, swap.init(streams))[0])
        [1.] [0.]
    """

    output: int | tuple[Any, ...] = eqx.field(static=True)
    n_in: Size = eqx.field(static=True)

    def __init__(self, output: Any = None, n_in: int | None = None):
        self.output = _as_spec(tuple(range(n_in or 1)) if output is None else output)
        needed = max(0, *jax.tree.leaves(self.output)) + 1
        self.n_in = needed if n_in is None else n_in

    def __check_init__(self) -> None:
        for index in jax.tree.leaves(self.output):
            if not 0 <= index < self.n_in:
                raise ValueError(
                    f"Reorder: index {index} in `output` is out of range for "
                    f"`n_in={self.n_in}` streams."
                )

    @property
    def n_out(self) -> int:
        return len(self.output) if isinstance(self.output, tuple) else 1

    def _weights_after(self, params: Params) -> PyTree:
        picked = jax.tree.map(self._inputs(params).__getitem__, self.output)
        return pack(picked) if isinstance(self.output, tuple) else picked

    def _init(self, params: Params, model: PyTree, key: Array | None) -> tuple[()]:
        return ()

    def _apply(
        self, grads: Updates, state: tuple[()], params: Params, call: Call
    ) -> tuple[PyTree, tuple[()]]:
        return call.emit(self._weights_after(grads), self._weights_after(params)), state
