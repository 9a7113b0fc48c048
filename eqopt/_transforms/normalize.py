from typing import ClassVar

from ..extend import (
    AbstractTransform,
    Context,
    CountState,
    Updates,
    divide,
    each,
    norm,
    widen,
)


class Normalize(AbstractTransform[CountState]):
    r"""Scale the gradients so that their global norm is 1. Zeros stay zeros.

    $$g \leftarrow g / \|g\|$$

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Normalize()
        >>> g = jnp.array([0.0, -4.0])
        >>> print(opt.update(g, opt.init(g))[0])
        [ 0. -1.]
    """

    flattenable: ClassVar[bool] = True

    def transform(
        self, grads: Updates, state: CountState, context: Context
    ) -> tuple[Updates, CountState]:
        factor = divide(1, norm(grads))
        return each(lambda g: widen(g) * factor.astype(widen(g).dtype), grads), state
