import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from .._bases.wrapper import check_single_stream
from .._combinators.chain import Chain
from .._core.arrays import cast_like, widen
from .._core.bridge import as_optimizer
from .._core.call import Call, Want, split_key, written
from .._core.fields import Size
from .._core.objective import objective
from .._core.optimizer import AbstractOptimizer
from .._core.state import AbstractState, zero_count
from .._core.trees import each, leaves, only
from .._core.walk import Part
from .._transforms.normalize import Normalize
from .._transforms.scale import ScaleByLearningRate
from .._typing import PyTree
from ..control import maybe_static_cond
from ._evaluated import AbstractEvaluated, restarted, unfrozen


class SAMState(AbstractState):
    """The state of `SAM`.

    Attributes:
        steps_since_sync: How many ascent steps the model is away from `cache`.
        opt_state: `inner`'s.
        adv_state: `adv_optimizer`'s.
        cache: The weights before the last ascent began. `None` in opaque mode.
    """

    steps_since_sync: Int[Array, ""]
    opt_state: Any
    adv_state: Any
    cache: PyTree


class SAM(AbstractEvaluated[SAMState]):
    r"""Sharpness-aware minimization: step with the gradient from a worse point nearby.

    $$w \leftarrow \text{inner}\left(w, \nabla f\left(w + \rho \frac{g}{\|g\|}\right)
    \right)$$

    By default each call takes one gradient, so any loop works. The model climbs for
    `sync_period - 1` calls, and on the next `inner` steps from where it started, which
    is what `eval_params` gives meanwhile. The same leaves must have gradients on all
    these calls.

    In opaque mode one call does it all, on one batch as in the paper. It then needs the
    extra argument `value_fn`, which `make_step` passes, or `grad_fn(model, i)`.

    From Foret et al., *Sharpness-Aware Minimization for Efficiently Improving
    Generalization*, arXiv 2010.01412.

    Args:
        inner: An optimizer or an Optax transformation.
        adv_optimizer: Its updates, negated, are the ascent. For a radius $\rho$ it is
            `Chain(Normalize(), SGD(rho))`, and the default has $\rho = 0.05$.
        sync_period: The number of gradients for each step of `inner`.
        reset_state: Whether `adv_optimizer` starts each ascent afresh.
        opaque_mode: Whether one call takes all the gradients.
        batch_axis_name: In opaque mode, a mapped axis to average them over.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> ascent = eqopt.Chain(eqopt.Normalize(), eqopt.SGD(1.0))
        >>> opt, w = eqopt.SAM(eqopt.SGD(0.25), ascent, opaque_mode=True), jnp.ones(())
        >>> print(eqopt.make_step(jnp.square, opt)(w, opt.init(w))[0])
        0.0
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)
    adv_optimizer: AbstractOptimizer[Any] = eqx.field(
        default=Chain(Normalize(), ScaleByLearningRate(0.05)), converter=as_optimizer
    )
    sync_period: Size = eqx.field(default=2, static=True)
    reset_state: bool = eqx.field(default=True, static=True)
    opaque_mode: bool = eqx.field(default=False, static=True)
    batch_axis_name: str | None = eqx.field(default=None, static=True)

    _averages: ClassVar[bool] = False

    def __check_init__(self) -> None:
        check_single_stream(self, self.adv_optimizer)

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> SAMState:
        inner_key, adv_key = split_key(key, 2)
        opt_state = self.inner._init(params, model, inner_key)
        free = unfrozen(self.inner, opt_state, params, model)
        adv_state = self.adv_optimizer._init(free, model, adv_key)
        cache = None if self.opaque_mode else jax.tree.map(widen, free)
        return SAMState(zero_count(), opt_state, adv_state, cache)

    def _apply(
        self, grads: PyTree, state: SAMState, params: PyTree, call: Call
    ) -> tuple[PyTree, SAMState]:
        call.need_params(self)
        free = unfrozen(self.inner, state.opt_state, params, call.model)
        mode = self._opaque if self.opaque_mode else self._transparent
        return mode(grads, state, params, free, call)

    def _climbed(
        self, grads: PyTree, adv_state: Any, free: PyTree, call: Call
    ) -> tuple[PyTree, Any]:
        """The weights after an ascent step, with holes where they have no gradient."""
        grads = only(grads, leaves(free))
        updates, adv_state = self.adv_optimizer._apply(
            grads, adv_state, free, call.wanting(Want.UPDATES)
        )
        climbed = each(lambda u, w: written(-u, w), updates, free)
        return eqx.combine(climbed, only(free, leaves(grads))), adv_state

    def _rested(self, adv_state: Any, free: PyTree, call: Call) -> Any:
        if not self.reset_state:
            return adv_state
        return restarted(self.adv_optimizer, adv_state, free, call.model)

    def _transparent(
        self, grads: PyTree, state: SAMState, params: PyTree, free: PyTree, call: Call
    ) -> tuple[PyTree, SAMState]:
        n, here = state.steps_since_sync, only(free, leaves(grads))

        def climb(_: None) -> tuple[PyTree, SAMState]:
            weights, adv_state = self._climbed(grads, state.adv_state, free, call)
            cache = each(
                lambda w, c: cast_like(jnp.where(n == 0, w, c), c), here, state.cache
            )
            cache = eqx.combine(cache, state.cache)
            new = SAMState(n + 1, state.opt_state, adv_state, cache)
            return call.emit_weights(weights, params), new

        def descend(_: None) -> tuple[PyTree, SAMState]:
            start = each(lambda w, c: cast_like(c, w), here, state.cache)
            start = eqx.combine(start, params) if self.sync_period > 1 else params
            weights, opt_state = self.inner._apply(
                grads, state.opt_state, start, call.wanting(Want.WEIGHTS)
            )
            weights = only(eqx.combine(weights, start), leaves(here))
            adv_state = self._rested(state.adv_state, free, call)
            new = SAMState(jnp.zeros_like(n), opt_state, adv_state, state.cache)
            return call.emit_weights(weights, params), new

        return maybe_static_cond(n + 1 >= self.sync_period, descend, climb, None)

    def _gradient_fn(self, free: PyTree, call: Call) -> Callable[[PyTree, int], PyTree]:
        if call.extra.get("grad_fn") is not None:
            return call.extra_for(free)["grad_fn"]
        gradient = jax.grad(objective(call, self, free))
        return lambda weights, _: jax.tree.map(jnp.conj, gradient(weights))

    def _opaque(
        self, grads: PyTree, state: SAMState, params: PyTree, free: PyTree, call: Call
    ) -> tuple[PyTree, SAMState]:
        gradient_fn = self._gradient_fn(free, call)
        weights, adv_state = free, state.adv_state
        for i in range(self.sync_period - 1):
            climbed, adv_state = self._climbed(grads, adv_state, weights, call)
            weights = eqx.combine(climbed, free)
            there = only(gradient_fn(weights, i), leaves(climbed))
            if self.batch_axis_name is not None:
                there = lax.pmean(there, self.batch_axis_name)
            grads = eqx.combine(there, grads)
        results, opt_state = self.inner._apply(grads, state.opt_state, params, call)
        adv_state = self._rested(adv_state, free, call)
        return results, dataclasses.replace(
            state, opt_state=opt_state, adv_state=adv_state
        )

    def _evaluated(self, state: SAMState, params: PyTree) -> PyTree:
        if self.opaque_mode:
            return jax.tree.map(lambda _: None, params)
        is_away = state.steps_since_sync > 0
        return each(lambda c, w: jnp.where(is_away, c, w), state.cache, params)

    def _parts(self, state: SAMState, params: PyTree, model: PyTree) -> Sequence[Part]:
        free = unfrozen(self.inner, state.opt_state, params, model)
        return [
            Part(self.adv_optimizer, state.adv_state, free, "ascent"),
            Part(self.inner, state.opt_state, params),
        ]
