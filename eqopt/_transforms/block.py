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
    r"""Clip each parameter's update to a root mean square of at most `threshold`.

    $$u \leftarrow u \min(1, c / \operatorname{rms}(u))$$

    Args:
        threshold: The largest root mean square $c$, for each parameter or for each
            layer of stacked layers.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.ClipByBlockRms(1.0)
        >>> g = jnp.array([4.0, 0.0, 0.0, 0.0])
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
    r"""Multiply each update by its parameter's root mean square.

    $$u \leftarrow u \max(\operatorname{rms}(w), s)$$

    Args:
        min_scale: The smallest factor $s$, so that a parameter of zeros still moves.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.ScaleByParamBlockRms()
        >>> w = jnp.full(4, 3.0)
        >>> print(opt.update(jnp.ones(4), opt.init(w), w)[0])
        [3. 3. 3. 3.]
    """

    min_scale: NonNegative = 1e-3

    def direction(
        self, grad: Array, state: CountState, leaf: Leaf
    ) -> tuple[Array, CountState]:
        return grad * jnp.maximum(leaf._of_param(rms), self.min_scale), state


class ScaleByParamBlockNorm(_AbstractBlockwise):
    r"""Multiply each update by its parameter's norm.

    $$u \leftarrow u \max(\|w\|, s)$$

    Args:
        min_scale: The smallest factor $s$, so that a parameter of zeros still moves.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.ScaleByParamBlockNorm()
        >>> w = jnp.array([3.0, 4.0])
        >>> print(opt.update(jnp.ones(2), opt.init(w), w)[0])
        [5. 5.]
    """

    min_scale: NonNegative = 1e-3

    def direction(
        self, grad: Array, state: CountState, leaf: Leaf
    ) -> tuple[Array, CountState]:
        return grad * jnp.maximum(leaf._of_param(norm), self.min_scale), state
