from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.arrays import widen
from .._core.bridge import as_optimizer
from .._core.call import Call, Step
from .._core.fields import is_zero
from .._core.layout import AbstractViewing, Layout, Views, layouts, of_kind, views_field
from .._core.numerics import abs2, bounded, sqrt
from .._core.optimizer import AbstractOptimizer, within
from .._core.state import SUMMARY, AbstractState
from .._core.trees import is_none
from .._core.walk import Part
from .._typing import KeyPath, PyTree
from ._steps import AbstractStepWrapper


class HyperballState(AbstractState):
    """The `radius` of each matrix, shaped to broadcast against its leaf."""

    radius: PyTree = eqx.field(metadata=SUMMARY)
    inner_state: Any


def _norms(x: Array, layout: Layout) -> Array:
    return sqrt(layout.totals(abs2(x)))


@eqx.filter_jit  # so that it is traced once for each shape
def _on_sphere(step: Step, weight: Array, radius: Array, layout: Layout) -> Step:
    def to_radius(x: Array) -> Array:
        return x * (radius / jnp.maximum(_norms(x, layout), 1e-10))

    weight, (direction, rate, decay) = widen(weight), step
    moved = to_radius(weight - rate * to_radius(bounded(direction, power=3)))
    # As a `Step` again, so that other wrappers of steps can go outside.
    ahead = jnp.where(rate == 0, 0, (weight - moved) / jnp.where(rate == 0, 1, rate))
    decay = None if is_zero(decay) else jnp.where(radius > 0, 0, decay)
    return Step(jnp.where(radius > 0, ahead, direction), rate, decay)


class Hyperball(AbstractStepWrapper[HyperballState], AbstractViewing[HyperballState]):
    r"""Keep each matrix at its first norm $R$, and step by a fraction of that.

    $$Y = W - \eta R \frac{U}{\|U\|_F}, \qquad W \leftarrow R \frac{Y}{\|Y\|_F}$$

    The direction $U$ and the rate $\eta$, for which 0.01 or 0.02 is typical, are those
    of `inner`, whose weight decay this replaces. Embeddings, vectors, scalars and
    matrices that start at zero take `inner`'s usual step.

    From *Fantastic Pretraining Optimizers and Where to Find Them II: Hyperball
    Optimization*, arXiv 2606.16899.

    Args:
        inner: One of eqopt's optimizers, or a `Chain` or `Route` that ends in them.
        views: As for `Muon`; `None` gives a leaf the usual step. Those of a matrix
            optimizer in `inner` apply after these.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.Hyperball(eqopt.SGD(0.75)), jnp.array([[5.0, 0.0]])
        >>> print(opt.step(jnp.array([[0.0, -1.0]]), w, opt.init(w))[0])
        [[4. 3.]]
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)
    _: KW_ONLY
    views: Views = views_field()

    flattenable: ClassVar[bool] = False

    def _views(self, params: PyTree, model: PyTree) -> dict[KeyPath, Layout]:
        viewing = (x for x in within(self) if isinstance(x, AbstractViewing))
        views = [pair for optimizer in viewing for pair in optimizer.views]
        return of_kind(layouts(views, params, model), "matrix")

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> HyperballState:
        views = self._views(params, model)
        radius = jax.tree.map_with_path(
            lambda p, w: _norms(widen(w), views[p]) if p in views else None, params
        )
        return HyperballState(radius, self.inner._init(params, model, key))

    def _apply(
        self, grads: PyTree, state: HyperballState, params: PyTree, call: Call
    ) -> tuple[PyTree, HyperballState]:
        call.need_params(self)
        views = self._views(params, call.model)
        steps, inner_state = self._steps(grads, state.inner_state, params, call)

        def revise(path: KeyPath, weight: Array, step: Step | None, radius: Any) -> Any:
            if step is None or path not in views:
                return step
            return _on_sphere(step, weight, radius, views[path])

        steps = jax.tree.map_with_path(
            revise, params, steps, state.radius, is_leaf=is_none
        )
        return call.emit(steps, params), HyperballState(state.radius, inner_state)

    def _parts(
        self, state: HyperballState, params: PyTree, model: PyTree
    ) -> Sequence[Part]:
        return [Part(self.inner, state.inner_state, params)]
