from typing import ClassVar

from .._bases.transform import AbstractStateless
from .._core.arrays import cast_like, widen
from .._core.call import Call
from .._core.norm import norm
from .._core.numerics import divide
from .._core.trees import each
from .._typing import PyTree


class Normalize(AbstractStateless):
    r"""Scale the gradients so that the norm of all of them is 1. Zeros stay zeros.

    $$g \leftarrow g / \|g\|$$

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, g = eqopt.Normalize(), jnp.array([0.0, -4.0])
        >>> print(opt.update(g, opt.init(g))[0])
        [ 0. -1.]
    """

    flattenable: ClassVar[bool] = True

    def _transform(self, grads: PyTree, params: PyTree, call: Call) -> PyTree:
        factor = divide(1, norm(grads))
        return call.emit(each(lambda g: cast_like(factor * g, widen(g)), grads), params)
