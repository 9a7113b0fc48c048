from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from ..extend import AbstractLeafTransform, CountState, Leaf, NonNegative, norm


def trust_ratio(
    update: Array,
    leaf: Leaf,
    min_norm: Any = 0.0,
    coefficient: Any = 1.0,
    eps: Any = 0.0,
) -> Array:
    """What scales `update` to `coefficient` times the weight's norm; 1 if one is 0."""
    norms = leaf._of_param(norm), norm(update)
    target, size = (jnp.maximum(x, min_norm) for x in norms)
    is_void = (target == 0) | (size == 0)
    ratio = coefficient * target / jnp.where(is_void, 1, size + eps)
    return jnp.where(is_void, 1, jnp.minimum(ratio, jnp.finfo(ratio.dtype).max))


class ScaleByTrustRatio(AbstractLeafTransform[CountState]):
    r"""Scale each update in proportion to its parameter's norm, as LARS and LAMB do.

    $$u \leftarrow u \, \frac{c \max(\|w\|, n)}{\max(\|u\|, n) + \epsilon}$$

    Here $c$ is `trust_coefficient` and $n$ is `min_norm`. Where either maximum is zero,
    the update stays as it is.

    From You et al., *Large Batch Training of Convolutional Networks*, arXiv 1708.03888.

    Args:
        min_norm: The lower bound $n$ on both norms.
        trust_coefficient: The ratio $c$ of the result's norm to the parameter's norm.
        eps: The term $\epsilon$ added to the denominator, to avoid division by zero.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.ScaleByTrustRatio()
        >>> w = jnp.array([3.0, 4.0])
        >>> print(opt.update(jnp.array([0.0, 2.0]), opt.init(w), w)[0])
        [0. 5.]
    """

    min_norm: NonNegative = 0.0
    trust_coefficient: NonNegative = 1.0
    eps: NonNegative = 0.0

    bounds_gradients: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> CountState:
        return CountState()

    def direction(
        self, grad: Array, state: CountState, leaf: Leaf
    ) -> tuple[Array, CountState]:
        ratio = trust_ratio(grad, leaf, self.min_norm, self.trust_coefficient, self.eps)
        return ratio * grad, state
