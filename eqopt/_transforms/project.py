from collections.abc import Callable

import jax
import jax.numpy as jnp

from .._bases.transform import AbstractStateless
from .._core.arrays import cast_like, widen
from .._core.call import Call
from .._core.trees import each, leaves
from .._typing import PyTree


class Project(AbstractStateless):
    r"""Project the new weights onto a set. It goes last in a `Chain`.

    $$w \leftarrow P(w + u)$$

    Args:
        fn: $P$, from a tree of weights to one like it, such as those in
            `optax.projections`. It sees `None` for the leaves that do not move. To
            project only some leaves, put this stage in a `Masked`.

    Examples:
        >>> import jax.numpy as jnp, optax, eqopt
        >>> positive = eqopt.Project(optax.projections.projection_non_negative)
        >>> opt, w = eqopt.Chain(eqopt.SGD(1.0), positive), jnp.array([1.0, 3.0])
        >>> print(opt.step(jnp.full(2, 2.0), w, opt.init(w))[0])
        [0. 1.]
    """

    fn: Callable[..., PyTree]

    def _transform(self, grads: PyTree, params: PyTree, call: Call) -> PyTree:
        call.need_params(self)
        moved = each(lambda u, w: cast_like(widen(w) + u, widen(w)), grads, params)
        projected = self.fn(moved) if jax.tree.leaves(moved) else moved
        got, want = (leaves(jax.tree.map(jnp.asarray, x)) for x in (projected, moved))
        if got.keys() != want.keys() or any(got[p].shape != want[p].shape for p in got):
            raise ValueError(
                "Project: `fn` must return a tree with the structure and the shapes of "
                "the weights that it is given."
            )
        return call.emit_weights(projected, params)
