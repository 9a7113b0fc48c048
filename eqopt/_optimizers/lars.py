from typing import Any, ClassVar

import equinox as eqx
import jax
from jaxtyping import Array

from .._core.arrays import cast_like, widen, zeros_like
from .._core.call import Call, Step
from .._core.fields import Fraction, NonNegative, resolve_schedules
from .._core.masks import Mask, chosen, mask_field
from .._core.optimizer import AbstractStage
from .._core.state import AbstractCountedState, increment, zero_count
from .._core.tail import Tail
from .._core.trees import leaves
from .._transforms.trust_ratio import trust_ratio
from .._typing import KeyPath, PyTree
from ._formulas import as_step
from .sgd import TraceState, traced


class LARSState(AbstractCountedState):
    """`trace` is the momentum of the updates."""

    trace: PyTree


class LARS(AbstractStage[LARSState]):
    r"""Momentum SGD with each leaf's gradient scaled to the norm of its weight.

    With $d = g + \lambda w$ and the `trust_coefficient` $c$:

    $$m \leftarrow \mu m - \eta \frac{c \|w\|}{\|d\| + \epsilon} d, \qquad
    w \leftarrow w + m$$

    Where a norm is zero, and outside `trust_ratio_mask`, the ratio is 1.

    From You et al., *Large Batch Training of Convolutional Networks*, arXiv 1708.03888.

    Examples:
        >>> import eqopt
        >>> matrices = eqopt.select.matrices
        >>> opt = eqopt.LARS(1.0, 1e-4, matrices, trust_ratio_mask=matrices)
    """

    learning_rate: NonNegative
    weight_decay: NonNegative = 0.0
    weight_decay_mask: Mask = mask_field(True)
    trust_coefficient: NonNegative = 0.001
    eps: NonNegative = 0.0
    trust_ratio_mask: Mask = mask_field(True)
    momentum: Fraction = 0.9
    nesterov: bool = eqx.field(default=False, static=True)

    _descends: ClassVar[bool | None] = True

    @property
    def mask(self) -> Mask:
        return self.weight_decay_mask

    def _trusting(self, model: PyTree) -> frozenset[KeyPath]:
        mask = self.trust_ratio_mask
        return chosen(True if mask is None else mask, model)

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> LARSState:
        # A mask that does not fit fails now.
        Tail.of(self, params, model)
        self._trusting(model)
        return LARSState(jax.tree.map(zeros_like, params), count=zero_count())

    def _apply(
        self, grads: PyTree, state: LARSState, params: PyTree, call: Call
    ) -> tuple[PyTree, LARSState]:
        call.need_params(self)
        rule = resolve_schedules(self, state.count)
        tail, trusting = Tail.during(call, rule, params), self._trusting(call.model)
        weights, traces = leaves(params), leaves(state.trace)

        @eqx.filter_jit
        def run(
            grad: Array, weight: Array, old: Array, decay: Any, trusts: bool
        ) -> tuple[Step, Array]:
            d, weight = grad.astype(old.dtype), widen(weight)
            if decay is not None:
                d = d + decay * weight
            if trusts:
                d = d * trust_ratio(d, weight, 0.0, rule.trust_coefficient, rule.eps)
            update, new = traced(
                -rule.learning_rate * d, TraceState(old), rule.momentum, rule.nesterov
            )
            return as_step(update, rule.learning_rate), cast_like(new.trace, old)

        def step(path: KeyPath, grad: Array) -> Step:
            result, traces[path] = run(
                grad, weights[path], traces[path], tail.decay(path), path in trusting
            )
            return result

        steps = jax.tree.map_with_path(step, grads)
        trace = jax.tree.map_with_path(lambda path, _: traces[path], state.trace)
        state = LARSState(trace, count=increment(state.count), start=state.start)
        return call.emit(steps, params), state
