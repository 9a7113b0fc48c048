from typing import Any, ClassVar

import jax
from jaxtyping import Array

from ..extend import (
    AbstractTransform,
    Context,
    CountState,
    Mask,
    NonNegative,
    Updates,
    each,
    mask_field,
    widen,
)


class AddDecayedWeights(AbstractTransform[CountState]):
    r"""Weight decay: add $\lambda w$ to the updates.

    Before an optimizer this is an L2 penalty. Between a direction and a learning rate
    it is decoupled weight decay.

    Args:
        weight_decay: The weight decay coefficient $\lambda$.
        mask: The parameters to decay; by default, all.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.AddDecayedWeights(0.5)
        >>> w = jnp.ones(2)
        >>> print(opt.update(jnp.zeros(2), opt.init(w), w)[0])
        [0.5 0.5]
    """

    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    keeps_gradients: ClassVar[bool] = True
    flattenable: ClassVar[bool] = True

    def transform(
        self, grads: Updates, state: CountState, context: Context
    ) -> tuple[Updates, CountState]:
        def add(grad: Array, weight: Array, decay: Any) -> Array:
            if decay is None:
                return grad
            return (widen(grad) + decay * weight).astype(weight.dtype)

        if not jax.tree.leaves(decays := context.decays):
            return grads, state
        return each(add, grads, context.weights, decays), state
