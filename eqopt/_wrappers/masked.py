from typing import ClassVar

import equinox as eqx

from .._model.masks import AbstractSelector, as_mask, chosen
from .._numerics.trees import only, without
from .._protocol.state import AbstractState
from .._protocol.step import merge
from .._protocol.walk import Child
from .._typing import OptState, Params, PyTree, Updates
from ..extend import AbstractWrapper, Outcome, WrapperContext, WrapperInitContext


class MaskedState(AbstractState):
    """The state of `Masked`, with `None` for the parameters outside the mask."""

    inner_state: OptState


class Masked(AbstractWrapper[MaskedState]):
    """Run `inner` on the selected parameters, and pass other gradients on unchanged.

    Use it around a gradient transformation in a `Chain`. It does not freeze the other
    parameters: for that, use `Freeze`.

    Args:
        inner: An optimizer or an Optax transformation.
        mask: The parameters that `inner` gets: a selector, a pytree of bools, or a
            function from the parameters to such a pytree.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> double = eqopt.Masked(eqopt.Scale(2.0), {"a": True, "b": False})
        >>> opt = eqopt.Chain(double, eqopt.SGD(0.25))
        >>> w = {"a": jnp.ones(()), "b": jnp.ones(())}
        >>> w, _ = opt.step(w, w, opt.init(w))
        >>> print(w["a"], w["b"])
        0.5 0.75
    """

    mask: AbstractSelector = eqx.field(converter=as_mask, static=True)

    flattenable: ClassVar[bool] = True
    passes_gradients: ClassVar[bool] = True
    _joins: ClassVar[str | None] = "route"

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> MaskedState:
        return MaskedState(inner_state)

    def wrap(
        self, grads: Updates, state: MaskedState, context: WrapperContext
    ) -> tuple[Outcome, MaskedState]:
        paths = chosen(self.mask, context._model)
        passed = context.skip().with_steps(without(grads, paths))._finished()
        outcome = context.run(only(grads, paths))
        return outcome._revised(lambda results: merge(results, passed)), state

    def _child(self, inner_state: OptState, params: Params, model: PyTree) -> Child:
        return Child(self.inner, inner_state, only(params, chosen(self.mask, model)))
