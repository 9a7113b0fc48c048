"""Single numbers that stand for a whole tree."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._typing import PyTree
from .arrays import working_dtype
from .trees import each


def scalar(value: ArrayLike, tree: PyTree) -> Float[Array, ""]:
    """`value` as a real array, as precise as arithmetic on `tree`'s widest leaf."""
    dtypes = (working_dtype(x) for x in jax.tree.leaves(tree))
    return jnp.array(value, jnp.finfo(jnp.result_type(jnp.float32, *dtypes)).dtype)


def saturated(x: Array) -> Array:
    """`x`, stopping short of infinity with room left to add a few such numbers."""
    limit = jnp.finfo(x.dtype).max / 16
    return jnp.clip(x, -limit, limit)


def total(fn: Callable[..., Array], tree: PyTree, *rest: PyTree) -> Float[Array, ""]:
    """The sum of `fn`'s real elements over the leaves that `tree` has."""
    sums = jax.tree.leaves(each(lambda *xs: jnp.sum(fn(*xs)), tree, *rest))
    return saturated(sum(sums, jnp.zeros((), jnp.float32)))


def inner_product(x: Array, y: Array) -> Array:
    """The terms of a real inner product, in which a complex number is a pair."""
    return x.real * y.real + x.imag * y.imag if jnp.iscomplexobj(x) else x * y


def dot(xs: PyTree, ys: PyTree) -> Float[Array, ""]:
    """The real inner product over the leaves that `xs` has."""
    return total(inner_product, xs, ys)
