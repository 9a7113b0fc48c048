from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import numpy as np
from jaxtyping import Array

from .._model.masks import AbstractSelector, as_mask, picked
from .._model.picks import Picks, overlaid
from .._numerics.trees import leaves, only, without
from .._optax.bridge import OptaxLike, as_optimizer
from .._protocol.call import Call
from .._protocol.frozen import apply_around
from .._protocol.optimizer import AbstractAround, AbstractOptimizer, Report
from .._protocol.walk import Child
from .._typing import Params, PyTree, Updates

State = TypeVar("State")


class Freeze(AbstractAround[State]):
    """Freeze the selected parameters, so that they do not change at all.

    Frozen parameters have no optimizer state and `inner` does not see them, so they get
    no weight decay and are left out of gradient-norm clipping. A stage outside `Freeze`
    does see them, so put `Freeze` outermost. The wrapper adds no state.

    You can also freeze some layers or rows of a parameter, as with
    `select.path("blocks")[:4]`. `inner` then sees zeros for that part's weights and
    gradients, and keeps state for the whole parameter. When the part is unfrozen its
    state starts afresh, as that of a whole parameter does.

    Args:
        inner: An optimizer or an Optax transformation.
        frozen: The parameters to freeze: a selector, a pytree of bools, or a function
            from the parameters to such a pytree.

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
        """`tree` without the frozen leaves, and the parts of others that are frozen."""
        picks = picked(self.frozen, model)
        tree = without(tree, {path for path, pick in picks.items() if pick is True})
        return tree, {path: picks[path] for path in leaves(tree) if path in picks}

    def _init(self, params: Params, model: PyTree, key: Array | None) -> State:
        params, hidden = self._inside(params, model)
        return self.inner._init(overlaid(hidden, None, params), model, key)

    def _apply(
        self, grads: Updates, state: State, params: Params, call: Call
    ) -> tuple[PyTree, State]:
        params, hidden = self._inside(params, call.model)
        grads = only(grads, leaves(params))
        return apply_around(hidden, self.inner, grads, state, params, call)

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
