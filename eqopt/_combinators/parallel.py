from collections.abc import Sequence
from typing import Any, ClassVar

from jaxtyping import Array

from .._numerics.random import split_key
from .._optax.bridge import OptimizerLike, as_optimizer
from .._protocol.call import Call
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.streams import weights_after
from .._protocol.walk import Child
from .._typing import Params, PyTree, Updates
from ._streams import AbstractMultiStream, pack, unpack


class Parallel(AbstractMultiStream[tuple[Any, ...]]):
    """Run each branch on its own streams of updates, inside a `Chain`.

    The first branch takes the streams at the top of the chain's stack, and so on.

    Args:
        *branches: Optimizers, transforms or Optax transformations.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Chain(
        ...     eqopt.Reorder((0, 0)),
        ...     eqopt.Parallel(eqopt.SGD(0.25), eqopt.SGD(0.5)),
        ...     eqopt.Merge(jnp.add),
        ... )
        >>> w = jnp.ones(1)
        >>> print(opt.step(w, w, opt.init(w))[0])
        [0.25]
    """

    branches: tuple[AbstractOptimizer[Any], ...]

    _joins: ClassVar[str | None] = "merge"

    def __init__(self, *branches: OptimizerLike):
        self.branches = tuple(map(as_optimizer, branches))

    def __check_init__(self) -> None:
        if not self.branches:
            raise ValueError("Parallel needs at least one branch.")

    @property
    def n_in(self) -> int:
        return sum(branch.n_in for branch in self.branches)

    @property
    def n_out(self) -> int:
        return sum(branch.n_out for branch in self.branches)

    def _deal(self, streams: PyTree) -> list[PyTree]:
        items = iter(self._inputs(streams))
        return [pack([next(items) for _ in range(b.n_in)]) for b in self.branches]

    def _join(self, results: Sequence[PyTree]) -> PyTree:
        pairs = zip(results, self.branches, strict=True)
        return pack([x for result, b in pairs for x in unpack(result, b.n_out)])

    def _weights_after(self, params: Params) -> PyTree:
        pairs = zip(self.branches, self._deal(params), strict=True)
        return self._join([weights_after(branch, weights) for branch, weights in pairs])

    def _init(
        self, params: Params, model: PyTree, key: Array | None
    ) -> tuple[Any, ...]:
        keys = split_key(key, len(self.branches))
        parts = zip(self.branches, self._deal(params), keys, strict=True)
        return tuple(branch._init(weights, model, k) for branch, weights, k in parts)

    def _apply(
        self, grads: Updates, state: tuple[Any, ...], params: Params, call: Call
    ) -> tuple[PyTree, tuple[Any, ...]]:
        parts = zip(
            self.branches, self._deal(grads), state, self._deal(params), strict=True
        )
        results, states = zip(
            *(branch._apply(g, s, w, call) for branch, g, s, w in parts), strict=True
        )
        return self._join(results), states

    def _children(
        self, state: tuple[Any, ...], params: Params, model: PyTree
    ) -> Sequence[Child]:
        names = map(str, range(len(state)))
        return list(map(Child, self.branches, state, self._deal(params), names))
