from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from .._fields.checked import is_zero
from .._model.masks import AbstractSelector, as_mask, picked
from .._model.picks import Picks, overlaid, overlay
from .._numerics.trees import leaves, only, without
from .._optax.bridge import OptaxLike, as_optimizer
from .._protocol.call import Call, Want
from .._protocol.optimizer import AbstractAround, AbstractOptimizer, Report
from .._protocol.step import Step, is_step
from .._protocol.walk import Child
from .._typing import KeyPath, Params, PyTree, Updates

State = TypeVar("State")


class Freeze(AbstractAround[State]):
    """Keep the chosen leaves exactly as they are.

    They have no state and `inner` does not see them, so they neither decay nor count in
    a global norm. A stage outside does see them, so put `Freeze` outermost. The state
    is `inner`'s.

    A part of a leaf, such as `select.path("blocks")[:4]`, keeps its bits too. `inner`
    sees zeros for its weights and gradients, and has state for the whole leaf. So
    `reset` that part when you unfreeze it.

    Args:
        inner: An optimizer or an Optax transformation.
        frozen: A selector, a tree of bools, or a function from the weights to one.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Freeze(eqopt.SGD(0.5), eqopt.select.path("b"))
        >>> w = {"a": jnp.ones(()), "b": jnp.ones(())}
        >>> w, _ = opt.step(w, w, opt.init(w))
        >>> print(w["a"], w["b"])
        0.5 1.0
    """

    inner: AbstractOptimizer[Any]
    frozen: AbstractSelector = eqx.field(static=True)

    flattenable: ClassVar[bool] = True
    _joins: ClassVar[str | None] = "route"

    def __init__(self, inner: AbstractOptimizer[State] | OptaxLike, frozen: Any):
        self.inner = as_optimizer(inner)
        self.frozen = as_mask(frozen)

    @property
    def gives_step(self) -> bool:
        return self.inner.gives_step

    def _inside(self, tree: Params, model: PyTree) -> tuple[Params, Picks]:
        """`tree` as `inner` sees it, and the leaves that are frozen only in part."""
        picks = picked(self.frozen, model)
        tree = without(tree, {path for path, pick in picks.items() if pick is True})
        hidden = {path: picks[path] for path in leaves(tree) if path in picks}
        return overlaid(hidden, None, tree), hidden

    def _init(self, params: Params, model: PyTree, key: Array | None) -> State:
        return self.inner._init(self._inside(params, model)[0], model, key)

    def _apply(
        self, grads: Updates, state: State, params: Params, call: Call
    ) -> tuple[PyTree, State]:
        (grads, _), (seen, hidden) = (
            self._inside(x, call.model) for x in (grads, params)
        )
        if not hidden:
            return self.inner._apply(grads, state, seen, call)

        def still(path: KeyPath, result: Any) -> Any:
            if path not in hidden:
                return result
            direction, rate, decay = result
            decay = None if is_zero(decay) else overlay(hidden[path], 0, decay)
            return Step(overlay(hidden[path], 0, direction), rate, decay)

        objective = call.objective_for(self, seen)._through(
            lambda grads: overlaid(hidden, None, grads),
            lambda weights: overlaid(hidden, params, weights),
        )
        results, state = self.inner._apply(grads, state, seen, call.about(objective))
        if call.want is Want.STEPS:
            return jax.tree.map_with_path(still, results, is_leaf=is_step), state
        return overlaid(
            hidden, params if call.want is Want.WEIGHTS else None, results
        ), state

    def _children(self, state: State, params: Params, model: PyTree) -> Sequence[Child]:
        picks = picked(self.frozen, model)
        whole = {path for path, pick in picks.items() if pick is True}
        return [
            Child(None, None, only(params, whole)),
            Child(self.inner, state, without(params, whole), hidden=picks),
        ]

    def _report(self, state: State, params: Params, model: PyTree) -> Report:
        picks = picked(self.frozen, model).items()
        shares = {
            path: f"{np.mean(x):.0%} frozen" for path, x in picks if x is not True
        }
        return Report("Freeze", remarks=shares)
