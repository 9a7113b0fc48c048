from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._fields.checked import Size
from .._numerics.arrays import cast_like, widen, working_dtype
from .._numerics.trees import each
from .._protocol.call import Call
from .._typing import Params, PyTree, Updates
from ._streams import AbstractMultiStream


class Merge(AbstractMultiStream[tuple[()]]):
    """Combine several streams of updates in a `Chain` into one.

    `fn` is called once for each parameter. A parameter whose update is `None` in any
    stream is not updated.

    Args:
        fn: Takes one array from each stream, the top one first, and returns an array.
        n_in: The number of streams to combine.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> merge = eqopt.Merge(jnp.maximum)
        >>> streams = (jnp.zeros(1), jnp.ones(1))
        >>> print(merge.update(streams, merge.init(streams))[0])
        [1.]
    """

    fn: Callable[..., Array]
    n_in: Size = eqx.field(static=True)

    n_out: ClassVar[int] = 1
    flattenable: ClassVar[bool] = False
    descends: ClassVar[bool | None] = None

    def __init__(self, fn: Callable[..., Array], n_in: int = 2):
        self.fn, self.n_in = fn, n_in

    def _merge(self, *xs: Array | None) -> Array | None:
        arrays = [widen(x) for x in xs if x is not None]
        return self.fn(*arrays) if len(arrays) == len(xs) else None

    def _weights_after(self, params: Params) -> PyTree:
        def carry(weight: Array, *others: Array) -> Array:
            merged = jax.eval_shape(self._merge, weight, *others)
            if merged.shape != weight.shape:
                return jnp.zeros(merged.shape, merged.dtype)
            if merged.dtype == working_dtype(weight):
                return weight
            return cast_like(weight, jnp.zeros_like(weight, merged.dtype))

        return each(carry, *self._inputs(params))

    def _init(self, params: Params, model: PyTree, key: Array | None) -> tuple[()]:
        return ()

    def _apply(
        self, grads: Updates, state: tuple[()], params: Params, call: Call
    ) -> tuple[PyTree, tuple[()]]:
        merged = each(self._merge, *self._inputs(grads))
        return call.emit(call.multiplied(merged), self._weights_after(params)), state
