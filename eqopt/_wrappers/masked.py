from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array

from .._model.masks import AbstractSelector, as_mask, chosen
from .._numerics.trees import only, without
from .._optax.bridge import as_optimizer
from .._protocol.call import Call
from .._protocol.node import Child
from .._protocol.optimizer import AbstractAround, AbstractOptimizer
from .._protocol.state import AbstractState
from .._protocol.step import merge
from .._typing import OptState, Params, PyTree, Updates


class MaskedState(AbstractState):
    """The state of `Masked`, in which the other leaves are `None`."""

    inner_state: OptState


class Masked(AbstractAround[MaskedState]):
    """Run `inner` on the chosen leaves, and pass the other gradients on unchanged.

    It is meant for a stage of a `Chain`. To keep leaves still, use `Freeze`.

    Args:
        inner: An optimizer or an Optax transformation.
        mask: A selector, a tree of bools, or a function from the weights to one.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> double = eqopt.Masked(eqopt.Scale(2.0), {"a": True, "b": False})
        >>> opt = eqopt.Chain(double, eqopt.SGD(0.25))
        >>> w = {"a": jnp.ones(()), "b": jnp.ones(())}
        >>> w, _ = opt.step(w, w, opt.init(w))
        >>> print(w["a"], w["b"])
        0.5 0.75
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)
    mask: AbstractSelector = eqx.field(converter=as_mask, static=True)

    flattenable: ClassVar[bool] = True
    passes_gradients: ClassVar[bool] = True
    _only_routes: ClassVar[bool] = True

    def _init(self, params: Params, model: PyTree, key: Array | None) -> MaskedState:
        part = only(params, chosen(self.mask, model))
        return MaskedState(self.inner._init(part, model, key))

    def _apply(
        self, grads: Updates, state: MaskedState, params: Params, call: Call
    ) -> tuple[PyTree, MaskedState]:
        paths = chosen(self.mask, call.model)
        results, inner_state = self.inner._apply(
            only(grads, paths), state.inner_state, only(params, paths), call
        )
        passed = call.emit(without(grads, paths), params)
        return merge(results, passed), MaskedState(inner_state)

    def _children(
        self, state: MaskedState, params: Params, model: PyTree
    ) -> Sequence[Child]:
        part = only(params, chosen(self.mask, model))
        return [Child(self.inner, state.inner_state, part)]
