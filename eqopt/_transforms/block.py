"""Stages that scale each leaf, or block, by a size of its own."""

import math
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.norm import clip_to
from ..extend import AbstractLeafTransform, CountState, Leaf, NonNegative, norm


def rms(x: Array) -> Array:
    """The root mean square, without overflow. It is zero for an empty array."""
    return norm(x) / math.sqrt(max(x.size, 1))


class _AbstractBlockwise(AbstractLeafTransform[CountState]):
    bounds_gradients: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> CountState:
        return CountState()


class ClipByBlockRms(_AbstractBlockwise):
    r"""Scale each leaf down so that its root mean square is at most `threshold`.

    $$u \leftarrow u \min(1, c / \operatorname{rms}(u))$$

    Args:
        threshold: $c$, for each leaf, or each layer of a stack.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, g = eqopt.ClipByBlockRms(1.0), jnp.array([4.0, 0.0, 0.0, 0.0])
        >>> print(opt.update(g, opt.init(g))[0])
        [2. 0. 0. 0.]
    """

    threshold: NonNegative

    keeps_gradients: ClassVar[bool] = True

    def direction(
        self, grad: Array, state: CountState, leaf: Leaf
    ) -> tuple[Array, CountState]:
        return clip_to(grad, rms(grad), self.threshold), state


class ScaleByParamBlockRms(_AbstractBlockwise):
    r"""Multiply each leaf by its weight's root mean square, or at least `min_scale`.

    $$u \leftarrow u \max(\operatorname{rms}(w), s)$$

    Args:
        min_scale: The least factor $s$, so that a weight of zero still moves.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.ScaleByParamBlockRms(), jnp.full(4, 3.0)
        >>> print(opt.update(jnp.ones(4), opt.init(w), w)[0])
        [3. 3. 3. 3.]
    """

    min_scale: NonNegative = 1e-3

    def direction(
        self, grad: Array, state: CountState, leaf: Leaf
    ) -> tuple[Array, CountState]:
        return grad * jnp.maximum(rms(leaf.param), self.min_scale), state


class ScaleByParamBlockNorm(_AbstractBlockwise):
    r"""Multiply each leaf by its weight's norm, or at least `min_scale`.

    $$u \leftarrow u \max(\|w\|, s)$$

    Args:
        min_scale: The least factor $s$, so that a weight of zero still moves.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.ScaleByParamBlockNorm(), jnp.array([3.0, 4.0])
        >>> print(opt.update(jnp.ones(2), opt.init(w), w)[0])
        [5. 5.]
    """

    min_scale: NonNegative = 1e-3

    def direction(
        self, grad: Array, state: CountState, leaf: Leaf
    ) -> tuple[Array, CountState]:
        return grad * jnp.maximum(norm(leaf.param), self.min_scale), state
