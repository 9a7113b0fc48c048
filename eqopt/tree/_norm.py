"""The norm of a tree, and clipping by it."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Real

from .._numerics.norm import clip_to, norm
from .._typing import PyTree, checked, promoting


@checked
@promoting
def l2_norm(tree: PyTree) -> Float[Array, ""]:
    """The Euclidean norm of all floating-point leaves together.

    It neither overflows nor underflows, is float32 for 16-bit leaves, and has a
    gradient of zero at zero.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> print(eqopt.tree.l2_norm([jnp.float16(300), jnp.float16(400)]))
        500.0
    """
    return norm(tree)


@checked
@promoting
def clip_grads(grads: PyTree, max_norm: float | Real[ArrayLike, ""]) -> PyTree:
    """Scale `grads` down so that their `l2_norm` is at most `max_norm`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> print(eqopt.tree.clip_grads(jnp.array([6.0, 8.0]), 5.0))
        [3. 4.]
    """
    if isinstance(max_norm, int | float) and not max_norm >= 0:
        raise ValueError(f"`max_norm` must be at least 0, but got {max_norm}.")
    grads = jax.tree.map(lambda x: jnp.asarray(x) if type(x) is float else x, grads)
    return jax.tree.map(
        lambda new, old: new.astype(old.dtype) if eqx.is_inexact_array(old) else old,
        clip_to(grads, norm(grads), max_norm),
        jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array(x) else x, grads),
    )
