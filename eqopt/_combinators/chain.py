import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jaxtyping import Array

from .._core.bridge import OptimizerLike, as_optimizer
from .._core.call import Call, Want, split_key
from .._core.optimizer import AbstractOptimizer
from .._core.trees import leaves, quoted
from .._core.walk import Part
from .._typing import PyTree
from ._streams import (
    AbstractMultiStream,
    check_not_owners,
    pack,
    supplied,
    too_few,
    unpack,
)


class Chain(AbstractMultiStream[tuple[Any, ...]]):
    """Run stages one after another. The state is a tuple of theirs.

    A chain carries a stack of update trees, which usually holds one. Each stage takes
    `n_in` of them from the top, and pushes `n_out`.

    Args:
        *stages: Optimizers, transforms or Optax transformations.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Chain(eqopt.ClipByGlobalNorm(5.0), eqopt.SGD(1.0))
        >>> w = jnp.array([6.0, 8.0])
        >>> print(opt.step(w, w, opt.init(w))[0])
        [3. 4.]
    """

    stages: tuple[AbstractOptimizer[Any], ...]

    def __init__(self, *stages: OptimizerLike):
        self.stages = tuple(map(as_optimizer, stages))

    def __check_init__(self) -> None:
        check_not_owners(self.stages[:-1], "Make {} the last stage, or wrap the Chain.")

    @property
    def n_in(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        pairs = zip(self.stages, self._growth(), strict=False)
        return max([1, *(stage.n_in - grown for stage, grown in pairs)])

    @property
    def n_out(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.n_in + self._growth()[-1]

    def _growth(self) -> list[int]:
        """By how much the stack has grown before each stage, and at the end."""
        changes = (stage.n_out - stage.n_in for stage in self.stages)
        return list(itertools.accumulate(changes, initial=0))

    def _name(self, i: int) -> str:
        return f"Stage {i} of the Chain, {type(self.stages[i]).__name__},"

    def _weights(self, params: PyTree) -> Iterator[PyTree]:
        """The weights that each stage meets, and then those that are left."""
        stack = unpack(
            params, self.n_in if params is None else supplied(params, self.n_in)
        )
        for i, stage in enumerate(self.stages):
            if len(stack) < stage.n_in:
                raise too_few(self._name(i), stage.n_in, len(stack))
            yield (taken := pack(stack[: stage.n_in]))
            stack[: stage.n_in] = unpack(stage._carry(taken), stage.n_out)
        yield pack(stack)

    def _carry(self, params: PyTree) -> PyTree:
        return list(self._weights(params))[-1]

    def _check_streams(self, params: PyTree) -> None:
        self._carry(params)
        if self.n_out != 1:
            raise ValueError(
                f"{self._name(len(self.stages) - 1)} leaves {self.n_out} streams at the"
                " end, and there must be one. Join them with a `Merge`."
            )

    def _init(
        self, params: PyTree, model: PyTree, key: Array | None
    ) -> tuple[Any, ...]:
        keys = split_key(key, len(self.stages))
        parts = zip(self.stages, self._weights(params), keys, strict=False)
        return tuple(stage._init(weights, model, k) for stage, weights, k in parts)

    def _apply(
        self, grads: PyTree, state: tuple[Any, ...], params: PyTree, call: Call
    ) -> tuple[PyTree, tuple[Any, ...]]:
        if call.want is not Want.UPDATES:
            _check_shapes(self._carry(params), params)
        stack, states, is_done = unpack(grads, self.n_in), [], False
        for stage, old, weights, _ in self._parts(state, params, call.model):
            assert stage is not None
            # The last stage finishes the job, so that any `cond` in it has the write.
            is_done = len(states) == len(state) - 1 and _are_same(weights, params)
            results, new = stage._apply(
                pack(stack[: stage.n_in]),
                old,
                weights,
                call if is_done else call.wanting(Want.UPDATES),
            )
            stack[: stage.n_in] = unpack(results, stage.n_out)
            states.append(new)
        if is_done or call.want is Want.UPDATES:
            return pack(stack), tuple(states)
        return call.emit(pack(stack), params), tuple(states)

    def _parts(
        self, state: tuple[Any, ...], params: PyTree, model: PyTree
    ) -> Sequence[Part]:
        return list(map(Part, self.stages, state, self._weights(params)))


def _check_shapes(updates: PyTree, params: PyTree) -> None:
    shapes = {path: x.shape for path, x in leaves(updates).items()}
    for path, weight in leaves(params).items():
        if shapes.get(path) != weight.shape:
            raise ValueError(
                f"The Chain's update for {quoted(path)} has shape {shapes.get(path)}, "
                f"and the weight {weight.shape}. End it with a `Merge` that restores "
                "the shape, or call `update`."
            )


def _are_same(x: PyTree, y: PyTree) -> bool:
    (xs, x_structure), (ys, y_structure) = jax.tree.flatten(x), jax.tree.flatten(y)
    return x_structure == y_structure and all(map(operator.is_, xs, ys))
