from typing import ClassVar

import jax
from jaxtyping import Array

from .._core.arrays import widen, working_dtype
from .._core.call import Call
from .._core.fields import NonNegative, resolve_schedules
from .._core.masks import Mask, mask_field
from .._core.optimizer import AbstractStage
from .._core.state import CountState, increment, zero_count
from .._core.tail import decaying
from .._core.trees import leaves
from .._typing import KeyPath, PyTree


class AddDecayedWeights(AbstractStage[CountState]):
    r"""Add $\lambda w$ to the updates.

    Before an optimizer this is an L2 penalty. Between a direction and a learning rate
    it is decoupled weight decay.

    Args:
        weight_decay: $\lambda$.
        mask: The leaves that decay; by default, all.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.AddDecayedWeights(0.5), jnp.ones(2)
        >>> print(opt.update(jnp.zeros(2), opt.init(w), w)[0])
        [0.5 0.5]
    """

    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    flattenable: ClassVar[bool] = True

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> CountState:
        decaying(self, params, model)  # a mask that does not fit fails now
        return CountState(count=zero_count())

    def _apply(
        self, grads: PyTree, state: CountState, params: PyTree, call: Call
    ) -> tuple[PyTree, CountState]:
        stage, weights = resolve_schedules(self, state.count), leaves(params)
        paths = decaying(stage, params, call.model)

        def add(path: KeyPath, grad: Array) -> Array:
            if path not in paths:
                return grad
            call.need_params(self)
            weight = weights[path]
            total = widen(grad) + stage.weight_decay * widen(weight)
            return total.astype(working_dtype(weight))

        updates = jax.tree.map_with_path(add, grads)
        return call.emit(updates, params), CountState(count=increment(state.count))
