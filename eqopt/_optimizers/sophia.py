from typing import Annotated, Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.random import draw, key_data
from .._numerics.scalars import saturated
from .._transforms.clip import clipped
from .._typing import PyTree
from ..control import maybe_do
from ..extend import (
    AbstractCountedState,
    AbstractOptimizer,
    AbstractState,
    AbstractTransform,
    AbstractTreeRule,
    Context,
    Decay,
    InitContext,
    Mask,
    NonNegative,
    OptState,
    Params,
    Positive,
    Random,
    Size,
    Updates,
    as_optimizer,
    cast_like,
    debias,
    divide,
    each,
    ema,
    mask_field,
    real_zeros_like,
    state_of,
    zeros_like,
)


class HutchinsonState(AbstractState):
    """`key` is the data of the next estimate's key."""

    key: Random


class Hutchinson(AbstractTransform[HutchinsonState]):
    """An unbiased estimate of the Hessian's diagonal: `z * (H @ z)`, for signs `z`."""

    flattenable: ClassVar[bool] = True

    def init_state(self, context: InitContext) -> HutchinsonState:
        return HutchinsonState(key_data(0 if context.key is None else context.key))

    def transform(
        self, grads: Updates, state: HutchinsonState, context: Context
    ) -> tuple[Updates, HutchinsonState]:
        def sign(key: Array, weight: Array) -> Array:
            signs = jax.random.rademacher(key, weight.shape, jnp.float32)
            return signs.astype(weight.dtype)

        weights = context.weights
        signs, key = draw(sign, state.key, weights)
        _, product = jax.jvp(jax.grad(context.extra["obj_fn"]), (weights,), (signs,))
        return jax.tree.map(jnp.multiply, product, signs), HutchinsonState(key)


class SophiaState(AbstractCountedState):
    """The averages of the gradient, `mu`, and of the Hessian's diagonal, `nu`."""

    mu: PyTree
    nu: PyTree
    hessian_fn_state: Annotated[OptState, state_of("hessian_diagonal_fn", "hessian")]


class Sophia(AbstractTreeRule[SophiaState]):
    r"""Divide the average gradient by the Hessian's diagonal $h$, and clip the result.

    $$u = \text{clip}\left(\frac{m / (1 - \beta_1^t)}{\max(\gamma h, \epsilon)},
    \rho\right)$$

    It needs the loss as a function of the model: the extra argument `obj_fn`, or else
    `value_fn`, which `make_step` passes.

    From Liu et al., *Sophia: A Scalable Stochastic Second-order Optimizer for Language
    Model Pre-training*, arXiv 2305.14342. This is Optax's variant. The authors' code
    estimates $h$ from labels that the model samples, and does not debias $m$.

    Args:
        learning_rate: The learning rate.
        b1: The decay of $m$.
        b2: The decay of $h$.
        eps: A small $\epsilon$ that prevents division by zero.
        weight_decay: Decoupled weight decay.
        weight_decay_mask: The parameters that get weight decay; by default all.
        gamma: The factor $\gamma$ on the Hessian's diagonal.
        clip_threshold: The limit $\rho$ on each element, or `None` not to clip.
        update_interval: The number of steps from one estimate of $h$ to the next.
        hessian_diagonal_fn: A transformation whose updates are that estimate. By
            default it is Hutchinson's, which draws from the `key` given to `init`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Sophia(0.5, weight_decay=0.0)
        >>> w = jnp.array(2.0)
        >>> print(eqopt.make_step(jnp.square, opt)(w, opt.init(w))[0])
        1.5
    """

    learning_rate: NonNegative
    b1: Decay = 0.965
    b2: Decay = 0.99
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 1e-4
    weight_decay_mask: Mask = mask_field()
    gamma: NonNegative = 0.01
    clip_threshold: Positive | None = 1.0
    update_interval: Size = 10
    hessian_diagonal_fn: AbstractOptimizer[Any] = eqx.field(
        converter=as_optimizer, default=Hutchinson()
    )

    flattenable: ClassVar[bool] = True
    evaluates_loss: ClassVar[bool] = True

    @property
    def mask(self) -> Any:
        return self.weight_decay_mask

    def init_state(self, context: InitContext) -> SophiaState:
        weights = context.weights
        return SophiaState(
            jax.tree.map(zeros_like, weights),
            jax.tree.map(real_zeros_like, weights),
            context.init(self.hessian_diagonal_fn),
        )

    def direction(
        self, grads: Updates, state: SophiaState, context: Context
    ) -> tuple[PyTree, SophiaState]:
        def direction(m: Array, h: Array, t: Array) -> Array:
            u = divide(debias(m, self.b1, t), jnp.maximum(self.gamma * h, self.eps))
            return u if self.clip_threshold is None else clipped(u, self.clip_threshold)

        def blend(_: Array, h: Array, estimate: Array) -> Array:
            return cast_like(ema(h, saturated(estimate.real), self.b2), h)

        def refresh(carry: tuple[PyTree, Any]) -> tuple[PyTree, Any]:
            nu, fn_state = carry
            estimate, fn_state = context.update(
                self.hessian_diagonal_fn, grads, fn_state, weights, obj_fn=loss
            )
            return eqx.combine(each(blend, grads, nu, estimate), nu), fn_state

        def loss(weights: Params) -> Array:
            return objective(
                weights, "obj_fn" if objective.has("obj_fn") else "value_fn"
            )

        objective, weights = context.objective, context.weights
        mu = each(lambda g, m: ema(m, g, self.b1), grads, state.mu)
        directions = each(direction, mu, state.nu, context.ages)
        nu, fn_state = maybe_do(
            state.count % self.update_interval == 0,
            refresh,
            (state.nu, state.hessian_fn_state),
        )
        steps = context.steps(directions, self.learning_rate, self.weight_decay)
        return steps, SophiaState(mu, nu, fn_state)
