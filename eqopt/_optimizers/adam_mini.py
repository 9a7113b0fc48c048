from dataclasses import KW_ONLY
from typing import Any, ClassVar

import equinox as eqx
import jax
from jaxtyping import Array

from .._bases.leaf import age
from .._core.arrays import cast_like, zeros_like
from .._core.call import Call
from .._core.fields import Decay, NonNegative, resolve_schedules
from .._core.layout import AbstractViewing, Layout, Views, layouts, of_kind, views_field
from .._core.masks import Mask, mask_field
from .._core.numerics import abs2, bounded, debias, divide, ema, sqrt
from .._core.optimizer import AbstractStage
from .._core.state import SUMMARY, AbstractCountedState, increment, zero_count
from .._core.tail import Tail
from .._core.trees import is_none
from .._typing import KeyPath, PyTree


class AdamMiniState(AbstractCountedState):
    """Adam's `mu`, and a `nu` with one number for each row of a matrix."""

    mu: PyTree
    nu: PyTree = eqx.field(metadata=SUMMARY)


def _pooled(square: Array, layout: Layout | None) -> Array:
    return square if layout is None else layout.row_means(square)


class AdamMini(AbstractViewing[AdamMiniState], AbstractStage[AdamMiniState]):
    r"""AdamW with one second moment for each neuron or token: half the memory.

    $$v \leftarrow \beta_2 v + (1 - \beta_2) \, \text{mean}_\text{in}(g^2)$$

    Vectors, and leaves whose view is `None`, keep a full $v$. This is the part of
    *Adam-mini: Use Fewer Learning Rates To Gain More*, arXiv 2406.16793, that needs no
    knowledge of the model: the paper also pools queries and keys by head.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> eqopt.AdamMini(1e-3).init(jnp.ones((4, 100))).nu.shape
        (4, 1)
    """

    learning_rate: NonNegative
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    _: KW_ONLY
    mask: Mask = mask_field()
    views: Views = views_field()

    _descends: ClassVar[bool | None] = True

    def _views(self, params: PyTree, model: PyTree) -> dict[KeyPath, Layout]:
        return of_kind(layouts(self.views, params, model), "matrix", "embedding")

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> AdamMiniState:
        Tail.of(self, params, model)  # a mask that does not fit fails now
        views = self._views(params, model)
        nu = jax.tree.map_with_path(
            lambda path, w: _pooled(zeros_like(w).real, views.get(path)), params
        )
        return AdamMiniState(jax.tree.map(zeros_like, params), nu, count=zero_count())

    def _apply(
        self, grads: PyTree, state: AdamMiniState, params: PyTree, call: Call
    ) -> tuple[PyTree, AdamMiniState]:
        rule, views = (
            resolve_schedules(self, state.count),
            self._views(params, call.model),
        )

        @eqx.filter_jit  # so that it is traced once for each shape
        def run(grad: Array, old: Any, age: Array, layout: Layout | None) -> Any:
            mu, nu = old
            grad = bounded(
                grad.astype(mu.dtype), power=3
            )  # leaves room for a row's sum
            t = (age + 1.0).astype(nu.dtype)
            mu = ema(mu, grad, rule.b1)
            nu = ema(nu, _pooled(abs2(grad), layout), rule.b2)
            size = sqrt(debias(nu, rule.b2, t)) + rule.eps
            return divide(debias(mu, rule.b1, t), size), *map(cast_like, (mu, nu), old)

        def leaf(path: KeyPath, grad: Array | None, *old: Any) -> Any:
            if grad is None:
                return None, *old
            return run(grad, old, age(state, path), views.get(path))

        pairs, structure = jax.tree.flatten_with_path(grads, is_leaf=is_none)
        olds = map(structure.flatten_up_to, (state.mu, state.nu))
        rows = [leaf(*pair, *old) for pair, *old in zip(pairs, *olds, strict=True)]
        directions, mu, nu = (structure.unflatten(r[i] for r in rows) for i in range(3))
        steps = Tail.during(call, rule, params).steps(directions)
        count = increment(state.count)
        return call.emit(steps, params), AdamMiniState(
            mu, nu, count=count, start=state.start
        )
