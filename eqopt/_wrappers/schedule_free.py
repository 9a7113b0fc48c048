import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.arrays import cast_like, widen
from .._core.bridge import as_optimizer
from .._core.call import Call, Step
from .._core.fields import NonNegative, Positive, resolve_schedules
from .._core.numerics import divide
from .._core.optimizer import AbstractOptimizer
from .._core.scalars import scalar
from .._core.state import SUMMARY, AbstractCountedState, increment, zero_count
from .._core.trees import each, unzip
from .._core.walk import Part
from .._typing import PyTree
from ._evaluated import AbstractEvaluated, unfrozen
from ._steps import AbstractStepWrapper


class ScheduleFreeState(AbstractCountedState):
    """The state of `ScheduleFree`.

    Attributes:
        b1: The value with which the model's weights were last interpolated.
        weight_sum: $S$, for each leaf, since groups may have rates of their own.
        max_lr: The largest rate so far, for each leaf.
        z: The iterate that takes the steps.
    """

    b1: Float[Array, ""]
    weight_sum: PyTree = eqx.field(metadata=SUMMARY)
    max_lr: PyTree = eqx.field(metadata=SUMMARY)
    base_optimizer_state: Any
    z: PyTree


class ScheduleFree(
    AbstractStepWrapper[ScheduleFreeState], AbstractEvaluated[ScheduleFreeState]
):
    r"""Average the iterates in place of decaying the learning rate.

    The model holds $y$, where gradients are taken, and `eval_params` gives $x$. With
    `inner`'s step $d$ and the largest learning rate so far, $\hat\eta$:

    $$z \leftarrow z + d, \qquad S \leftarrow S + \hat\eta^p, \qquad
    x \leftarrow x + \frac{\hat\eta^p}{S} (z - x), \qquad
    y = \beta_1 x + (1 - \beta_1) z$$

    From Defazio et al., *The Road Less Scheduled*, arXiv 2405.15682.

    Args:
        inner: An optimizer without momentum. Any warm-up goes in its schedule.
        b1: $\beta_1$, which takes the place of momentum.
        weight_lr_power: $p$.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.ScheduleFree(eqopt.SGD(1.0), b1=0.5), jnp.zeros(())
        >>> state = opt.init(w)
        >>> for _ in range(2):
        ...     w, state = opt.step(jnp.ones(()), w, state)
        >>> print(w, eqopt.eval_params(opt, state, w))
        -1.75 -1.5
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)
    b1: Positive = 0.9
    weight_lr_power: NonNegative = 2.0

    def __check_init__(self) -> None:
        if isinstance(self.b1, int | float) and self.b1 > 1:
            raise ValueError(
                f"ScheduleFree: `b1` must be in (0, 1], but got {self.b1}."
            )

    def _init(
        self, params: PyTree, model: PyTree, key: Array | None
    ) -> ScheduleFreeState:
        inner_state = self.inner._init(params, model, key)
        z = jax.tree.map(widen, unfrozen(self.inner, inner_state, params, model))
        b1 = scalar(resolve_schedules(self, zero_count()).b1, z)
        weight_sum, max_lr = (each(lambda w: scalar(0, w), z) for _ in range(2))
        return ScheduleFreeState(
            b1, weight_sum, max_lr, inner_state, z, count=zero_count()
        )

    def _apply(
        self, grads: PyTree, state: ScheduleFreeState, params: PyTree, call: Call
    ) -> tuple[PyTree, ScheduleFreeState]:
        call.need_params(self)
        rule = resolve_schedules(self, state.count)
        steps, inner_state = self._steps(
            grads, state.base_optimizer_state, params, call
        )

        def advance(y: Array, step: Step, z: Array, total: Array, top: Array) -> Any:
            top = cast_like(jnp.maximum(top, jnp.max(step.learning_rate)), top)
            weight = cast_like(top**rule.weight_lr_power, total)
            kept = 1 - divide(weight, total + weight)
            pull = cast_like(1 - kept * (rule.b1 / state.b1), total)
            d = cast_like(step.update(y), z)
            update = pull * (z - widen(y)) + cast_like(1 - rule.b1 * kept, total) * d
            return update, cast_like(z + d, z), total + weight, top

        stepped = each(lambda w, step: None if step is None else w, params, steps)
        old = state.z, state.weight_sum, state.max_lr
        updates, *new = unzip(each(advance, stepped, steps, *old), stepped, 4)
        z, weight_sum, max_lr = eqx.combine(tuple(new), old)
        return call.emit(updates, params), dataclasses.replace(
            state,
            b1=scalar(rule.b1, state.b1),
            weight_sum=weight_sum,
            max_lr=max_lr,
            base_optimizer_state=inner_state,
            z=z,
            count=increment(state.count),
        )

    def _evaluated(self, state: ScheduleFreeState, params: PyTree) -> PyTree:
        return each(lambda z, y: z + (widen(y) - z) / state.b1, state.z, params)

    def _parts(
        self, state: ScheduleFreeState, params: PyTree, model: PyTree
    ) -> Sequence[Part]:
        return [Part(self.inner, state.base_optimizer_state, params)]
