"""Wrappers that drop the part of a step whose sign disagrees with something."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._core.arrays import widen
from .._core.bridge import as_optimizer
from .._core.call import Call, Step
from .._core.fields import is_zero
from .._core.optimizer import AbstractOptimizer
from .._core.scalars import inner_product
from .._core.trees import each
from .._core.walk import Part
from .._typing import PyTree
from ._steps import AbstractStepWrapper

State = TypeVar("State")


def _agreement(direction: Array, x: Array) -> Array:
    """Has the sign of `direction * x`, also where that product would underflow."""
    return inner_product(jnp.sign(direction), widen(x))


class _AbstractCautious(AbstractStepWrapper[State]):
    @abc.abstractmethod
    def _revise(self, step: Step, grad: Array, weight: Array) -> Step:
        """What becomes of one leaf's step."""

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> State:
        return self.inner._init(params, model, key)

    def _apply(
        self, grads: PyTree, state: State, params: PyTree, call: Call
    ) -> tuple[PyTree, State]:
        def revise(grad: Array, step: Step | None, weight: Array) -> Step | None:
            return None if step is None else self._revise(step, grad, weight)

        steps, state = self._steps(grads, state, params, call)
        return call.emit(each(revise, grads, steps, params), params), state

    def _parts(self, state: State, params: PyTree, model: PyTree) -> Sequence[Part]:
        return [Part(self.inner, state, params)]


class Cautious(_AbstractCautious[Any]):
    r"""Step only where `inner`'s direction agrees with the gradient.

    $$k = [u g > 0], \qquad u \leftarrow \frac{k u}{\max(\text{mean}(k), 10^{-3})}$$

    The mean is over each leaf. Weight decay and stored momentum are not masked. The
    state is `inner`'s.

    From Liang et al., *Cautious Optimizers*, arXiv 2411.16085.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.Cautious(eqopt.AdamW(1e-3))
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)

    flattenable: ClassVar[bool] = False

    def _revise(self, step: Step, grad: Array, weight: Array) -> Step:
        agreement = _agreement(step.direction, grad)
        kept = (agreement > 0).astype(agreement.dtype)
        share = jnp.sum(kept) / max(kept.size, 1)
        scale = 1 / jnp.maximum(share, 1e-3)
        return step._replace(direction=step.direction * kept * scale)


class CautiousWeightDecay(_AbstractCautious[Any]):
    r"""Decay a weight only where `inner`'s direction does not move it away from zero.

    $$w \leftarrow w - \eta (u + \lambda w [u w \ge 0])$$

    $\lambda$ and its mask are `inner`'s, and so is the state.

    From Chen et al., *Cautious Weight Decay*, arXiv 2510.12402.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.CautiousWeightDecay(eqopt.SGD(1.0, weight_decay=0.5))
        >>> w = jnp.array([4.0, -4.0])
        >>> print(opt.step(jnp.ones(2), w, opt.init(w))[0])
        [ 1. -5.]
    """

    inner: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)

    def _revise(self, step: Step, grad: Array, weight: Array) -> Step:
        if is_zero(step.weight_decay):
            return step
        agreement = _agreement(step.direction, weight)
        decays = (agreement >= 0).astype(agreement.dtype)
        return step._replace(weight_decay=step.weight_decay * decays)
