from dataclasses import KW_ONLY
from typing import ClassVar

from jaxtyping import Array

from .._transforms.trust_ratio import trust_ratio
from ..extend import AbstractRule, CountState, Leaf, Mask, NonNegative, mask_field


class Fromage(AbstractRule[CountState]):
    r"""Change each parameter by a fixed fraction of its norm.

    $$w \leftarrow \frac{1}{\sqrt{1 + \eta^2}}
    \left(w - \eta \frac{\|w\|}{\|g\|} g\right)$$

    Both norms are at least `min_norm`.

    From Bernstein et al., *On the distance between two neural networks and the
    stability of learning*, arXiv 2002.03432.

    Args:
        learning_rate: The fraction $\eta$ of its norm by which a parameter changes.
        min_norm: The lower bound on both norms.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Fromage(0.01)
    """

    learning_rate: NonNegative
    min_norm: NonNegative = 1e-6
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    bounds_gradients: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> CountState:
        return CountState()

    def direction(
        self, grad: Array, state: CountState, leaf: Leaf
    ) -> tuple[Array, CountState]:
        factor = (1 + self.learning_rate**2) ** -0.5
        # This is (1 - factor) / learning_rate, without its cancellation or its 0 / 0.
        shrink = self.learning_rate * factor**2 / (1 + factor)
        ratio = trust_ratio(grad, leaf, self.min_norm)
        return factor * ratio * grad + shrink * leaf.param, state
