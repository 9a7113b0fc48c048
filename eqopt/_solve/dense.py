"""What the solvers share, which work on all weights as one real vector."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._typing import PyTree
from ..extend import Params, widen
from ..tree import tree_ravel

Vector: TypeAlias = Float[Array, " n"]


def as_vector(tree: PyTree) -> tuple[Vector, Callable[[Vector], PyTree]]:
    """`tree` in at least float32, a complex number as a pair, and the way back."""

    def split(x: Array) -> Array:
        return jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else widen(x)

    def join(like: Array, x: Array) -> Array:
        return lax.complex(x[0], x[1]) if jnp.iscomplexobj(like) else x

    vector, unravel = tree_ravel(jax.tree.map(split, tree))
    return vector, lambda v: jax.tree.map(join, tree, unravel(v.astype(vector.dtype)))


def product(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, precision=lax.Precision.HIGHEST)


def length(x: Array) -> Array:
    """The norm of a vector, or of each column, free of overflow and underflow."""
    top = lax.stop_gradient(abs(x).max(0))
    top = jnp.where((top > 0) & (top < jnp.inf), top, 1)
    return top * jnp.sqrt(jnp.sum((x / top) ** 2, 0))


def spectrum(hessian: Array) -> tuple[Vector, Vector, Array]:
    """The units that give `hessian` a diagonal of ones, and its eigenpairs in those."""
    diagonal = abs(jnp.diag(hessian))
    units = lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    values, vectors = jnp.linalg.eigh(units * hessian * units[:, None])
    return units, values, vectors


def measure(weights: Params) -> tuple[int, int]:
    """The length of the weights' vector, and the bytes of one element."""
    vector = jax.eval_shape(lambda tree: as_vector(tree)[0], weights)
    return vector.size, vector.dtype.itemsize


def in_bytes(n: int) -> str:
    power = min((len(str(n)) - 1) // 3, 4)
    return f"{n / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def accuracy(weights: Params) -> str:
    """The end of a remark, if the weights are too narrow for a solver to pay off."""
    bits = min((jnp.finfo(w.dtype).bits for w in jax.tree.leaves(weights)), default=64)
    if bits == 64:
        return ""
    digits = "4 or 5" if bits == 32 else "at most 3"
    return f"; expect {digits} digits from {bits} bits, and 6 or 7 from 64"
