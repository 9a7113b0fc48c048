import dataclasses
from typing import Annotated, Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from .._combinators.chain import Chain
from .._transforms.normalize import Normalize
from .._transforms.scale import ScaleByLearningRate
from ..extend import (
    AbstractAnchoredState,
    AbstractOptimizer,
    AbstractWrapper,
    Copy,
    Inner,
    OptState,
    Outcome,
    Params,
    Shared,
    Size,
    Updates,
    WrapperContext,
    WrapperInitContext,
    as_optimizer,
    cast_like,
    each,
    state_of,
    widen,
    zero_count,
)


class SAMState(AbstractAnchoredState):
    """The state of `SAM`.

    Attributes:
        steps_since_sync: How many ascent steps the model is away from `cache`.
        opt_state: The state of `inner`.
        adv_state: The state of `adv_optimizer`.
        cache: The weights before the last ascent began. `None` in opaque mode.
    """

    steps_since_sync: Shared[Int[Array, ""]]
    opt_state: Inner
    adv_state: Annotated[OptState, state_of("adv_optimizer", "ascent")]
    cache: Copy


class SAM(AbstractWrapper[SAMState]):
    r"""Sharpness-aware minimization: step with the gradient from a worse point nearby.

    $$w \leftarrow \text{inner}\left(w, \nabla f\left(w + \rho \frac{g}{\|g\|}\right)
    \right)$$

    By default each call takes one gradient, so any loop works. The first
    `sync_period - 1` calls move the model uphill. On the next call, `inner` steps from
    the weights before the ascent. During the ascent, `eval_params` returns those
    weights. Put weight averaging inside: `SAM(EMA(opt))`.

    In opaque mode one call does both the ascent and the descent, on one batch as in the
    paper. `SAM` then needs the extra argument `value_fn`, which `make_step` passes, or
    `grad_fn(model, i)`. Any loss scaling, check for NaN or clipping outside `SAM` also
    applies to the gradients that `SAM` computes.

    From Foret et al., *Sharpness-Aware Minimization for Efficiently Improving
    Generalization*, arXiv 2010.01412.

    Args:
        inner: An optimizer or an Optax transformation.
        adv_optimizer: The optimizer for the ascent, whose updates are negated. For a
            radius $\rho$ use `Chain(Normalize(), SGD(rho))`, and the default has
            $\rho = 0.05$.
        sync_period: The number of gradients for each step of `inner`.
        reset_state: Whether to reset the state of `adv_optimizer` for each ascent.
        opaque_mode: Whether one call computes all the gradients of a step.
        batch_axis_name: In opaque mode, a mapped axis to average those gradients over.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> ascent = eqopt.Chain(eqopt.Normalize(), eqopt.SGD(1.0))
        >>> opt = eqopt.SAM(eqopt.SGD(0.25), ascent, opaque_mode=True)
        >>> w = jnp.ones(())
        >>> print(eqopt.make_step(jnp.square, opt)(w, opt.init(w))[0])
        0.0
    """

    adv_optimizer: AbstractOptimizer[Any] = eqx.field(
        converter=as_optimizer,
        default=Chain(Normalize(), ScaleByLearningRate(0.05)),
    )
    sync_period: Size = eqx.field(default=2, static=True)
    reset_state: bool = eqx.field(default=True, static=True)
    opaque_mode: bool = eqx.field(default=False, static=True)
    batch_axis_name: str | None = eqx.field(default=None, static=True)

    flattenable: ClassVar[bool] = True
    reads_gradients: ClassVar[bool] = True  # pyright: ignore[reportIncompatibleMethodOverride]
    _judges_loss: ClassVar[bool] = True
    owns_weights: ClassVar[bool] = True

    @property
    def averages(self) -> bool:
        return False

    @property
    def takes_detours(self) -> bool:
        return not self.opaque_mode

    @property
    def evaluates_loss(self) -> bool:
        return self.opaque_mode

    @property
    def changes_gradients(self) -> bool:
        return self.opaque_mode

    def init_state(
        self, inner_state: OptState, context: WrapperInitContext
    ) -> SAMState:
        adv_state = context.init(self.adv_optimizer, context.trained)
        cache = None if self.opaque_mode else context.trained
        return SAMState(zero_count(), inner_state, adv_state, cache)

    def wrap(
        self, grads: Updates, state: SAMState, context: WrapperContext
    ) -> tuple[Outcome, SAMState]:
        free = eqx.filter(context.weights, context.trains)
        mode = self._opaque if self.opaque_mode else self._transparent
        return mode(grads, state, free, context)

    def eval_weights(self, state: SAMState, weights: Params) -> Params | None:
        if self.opaque_mode:
            return None
        is_away = state.steps_since_sync > 0
        return each(lambda c, w: jnp.where(is_away, c, w), state.cache, weights)

    def _climbed(
        self, grads: Updates, adv_state: OptState, free: Params, context: WrapperContext
    ) -> tuple[Params, OptState]:
        """The weights after an ascent step, with `None` where there is no gradient."""
        grads = each(lambda _, grad: grad, free, grads)
        updates, adv_state = context.update(self.adv_optimizer, grads, adv_state, free)
        climbed = each(lambda u, w: cast_like(w - widen(u), w), updates, free)
        return eqx.combine(climbed, each(lambda _, w: w, grads, free)), adv_state

    def _rested(
        self, adv_state: OptState, free: Params, context: WrapperContext
    ) -> OptState:
        if not self.reset_state:
            return adv_state
        return context.restarted(self.adv_optimizer, adv_state, free)

    def _transparent(
        self, grads: Updates, state: SAMState, free: Params, context: WrapperContext
    ) -> tuple[Outcome, SAMState]:
        n = state.steps_since_sync

        def climb() -> tuple[Outcome, SAMState]:
            weights, adv_state = self._climbed(grads, state.adv_state, free, context)
            cache = each(lambda w, c: jnp.where(n == 0, w, c), free, state.cache)
            new = SAMState(n + 1, None, adv_state, cache)
            return context.skip().with_weights(weights), new

        def descend() -> tuple[Outcome, SAMState]:
            # Every leaf goes back, also one that had a gradient only on the way up.
            start = state.cache if self.sync_period > 1 else free
            outcome = context.run(grads, weights=start)
            adv_state = self._rested(state.adv_state, free, context)
            return outcome, SAMState(jnp.zeros_like(n), None, adv_state, state.cache)

        return context.cond(n + 1 >= self.sync_period, descend, climb)

    def _opaque(
        self, grads: Updates, state: SAMState, free: Params, context: WrapperContext
    ) -> tuple[Outcome, SAMState]:
        objective, weights, adv_state = context.objective, free, state.adv_state
        for i in range(self.sync_period - 1):
            climbed, adv_state = self._climbed(grads, adv_state, weights, context)
            weights = eqx.combine(climbed, free)
            there = objective.gradient(climbed, i)
            if self.batch_axis_name is not None:
                there = lax.pmean(there, self.batch_axis_name)
            grads = eqx.combine(there, grads)
        adv_state = self._rested(adv_state, free, context)
        outcome = context.run(grads, objective=objective)
        return outcome, dataclasses.replace(state, adv_state=adv_state)
