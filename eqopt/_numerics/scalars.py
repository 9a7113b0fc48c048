"""Single numbers that stand for a whole tree."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .._typing import PyTree
from .arithmetic import bounded
from .arrays import as_operand, widen, working_dtype
from .batched import anywhere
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


def two_totals(xs: PyTree, ys: PyTree) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The sums of two real trees that are alike.

    An accelerator updates a state in place only if it goes into at most one sum, so
    there the two are the parts of one complex sum.
    """

    def pair(x: Array, y: Array) -> Array:
        dtype = jnp.result_type(x, y)
        return lax.complex(x.astype(dtype), y.astype(dtype)).sum()

    def paired() -> tuple[Array, Array]:
        both = sum(jax.tree.leaves(each(pair, xs, ys)), jnp.zeros((), jnp.complex64))
        return saturated(both.real), saturated(both.imag)

    return lax.platform_dependent(
        cpu=lambda: (total(jnp.asarray, xs), total(jnp.asarray, ys)), default=paired
    )


def bounded_total(
    fn: Callable[..., Array], grads: PyTree, *rest: PyTree
) -> Float[Array, ""]:
    """`total` of an `fn` that is linear in the gradients, which are first `bounded`.

    A CPU would store them to sum them, so it clamps only if the plain sum is huge.
    """

    def clamped() -> Array:
        return total(lambda grad, *xs: fn(bounded(grad), *xs), grads, *rest)

    def look_again() -> Array:
        plain = total(fn, grads, *rest)
        return lax.cond(anywhere(~(abs(plain) < 2.0**30)), clamped, lambda: plain)

    return lax.platform_dependent(cpu=look_again, default=clamped)


def of_operands(fn: Callable[[PyTree], Array], weights: PyTree) -> Array:
    """`fn` of the weights `as_operand`. An infinite one must make `fn` huge or NaN.

    A CPU would store the operands to sum them, so it first tries the plain weights.
    """

    def cleaned() -> Array:
        return fn(jax.tree.map(as_operand, weights))

    def look_again() -> Array:
        plain = fn(jax.tree.map(widen, weights))
        return lax.cond(anywhere(~(abs(plain) < 2.0**60).all()), cleaned, lambda: plain)

    return lax.platform_dependent(cpu=look_again, default=cleaned)


def inner_product(x: Array, y: Array) -> Array:
    """The terms of a real inner product, in which a complex number is a pair."""
    return x.real * y.real + x.imag * y.imag if jnp.iscomplexobj(x) else x * y


def dot(xs: PyTree, ys: PyTree) -> Float[Array, ""]:
    """The real inner product over the leaves that `xs` has."""
    return total(inner_product, xs, ys)
