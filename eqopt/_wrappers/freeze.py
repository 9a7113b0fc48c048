from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import equinox as eqx
from jaxtyping import Array

from .._core.bridge import OptaxLike, as_optimizer
from .._core.call import Call
from .._core.masks import AbstractSelector, as_mask, chosen
from .._core.node import Part
from .._core.optimizer import AbstractAround, AbstractOptimizer
from .._core.trees import only, without
from .._typing import Params, PyTree, Updates

State = TypeVar("State")


class Freeze(AbstractAround[State]):
    """Keep the chosen leaves exactly as they are.

    They have no state and `inner` does not see them, so they neither decay nor count in
    a global norm. A stage outside does see them, so put `Freeze` outermost. The state
    is `inner`'s.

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
    _is_plumbing: ClassVar[bool] = True

    def __init__(self, inner: AbstractOptimizer[State] | OptaxLike, frozen: Any):
        self.inner = as_optimizer(inner)
        self.frozen = as_mask(frozen)

    @property
    def gives_step(self) -> bool:
        return self.inner.gives_step

    def _init(self, params: Params, model: PyTree, key: Array | None) -> State:
        return self.inner._init(without(params, chosen(self.frozen, model)), model, key)

    def _apply(
        self, grads: Updates, state: State, params: Params, call: Call
    ) -> tuple[PyTree, State]:
        paths = chosen(self.frozen, call.model)
        grads, params = without(grads, paths), without(params, paths)
        return self.inner._apply(grads, state, params, call)

    def _parts(self, state: State, params: Params, model: PyTree) -> Sequence[Part]:
        paths = chosen(self.frozen, model)
        return [
            Part(None, None, only(params, paths)),
            Part(self.inner, state, without(params, paths)),
        ]
