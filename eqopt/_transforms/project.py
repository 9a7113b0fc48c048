from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp

from .._numerics.trees import leaves
from .._typing import PyTree
from ..extend import AbstractTransform, Context, CountState, Updates, each


class Project(AbstractTransform[CountState]):
    r"""Project the new weights onto a set. It goes last in a `Chain`.

    $$w \leftarrow P(w + u)$$

    Args:
        fn: The projection $P$, from a pytree of parameters to one like it, such as the
            functions in `optax.projections`. Parameters that are not updated are `None`
            in that pytree. To project only some parameters, wrap `Project` in `Masked`.

    Examples:
        >>> import jax.numpy as jnp, optax, eqopt
        >>> positive = eqopt.Project(optax.projections.projection_non_negative)
        >>> opt = eqopt.Chain(eqopt.SGD(1.0), positive)
        >>> w = jnp.array([1.0, 3.0])
        >>> print(opt.step(jnp.full(2, 2.0), w, opt.init(w))[0])
        [0. 1.]
    """

    fn: Callable[..., PyTree]

    gives_weights: ClassVar[bool] = True

    def transform(
        self, grads: Updates, state: CountState, context: Context
    ) -> tuple[Updates, CountState]:
        moved = each(lambda u, w: w + u.astype(w.dtype), grads, context.weights)
        projected = self.fn(moved) if jax.tree.leaves(moved) else moved
        got, want = (leaves(jax.tree.map(jnp.asarray, x)) for x in (projected, moved))
        if got.keys() != want.keys() or any(got[p].shape != want[p].shape for p in got):
            raise ValueError(
                "Project: `fn` must return a tree with the structure and the shapes of "
                "the weights that it is given."
            )
        return projected, state
