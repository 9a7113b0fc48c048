from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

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
    ema,
    mask_field,
)


class LionState(AbstractCountedState):
    """`mu` is the average gradient."""

    mu: Sensitive


class AbstractLion(AbstractLeafwise[LionState]):
    b1: eqx.AbstractVar[Any]
    b2: eqx.AbstractVar[Any]

    flattenable: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = False
    reads_age: ClassVar[bool] = False

    def init_leaf(self, param: Array) -> LionState:
        return LionState(jnp.zeros_like(param))

    def _blend(self, grad: Array, state: LionState) -> tuple[Array, LionState]:
        return ema(state.mu, grad, self.b1), LionState(ema(state.mu, grad, self.b2))


class Lion(AbstractLion, AbstractRule[LionState]):
    r"""Step by the sign of the momentum, with half of Adam's state.

    $$u = \operatorname{sign}(\beta_1 m + (1 - \beta_1) g), \qquad
    m \leftarrow \beta_2 m + (1 - \beta_2) g$$

    Use a learning rate 3 to 10 times smaller than for AdamW, and a weight decay that
    much larger.

    From Chen et al., *Symbolic Discovery of Optimization Algorithms*, arXiv 2302.06675.

    Args:
        learning_rate: The learning rate $\eta$, a number or a schedule.
        b1: $\beta_1$, the momentum's share in the blend whose sign is taken.
        b2: $\beta_2$, the decay of the momentum.
        weight_decay: Decoupled weight decay $\lambda$, applied as $-\eta \lambda w$.
        mask: The parameters that get weight decay; by default all.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Lion(0.5)
        >>> w = jnp.zeros(2)
        >>> print(opt.step(jnp.array([3.0, -4.0]), w, opt.init(w))[0])
        [-0.5  0.5]
    """

    learning_rate: NonNegative
    b1: Fraction = 0.9
    b2: Fraction = 0.99
    _: KW_ONLY
    weight_decay: NonNegative = 1e-3
    mask: Mask = mask_field()

    scales_like: ClassVar[str | None] = "adam"

    def direction(
        self, grad: Array, state: LionState, leaf: Leaf
    ) -> tuple[Array, LionState]:
        blend, state = self._blend(grad, state)
        return jnp.sign(blend), state


class ScaleByLion(AbstractLion, AbstractLeafTransform[LionState]):
    r"""The direction of `Lion`, as a stage of a `Chain`.

    Args:
        b1: $\beta_1$, the momentum's share in the blend whose sign is taken.
        b2: $\beta_2$, the decay of the momentum.
        mode: `"hard"` takes the sign of the blended momentum `x`, `"smooth"` takes
            `tanh(smooth_beta * x)`, and `"refined"` takes the sign where `|x| >= 1`.
        smooth_beta: The steepness of the smooth mode.

    Examples:
        >>> import eqopt
        >>> lion = eqopt.Chain(eqopt.ScaleByLion(), eqopt.ScaleByLearningRate(1e-4))
    """

    b1: Fraction = 0.9
    b2: Fraction = 0.99
    _: KW_ONLY
    mode: Literal["hard", "smooth", "refined"] = eqx.field(default="hard", static=True)
    smooth_beta: Positive = 1.0

    def direction(
        self, grad: Array, state: LionState, leaf: Leaf
    ) -> tuple[Array, LionState]:
        blend, state = self._blend(grad, state)
        match self.mode:
            case "hard":
                return jnp.sign(blend), state
            case "smooth":
                return jnp.tanh(self.smooth_beta * blend), state
            case "refined":
                return jnp.where(jnp.abs(blend) < 1, blend, jnp.sign(blend)), state
