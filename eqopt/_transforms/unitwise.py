"""Stages that treat the weights going into each unit of a layer together."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._numerics.batched import anywhere
from .._numerics.trees import leaves, quoted
from .._typing import KeyPath, PyTree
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

Axes = tuple[int, ...]


def _is_known(layout: Layout) -> bool:
    return layout.source != "shape" and layout.kind != "unknown"


def _long(axes: Axes, layout: Layout) -> frozenset[int]:
    return frozenset(axis for axis in axes if layout.shape[axis] > 1)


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
    r"""Clip each unit's gradient to a fraction of the norm of that unit's weights.

    $$g_i \leftarrow g_i \min\left(1,
    \frac{\lambda \max(\|w_i\|, \epsilon)}{\|g_i\|}\right)$$

    A unit is one output's row or filter, a vector is one unit, and stacked layers are
    kept apart. A bare array that no trace explains is read as Optax reads it, with the
    outputs last: `(in, out)`.

    From Brock et al., *High-Performance Large-Scale Image Recognition Without
    Normalization*, arXiv 2102.06171.

    Args:
        clipping: The largest ratio $\lambda$ of a unit's gradient norm to its weight
            norm.
        eps: The lower bound $\epsilon$ on the weight norm, so that weights of zero can
            still move.
        axis: The axes to take the norms along, for every parameter, in place of the
            above.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.AdaptiveGradClip(0.5)
        >>> w = jnp.array([0.0, 2.0])
        >>> print(opt.update(jnp.array([8.0, 0.0]), opt.init(w), w)[0])
        [1. 0.]
    """

    clipping: NonNegative
    eps: NonNegative = 1e-3
    axis: int | tuple[int, ...] | None = eqx.field(default=None, static=True)

    def _axes(
        self, path: KeyPath, shape: tuple[int, ...], layout: Layout | None
    ) -> Axes:
        own = range(0 if layout is None else layout.stacked, len(shape))
        if self.axis is not None:
            axes = (self.axis,) if isinstance(self.axis, int) else self.axis
            if not all(-len(shape) <= axis < len(shape) for axis in axes):
                raise ValueError(
                    f"AdaptiveGradClip: `axis` is {self.axis}, but {quoted(path)} has "
                    f"shape {shape}. Choose the parameters with a `Masked`."
                )
            return axes
        if layout is not None and _is_known(layout):
            # An embedding's inputs are its entries.
            return layout.in_axes if layout.kind == "matrix" else layout.out_axes
        if sum(shape[axis] != 1 for axis in own) <= 1:
            return tuple(own)
        return (own[0],) if len(own) <= 3 else tuple(own[:-1])

    def _reads(self, state: Any, params: PyTree, model: PyTree) -> dict[KeyPath, Any]:
        found = self._layouts(params, model).items()
        return {p: _long(self._axes(p, x.shape, x), x) for p, x in found}

    def transform(
        self, grads: Updates, state: CountState, context: Context
    ) -> tuple[Updates, CountState]:
        def clip(grad: Array, size: Array, weight_size: Array) -> Array:
            limit = self.clipping * jnp.maximum(weight_size, self.eps)
            factor = jnp.where(size < limit, 1, limit / jnp.maximum(size, 1e-6))
            return cast_like(factor * grad, widen(grad))

        given, weights = leaves(grads), leaves(context.weights)
        known = leaves(context.layouts)
        axes = {p: self._axes(p, weights[p].shape, known.get(p)) for p in given}
        sizes = _unit_norms(given, axes)
        weight_sizes = _unit_norms({path: weights[path] for path in given}, axes)
        clipped = map(clip, given.values(), sizes, weight_sizes)
        return jax.tree.structure(grads).unflatten(clipped), state


class Centralize(AbstractTransform[CountState]):
    r"""Gradient centralization: subtract the mean from each output's row or filter.

    $$g_i \leftarrow g_i - \text{mean}(g_i)$$

    Biases and gains stay as they are, stacked or not. A bare array that no trace
    explains is read as `(out, ...)`.

    From Yong et al., *Gradient Centralization*, arXiv 2004.01461.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Centralize()
        >>> g = jnp.array([[1.0, 3.0]])
        >>> print(opt.update(g, opt.init(g))[0])
        [[-1.  1.]]
    """

    def _axes(self, layout: Layout) -> Axes:
        rest = tuple(range(layout.stacked + 1, len(layout.shape)))
        return layout.in_axes if _is_known(layout) else rest

    def _reads(self, state: Any, params: PyTree, model: PyTree) -> dict[KeyPath, Any]:
        found = self._layouts(params, model).items()
        return {path: _long(self._axes(x), x) for path, x in found}

    def transform(
        self, grads: Updates, state: CountState, context: Context
    ) -> tuple[Updates, CountState]:
        def centre(grad: Array, layout: Layout | None) -> Array:
            grad, axes = widen(grad), layout and self._axes(layout)
            return grad - grad.mean(axes, keepdims=True) if axes else grad

        return each(centre, grads, context.layouts), state
