from collections.abc import Sequence
from typing import Any

import equinox as eqx
from jaxtyping import Array, PyTree

from .._core.bridge import as_optimizer
from .._core.call import Call
from .._core.numerics import divide
from .._core.optimizer import AbstractOptimizer, AbstractSingleStream
from .._core.plan import Part
from .._core.wrapper import check_single_stream
from ..tree._norm import norm
from .chain import Chain
from .merge import Merge
from .parallel import Parallel
from .reorder import Reorder


def _rescale(direction: Array, magnitude: Array) -> Array:
    return divide(direction, norm(direction)) * norm(magnitude)


class Graft(AbstractSingleStream[tuple[Any, Any]]):
    r"""Step where one optimizer points, as far as another would go.

    For each leaf, with updates $d$ and $m$, the update is $d \|m\| / \|d\|$, or zero if
    $d$ is. The state is the pair of theirs. From Agarwal et al., *Disentangling
    Adaptive Gradient Methods from Learning Rates*, arXiv 2002.11803.

    Args:
        direction: Gives $d$.
        magnitude: Gives $m$.

    Example:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.Graft(eqopt.Adam(1.0), eqopt.SGD(0.25)), jnp.array([8.0])
        >>> print(opt.step(w, w, opt.init(w))[0])
        [6.]
    """

    direction: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)
    magnitude: AbstractOptimizer[Any] = eqx.field(converter=as_optimizer)

    def __check_init__(self) -> None:
        check_single_stream(self, self.direction)
        check_single_stream(self, self.magnitude)
        self._streams()

    def _streams(self) -> Chain:
        both = Parallel(self.direction, self.magnitude)
        return Chain(Reorder((0, 0)), both, Merge(_rescale))

    def _init(
        self, params: PyTree, model: PyTree, key: Array | None
    ) -> tuple[Any, Any]:
        return self._streams()._init(params, model, key)[1]

    def _apply(
        self, grads: PyTree, state: tuple[Any, Any], params: PyTree, call: Call
    ) -> tuple[PyTree, tuple[Any, Any]]:
        results, states = self._streams()._apply(grads, ((), state, ()), params, call)
        return results, states[1]

    def _parts(
        self, state: tuple[Any, Any], params: PyTree, model: PyTree
    ) -> Sequence[Part]:
        return [
            Part(self.direction, state[0], params, "direction"),
            Part(self.magnitude, state[1], params, "magnitude"),
        ]
