"""Stages that treat the weights going into each unit of a layer together."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._numerics.batched import anywhere
from .._numerics.trees import leaves, quoted
from .._typing import KeyPath
from ..extend import (
    AbstractTransform,
    Context,
    CountState,
    Layout,
    NonNegative,
    Updates,
    abs2,
    cast_like,
    each,
    sqrt,
    widen,
)
from ..select import matrices

Axes = tuple[int, ...]


def _unit_norms(arrays: dict[KeyPath, Array], axes: dict[KeyPath, Axes]) -> list[Array]:
    """The norms along `axes`. Only an overflow costs a CPU a second pass."""

    def norms(scale: float) -> list[Array]:
        def one(path: KeyPath, x: Array) -> Array:
            x = widen(x) if scale == 1 else widen(x) * scale
            return sqrt(jnp.sum(abs2(x), axes[path], keepdims=True)) / scale

        return [one(path, x) for path, x in arrays.items()]

    def look_again() -> list[Array]:
        is_fine = jnp.isfinite(sum(map(jnp.sum, plain)))
        return lax.cond(anywhere(~is_fine), look_once, lambda: plain)

    def look_once() -> list[Array]:
        pairs = zip(plain, norms(2.0**-80), strict=True)
        return [jnp.where(jnp.isfinite(x), x, y) for x, y in pairs]

    plain = norms(1)
    return lax.platform_dependent(cpu=look_again, default=look_once)


class AdaptiveGradClip(AbstractTransform[CountState]):
    r"""Clip each unit's gradient to a share of the norm of that unit's weights.

    $$g_i \leftarrow g_i \min\left(1,
    \frac{\lambda \max(\|w_i\|, \epsilon)}{\|g_i\|}\right)$$

    In Equinox's layers a unit is one output's row or filter, a vector is one unit, and
    stacked layers are kept apart. Other arrays are read as Optax reads them, with the
    outputs last: `(in, out)`.

    From Brock et al., *High-Performance Large-Scale Image Recognition Without
    Normalization*, arXiv 2102.06171.

    Args:
        clipping: $\lambda$.
        eps: $\epsilon$, which lets weights leave zero.
        axis: The axes to take the norms along, for every leaf, in place of the above.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.AdaptiveGradClip(0.5), jnp.array([0.0, 2.0])
        >>> print(opt.update(jnp.array([8.0, 0.0]), opt.init(w), w)[0])
        [1. 0.]
    """

    clipping: NonNegative
    eps: NonNegative = 1e-3
    axis: int | tuple[int, ...] | None = eqx.field(default=None, static=True)

    def _axes(
        self, path: KeyPath, x: Array, layout: Layout | None, is_matrix: bool
    ) -> Axes:
        own = range(0 if layout is None else layout.stacked, x.ndim)
        if self.axis is not None:
            axes = (self.axis,) if isinstance(self.axis, int) else self.axis
            if not all(-x.ndim <= axis < x.ndim for axis in axes):
                raise ValueError(
                    f"AdaptiveGradClip: `axis` is {self.axis}, but {quoted(path)} has "
                    f"shape {x.shape}. Choose the leaves with a `Masked`."
                )
            return axes
        if layout is not None and layout.in_layer:
            if layout.kind == "embedding":  # its inputs come first
                return (layout.stacked,)
            return tuple(range(layout.stacked + is_matrix, x.ndim))
        if sum(x.shape[axis] != 1 for axis in own) <= 1:
            return tuple(own)
        return (own[0],) if len(own) <= 3 else tuple(own[:-1])

    def transform(
        self, grads: Updates, state: CountState, context: Context
    ) -> tuple[Updates, CountState]:
        def clip(grad: Array, size: Array, weight_size: Array) -> Array:
            limit = self.clipping * jnp.maximum(weight_size, self.eps)
            factor = jnp.where(size < limit, 1, limit / jnp.maximum(size, 1e-6))
            return cast_like(factor * grad, widen(grad))

        given, weights = leaves(grads), leaves(context.weights)
        known, wide = leaves(context.layouts), leaves(context.is_in(matrices))
        axes = {p: self._axes(p, weights[p], known.get(p), wide[p]) for p in given}
        sizes = _unit_norms(given, axes)
        weight_sizes = _unit_norms({path: weights[path] for path in given}, axes)
        clipped = map(clip, given.values(), sizes, weight_sizes)
        return jax.tree.structure(grads).unflatten(clipped), state


class Centralize(AbstractTransform[CountState]):
    r"""Subtract from each output's row or filter of gradients its mean.

    $$g_i \leftarrow g_i - \text{mean}(g_i)$$

    Arrays are read as `(out, ...)`. Vectors stay as they are, and so do the biases of
    Equinox's convolutions and of stacked layers.

    From Yong et al., *Gradient Centralization*, arXiv 2004.01461.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, g = eqopt.Centralize(), jnp.array([[1.0, 3.0]])
        >>> print(opt.update(g, opt.init(g))[0])
        [[-1.  1.]]
    """

    def transform(
        self, grads: Updates, state: CountState, context: Context
    ) -> tuple[Updates, CountState]:
        def centre(grad: Array, layout: Layout | None, is_matrix: bool) -> Array:
            grad = widen(grad)
            if layout is None or not is_matrix:
                return grad
            return grad - grad.mean(range(layout.stacked + 1, grad.ndim), keepdims=True)

        return each(centre, grads, context.layouts, context.is_in(matrices)), state
