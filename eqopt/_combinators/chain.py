import dataclasses
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
from jaxtyping import Array

from .._model.picks import Picks, overlaid
from .._numerics.random import split_key
from .._numerics.trees import leaves, only, quoted
from .._optax.bridge import OptimizerLike, as_optimizer
from .._protocol.call import Call, Want
from .._protocol.frozen import apply_around
from .._protocol.objective import Objective
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.streams import weights_after
from .._protocol.traits import within
from .._protocol.walk import Child, is_rate, rate_stages, walk
from .._typing import KeyPath, Params, PyTree, Updates
from ._streams import (
    AbstractMultiStream,
    pack,
    supplied,
    too_few,
    unpack,
)


class Chain(AbstractMultiStream[tuple[Any, ...]]):
    """Apply transformations and optimizers in order, like `optax.chain`.

    The state is a tuple of the stages' states.

    Usually one pytree of updates passes from stage to stage. With `Reorder`, `Parallel`
    and `Merge`, a chain carries a stack of such pytrees, called streams. Each stage
    takes `n_in` streams from the top of the stack, and pushes `n_out`.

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
    # Kept, since working them out on each use would be exponential in the nesting.
    _streams: tuple[int, int] = eqx.field(static=True, repr=False)

    _joins: ClassVar[str | None] = "sequence"

    def __init__(self, *stages: OptimizerLike):
        self.stages = tuple(map(as_optimizer, stages))
        changes = (stage.n_out - stage.n_in for stage in self.stages)
        growth = list(itertools.accumulate(changes, initial=0))
        pairs = zip(self.stages, growth, strict=False)
        n_in = max([1, *(stage.n_in - grown for stage, grown in pairs)])
        self._streams = n_in, n_in + growth[-1]

    @property
    def n_in(self) -> int:
        return self._streams[0]

    @property
    def n_out(self) -> int:
        return self._streams[1]

    @property
    def gives_step(self) -> bool:
        return bool(self.stages) and self.stages[-1].gives_step

    def _name(self, i: int) -> str:
        return f"Stage {i} of the Chain, {type(self.stages[i]).__name__},"

    def _weights(self, params: Params) -> Iterator[PyTree]:
        """The weights that each stage meets, and then those that are left."""
        stack = unpack(
            params, self.n_in if params is None else supplied(params, self.n_in)
        )
        for i, stage in enumerate(self.stages):
            if len(stack) < stage.n_in:
                raise too_few(self._name(i), stage.n_in, len(stack))
            yield (taken := pack(stack[: stage.n_in]))
            stack[: stage.n_in] = unpack(weights_after(stage, taken), stage.n_out)
        yield pack(stack)

    def _weights_after(self, params: Params) -> PyTree:
        return list(self._weights(params))[-1]

    def _check_outermost(self, params: Params) -> None:
        self._weights_after(params)
        if self.n_out != 1:
            raise ValueError(
                f"{self._name(len(self.stages) - 1)} leaves {self.n_out} streams at the"
                " end, and there must be one. Join them with a `Merge`."
            )

    def _init(
        self, params: Params, model: PyTree, key: Array | None
    ) -> tuple[Any, ...]:
        keys = split_key(key, len(self.stages))
        children = zip(self.stages, self._weights(params), keys, strict=False)
        return tuple(stage._init(weights, model, k) for stage, weights, k in children)

    def _apply(
        self, grads: Updates, state: tuple[Any, ...], params: Params, call: Call
    ) -> tuple[PyTree, tuple[Any, ...]]:
        if call.want is not Want.UPDATES:
            _check_shapes(self._weights_after(params), params)
        return self._through(len(state), grads, state, params, call)

    def _through(
        self, n: int, grads: Updates, state: tuple[Any, ...], params: Params, call: Call
    ) -> tuple[PyTree, tuple[Any, ...]]:
        """Run the first `n` stages."""

        own = call.objective_for(self, only(params, leaves(grads)))

        def objective(i: int) -> Objective:
            """A gradient that stage `i` takes itself meets the stages before it too."""

            def earlier(grads: Updates) -> Updates:
                if any(
                    stage.n_in != 1 or stage.n_out != 1 for stage in self.stages[:i]
                ):
                    raise ValueError(
                        f"{self._name(i)} takes a gradient of its own, which cannot "
                        "follow several streams. Put that stage around the Chain."
                    )
                plain = call.wanting(Want.UPDATES)
                return self._through(i, grads, state, params, plain)[0]

            return own.then(earlier) if i else call.objective

        stack, states, writes_weights = unpack(grads, self.n_in), [], False
        children = self._children(state, params, call.model)
        applying = _applying_rates(children, call.model) if call.rates else {}
        for i, child in enumerate(children[:n]):
            stage, weights = self.stages[i], child.params
            # The last stage finishes the job, so that any `cond` in it has the write.
            writes_weights = i == len(state) - 1 and _are_same(weights, params)
            rates = {p: x for p, x in call.rates.items() if applying.get(p) == i}
            told = dataclasses.replace(call, objective=objective(i), rates=rates)
            results, new = apply_around(
                (child.hidden or {}) if stage.n_in == stage.n_out == 1 else {},
                stage,
                pack(stack[: stage.n_in]),
                child.state,
                weights,
                told if writes_weights else told.wanting(Want.UPDATES),
            )
            if child.hidden and stage.n_in > stage.n_out == 1:
                results = overlaid(
                    child.hidden,
                    params if writes_weights and call.want is Want.WEIGHTS else None,
                    results,
                )
            stack[: stage.n_in] = unpack(results, stage.n_out)
            states.append(new)
        if writes_weights or call.want is Want.UPDATES:
            return pack(stack), tuple(states)
        return call.emit(pack(stack), params), tuple(states)

    def _children(
        self, state: tuple[Any, ...], params: Params, model: PyTree
    ) -> Sequence[Child]:
        children, hidden = [], {}
        for stage, own, weights in zip(
            self.stages, state, self._weights(params), strict=False
        ):
            children.append(Child(stage, own, weights, hidden=hidden or None))
            if len(children) < len(self.stages):
                hidden = _frozen_by(children[-1], model)
        return children


def _frozen_by(child: Child, model: PyTree) -> Picks:
    """The layers and rows that are frozen in or before it, and so for later stages."""
    hidden = dict(child.hidden or {})
    # Only a wrapper that routes, as `Freeze` does, can. Others are spared the walk.
    may_freeze = any(x._wraps and x._joins == "route" for x in within(child.optimizer))
    for visit in walk(child, model) if may_freeze and child.params is not None else ():
        for path, pick in (visit.hidden or {}).items():
            if pick is not True and not visit.is_helper:
                hidden[path] = pick | hidden.get(path, False)
    return hidden


def _applying_rates(children: Sequence[Child], model: PyTree) -> dict[KeyPath, int]:
    """For each leaf, the number of the stage that `rate_stages` would find."""
    found = [
        (is_rate(visit), i, path)
        for i, child in enumerate(children)
        for path, visit in rate_stages(child, model).items()
    ]
    return {path: i for _, i, path in sorted(found, key=lambda x: x[:2])}


def _check_shapes(updates: Updates, params: Params) -> None:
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
