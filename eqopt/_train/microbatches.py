"""Cutting a loss's arguments into microbatches or examples, and looping over them."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._numerics.arrays import working_dtype
from .._numerics.packed import pack
from .._numerics.trees import dotted, each, leaves
from .._typing import KeyPath, PyTree
from .carry import is_layers

Carry = TypeVar("Carry")
Inputs: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]
"""A loss's `args` and `kwargs`, after the model."""


def is_key(path: KeyPath, x: Any) -> bool:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x.ndim == 0
    is_argument = len(path) == 2 or "key" in dotted(path[-1:])
    return is_argument and x.dtype == jnp.uint32 and x.shape == (2,)  # a `PRNGKey`


def _varying(inputs: Inputs) -> PyTree:
    """What differs between the pieces of a batch: keys, and arrays with an axis."""

    def varies(path: KeyPath, x: Any) -> bool:
        return eqx.is_array(x) and (x.ndim > 0 or is_key(path, x))

    return jax.tree.map_with_path(
        lambda path, x: x if varies(path, x) else None, inputs, is_leaf=is_layers
    )


def _filled(piece: PyTree, inputs: Inputs) -> Inputs:
    return jax.tree.map(
        lambda x, y: y if x is None else x, piece, inputs, is_leaf=lambda x: x is None
    )


def batch_size(inputs: Inputs) -> int:
    """The length of the leading axis, which all arrays must share."""
    sizes = {
        f"`{('args', 'kwargs')[path[0].idx]}{jax.tree_util.keystr(path[1:])}`": len(x)
        for path, x in leaves(_varying(inputs)).items()
        if not is_key(path, x)
    }
    if not sizes:
        raise ValueError(
            "`microbatches` and `per_example` split the leading axis of the arrays that"
            " `loss` gets after the model, but there are none."
        )
    (first, size), *others = sizes.items()
    for name, other in others:
        if other != size:
            raise ValueError(
                f"The batch cannot be split: {first} has {size} rows, and {name} has "
                f"{other}. Bind what is to stay whole with `eqx.Partial(loss, ...)`."
            )
    return size


def _cut(x: Array, n: int) -> Array:
    if jax.typeof(x).sharding.mesh.size > 1:
        # Every nth row, since neighbours lie on one device and would idle the others.
        return x.reshape(-1, n, *x.shape[1:]).swapaxes(0, 1)
    return x.reshape(n, -1, *x.shape[1:])


def _check_divides(n: int, size: int) -> None:
    if size % n:
        raise ValueError(
            f"`microbatches` is {n}, which does not divide the batch's {size} rows. "
            "Drop a last batch that is short, or pad it and pass `weight`."
        )


class Microbatches:
    """A batch in `n` pieces, each with keys of its own and a share in the mean.

    Attributes:
        shares: They add up to 1.
        weight: The whole batch's: the sum of `weight(*args)`, or else of the rows.
    """

    shares: Float[Array, " n"]
    weight: Float[Array, ""]

    def __init__(self, inputs: Inputs, n: int, weight: Callable[..., Any] | None):
        _check_divides(n, size := batch_size(inputs))
        self._inputs = inputs
        self._pieces = jax.tree.map_with_path(
            lambda path, x: jax.random.split(x, n) if is_key(path, x) else _cut(x, n),
            _varying(inputs),
        )
        if weight is None:
            weights = jnp.full(n, size / n)
        else:
            weights = lax.map(
                lambda piece: weigh(weight, _filled(piece, inputs)), self._pieces
            )
        self.weight = weights.sum()
        is_empty = self.weight == 0
        self.shares = jnp.where(
            is_empty, 1 / n, weights / jnp.where(is_empty, 1, self.weight)
        )

    def scan(
        self,
        fn: Callable[[Carry, Inputs, Array], tuple[Carry, PyTree]],
        carry: Carry,
    ) -> tuple[Carry, PyTree]:
        """`lax.scan` of `fn(carry, inputs, share)`. Rows without a share are zeros."""

        def body(carry: Carry, i: Array) -> tuple[Carry, PyTree]:
            share = self.shares[i]
            # A mean over no tokens is NaN, and so is 0 times it: use another piece.
            i = jnp.where(share > 0, i, jnp.argmax(self.shares).astype(i.dtype))
            piece = each(lambda x: x[i], self._pieces)
            carry, row = fn(carry, _filled(piece, self._inputs), share)
            return carry, jax.tree.map(
                lambda x: jnp.where(share > 0, x, jnp.zeros_like(x)), pack(row)
            )

        # Or a derivative of the loop would keep every microbatch's activations.
        lean = jax.checkpoint(body, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
        carry, rows = lax.scan(lean, carry, jnp.arange(len(self.shares)))
        return carry, rows.unpack()

    def joined(self, rows: PyTree) -> PyTree:
        """`scan`'s rows, with the mean in place of each column of real numbers."""

        def join(x: Any) -> Any:
            if not eqx.is_inexact_array(x) or x.ndim > 1:
                return x
            wide = working_dtype(x)
            return jnp.sum(self.shares.astype(wide) * x.astype(wide)).astype(x.dtype)

        return jax.tree.map(join, rows)


def weigh(weight: Callable[..., Any], inputs: Inputs) -> Float[Array, ""]:
    result = weight(*inputs[0])
    if jnp.shape(result) != ():
        raise TypeError(
            f"`weight` must return a scalar, but returned shape {jnp.shape(result)}. "
            "Take its sum."
        )
    return lax.stop_gradient(jnp.asarray(result).astype(float))


def map_examples(fn: Callable[[Inputs], PyTree], inputs: Inputs, n: int) -> PyTree:
    """`fn` of each example, stacked, with an `n`th of them in memory at a time."""
    _check_divides(n, size := batch_size(inputs))
    examples = jax.tree.map_with_path(
        lambda path, x: jax.random.split(x, size) if is_key(path, x) else x,
        _varying(inputs),
    )
    mapped = jax.vmap(lambda example: pack(fn(_filled(example, inputs))))
    if n == 1:
        return mapped(examples).unpack()
    pieces = each(lambda x: x.reshape(-1, n, *x.shape[1:]).swapaxes(0, 1), examples)
    rows = lax.map(mapped, pieces)
    return each(lambda x: x.swapaxes(0, 1).reshape(size, *x.shape[2:]), rows).unpack()
