"""The base of optimizers whose step for one leaf depends on all the others."""

import abc
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.arithmetic import bounded
from .._numerics.arrays import cast_like, working_dtype
from .._numerics.trees import each
from .._protocol.call import Call
from .._protocol.step import is_step
from .._typing import Params, PyTree, Updates
from .context import Context, InitContext
from .hooked import AbstractHooked
from .leaf import Counted


class AbstractTreeRule(AbstractHooked[Counted]):
    r"""The base of an optimizer whose rule needs all parameters at once.

    As for an `AbstractRule`, the library takes the step
    $w \leftarrow w - \eta (u + \lambda w)$, with the fields `learning_rate`,
    `weight_decay` and `mask`. It handles dtypes, schedules and the count.

    Attributes:
        bounds_gradients: By default gradients are clamped to about 1e18 in float32, so
            that their squares are finite. Set it to `False` if the rule squares no
            gradient.
    """

    reads_gradients: ClassVar[bool] = True
    reads_age: ClassVar[bool] = True
    descends: ClassVar[bool | None] = True
    gives_step: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = True

    @abc.abstractmethod
    def init_state(self, context: InitContext) -> Counted:
        """Return the initial state, without its count."""

    @abc.abstractmethod
    def direction(
        self, grads: Updates, state: Counted, context: Context
    ) -> tuple[PyTree, Counted]:
        """Return a direction for each gradient, and the new state.

        For a learning rate of your own, return
        `context.steps(directions, rate, decay)`. Return `None` for a parameter's state
        to keep its previous value. Schedules among the fields of `self` have been
        replaced by their values.
        """

    def _init(self, params: Params, model: PyTree, key: Array | None) -> Counted:
        rule = self._before_init(model)
        state = rule.init_state(InitContext(rule, params, model, key))
        return self._first_state(state, key)

    def _apply(
        self, grads: Updates, state: Counted, params: Params, call: Call
    ) -> tuple[PyTree, Counted]:
        def prepare(grad: Array, weight: Array) -> Array:
            grad = jnp.asarray(grad, working_dtype(weight))
            return bounded(grad) if self.bounds_gradients else grad

        rule, state = self._at_step(state), self._started(state, params, call.model)
        context = Context(rule, params, call.model, grads, state, call)
        steps, new = rule.direction(each(prepare, grads, params), state, context)
        if not all(map(is_step, jax.tree.leaves(steps, is_step))):
            rate, decay = (
                rule._optional_field("learning_rate", 1),
                rule._optional_field("weight_decay"),
            )
            steps = context.steps(steps, rate, decay)
        new = each(
            cast_like, self._next_state(new, state, context._still(grads)), state
        )
        return call.emit(call.multiplied(steps), params), eqx.combine(new, state)
