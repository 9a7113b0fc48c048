from dataclasses import KW_ONLY
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._typing import PyTree
from ..extend import (
    AbstractCountedState,
    AbstractLeafTransform,
    AbstractLeafwise,
    AbstractRule,
    Fraction,
    Leaf,
    Mask,
    NonNegative,
    Positive,
    Sensitive,
    Step,
    mask_field,
)
from ._formulas import as_step, componentwise


class RpropState(AbstractCountedState):
    """Each weight's step size, and its last step with the gradient's sign."""

    step_sizes: Sensitive
    prev_updates: PyTree


class AbstractRprop(AbstractLeafwise[RpropState]):
    learning_rate: eqx.AbstractVar[Any]
    eta_minus: eqx.AbstractVar[Any]
    eta_plus: eqx.AbstractVar[Any]
    min_step_size: eqx.AbstractVar[Any]
    max_step_size: eqx.AbstractVar[Any]

    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False
    reads_age: ClassVar[bool] = False

    def __check_init__(self) -> None:
        if callable(self.learning_rate):
            raise ValueError(
                f"{type(self).__name__}: `learning_rate` is only the first step size, "
                "so a schedule would do nothing. Give a number, or schedule "
                "`max_step_size`."
            )

    def init_leaf(self, param: Array) -> RpropState:
        sizes = componentwise(lambda x: jnp.full_like(x, self.learning_rate), param)
        return RpropState(sizes, jnp.zeros_like(param))

    def _advance(self, grad: Array, state: RpropState) -> RpropState:
        sign = jnp.sign(grad)
        agreement = sign * state.prev_updates
        changed = state.step_sizes * jnp.where(
            agreement > 0, self.eta_plus, self.eta_minus
        )
        changed = jnp.clip(changed, self.min_step_size, self.max_step_size)
        sizes = jnp.where(agreement == 0, state.step_sizes, changed)
        return RpropState(sizes, jnp.where(agreement < 0, 0, sign * sizes))


class Rprop(AbstractRprop, AbstractRule[RpropState]):
    r"""Give each weight a step size that grows while its gradient keeps its sign.

    $$s \leftarrow \begin{cases} \eta_+ s & \text{if the sign held} \\
    \eta_- s & \text{if it flipped} \end{cases} \qquad
    w \leftarrow w - s \operatorname{sign}(g)$$

    A flip takes no step, and the step after it leaves $s$ alone. The method is for
    full-batch gradients. Optax applies each step one call later than this does.

    From Riedmiller and Braun, *A Direct Adaptive Method for Faster Backpropagation
    Learning: The RPROP Algorithm*, 1993.

    Args:
        learning_rate: The first step size. After `init` it only scales the weight
            decay.
        eta_minus: $\eta_-$, the factor on a step size after a flip.
        eta_plus: $\eta_+$, the factor while the sign holds.
        min_step_size: The smallest step size.
        max_step_size: The greatest step size.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Rprop(0.5)
        >>> w = jnp.zeros(2)
        >>> print(opt.step(jnp.array([3.0, -4.0]), w, opt.init(w))[0])
        [-0.5  0.5]
    """

    learning_rate: NonNegative
    eta_minus: Fraction = 0.5
    eta_plus: Positive = 1.2
    min_step_size: NonNegative = 1e-6
    max_step_size: NonNegative = 50.0
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    mask: Mask = mask_field()

    def direction(
        self, grad: Array, state: RpropState, leaf: Leaf
    ) -> tuple[Step, RpropState]:
        state, rate = componentwise(self._advance, grad, state), self.learning_rate
        shrink = None if leaf.weight_decay is None else rate * leaf.weight_decay
        return as_step(-state.prev_updates, rate, shrink), state


class ScaleByRprop(AbstractRprop, AbstractLeafTransform[RpropState]):
    r"""The steps of `Rprop`, pointing uphill, as a stage of a `Chain`.

    Args:
        learning_rate: The first step size.
        eta_minus: $\eta_-$, the factor on a step size after a flip.
        eta_plus: $\eta_+$, the factor while the sign holds.
        min_step_size: The smallest step size.
        max_step_size: The greatest step size.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Chain(eqopt.ScaleByRprop(0.01), eqopt.Scale(-1.0))
    """

    learning_rate: NonNegative
    eta_minus: Fraction = 0.5
    eta_plus: Positive = 1.2
    min_step_size: NonNegative = 1e-6
    max_step_size: NonNegative = 50.0

    def direction(
        self, grad: Array, state: RpropState, leaf: Leaf
    ) -> tuple[Array, RpropState]:
        state = componentwise(self._advance, grad, state)
        return state.prev_updates, state
