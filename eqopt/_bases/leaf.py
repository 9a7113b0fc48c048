"""Algorithms that state a rule for one leaf, and the code that runs it on a tree."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int

from .._core.arrays import cast_like, place_with, widen, working_dtype
from .._core.call import Call, Step
from .._core.fields import resolve_schedules
from .._core.numerics import bounded
from .._core.optimizer import AbstractStage
from .._core.state import AbstractCountedState, increment, zero_count
from .._core.tail import Tail
from .._core.trees import dotted, is_none
from .._typing import KeyPath, PyTree
from ..control import in_jit

Counted = TypeVar("Counted", bound=AbstractCountedState)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """What a rule may know about the leaf that it is working on.

    Attributes:
        t: The number of this step, from 1, as a float. Use it to correct bias: a leaf
            that joined a run late counts from when it joined.
        index: The leaf's position in the tree, for drawing random numbers.
        weight_decay: This leaf's decay after the mask, or `None` if it has none.
    """

    t: Float[Array, ""]
    index: Int[Array, ""]
    weight_decay: Any
    _param: Callable[[], Array]

    @property
    def param(self) -> Inexact[Array, "..."]:
        """The weight. Reading it makes `params` a required argument of `update`."""
        return self._param()


def _slots(cls: type[AbstractCountedState]) -> list[str]:
    names = (f.name for f in dataclasses.fields(cls) if not f.metadata.get("shared"))
    return [name for name in names if name not in ("count", "start")]


def scatter(state: Counted, structure: Any) -> list[Counted]:
    """One state for each leaf or hole of `structure`, from a state of trees."""
    cls = type(state)
    rows = {name: structure.flatten_up_to(getattr(state, name)) for name in _slots(cls)}
    return [
        cls(**{name: row[i] for name, row in rows.items()})
        for i in range(structure.num_leaves)
    ]


def gather(
    cls: type[Counted], states: list[Counted | None], structure: Any, **shared: Any
) -> Counted:
    """The inverse of `scatter`."""

    def tree(name: str) -> PyTree:
        return structure.unflatten(s if s is None else getattr(s, name) for s in states)

    return cls(**{name: tree(name) for name in _slots(cls)}, **shared)


def age(state: AbstractCountedState, path: KeyPath) -> Int[Array, ""]:
    """How often the stage has run since the leaf at `path` joined it."""
    start = state.start.get(dotted(path)) if state.start else None
    return state.count if start is None else state.count - start


class AbstractLeafwise(AbstractStage[Counted]):
    """An algorithm that treats each leaf alone."""

    # Whether gradients are clamped to where their squares are finite.
    bounds_gradients: ClassVar[bool] = True

    @abc.abstractmethod
    def init_leaf(self, param: Inexact[Array, "..."]) -> Counted:
        """The state of one leaf. A 16-bit weight arrives as float32."""

    @abc.abstractmethod
    def direction(
        self, grad: Inexact[Array, "..."], state: Counted, leaf: Leaf
    ) -> tuple[Inexact[Array, "..."] | Step, Counted]:
        """One leaf's direction, which points uphill as `grad` does, and its next state.

        Schedules among the fields of `self` have been replaced by their values.
        """

    def _init_leaves(self, params: PyTree) -> Counted:
        rule = resolve_schedules(self, zero_count())

        def init(weight: Array) -> Counted:
            weight = widen(weight)
            return jax.tree.map(lambda x: place_with(x, weight), rule.init_leaf(weight))

        weights, structure = jax.tree.flatten(params, is_leaf=is_none)
        # While tracing, this traces `init` once for each shape and not for each leaf.
        run = jax.jit(init) if in_jit() else init
        states = [None if weight is None else run(weight) for weight in weights]
        sample = next(filter(None, states), None) or init(jnp.zeros(()))
        return gather(type(sample), states, structure, count=zero_count())

    def _apply_leaves(
        self,
        grads: PyTree,
        state: Counted,
        params: PyTree,
        call: Call,
        tail: Tail | None,
    ) -> tuple[PyTree, Counted]:
        """Run the rule, whose schedules are evaluated, on each leaf with a gradient."""

        # Compiled, so that it is traced once for each shape and not for each leaf.
        @eqx.filter_jit
        def run(
            grad: Array,
            old: Counted,
            weight: Array,
            t: Array,
            index: Any,
            decay: Any,
        ) -> tuple[Array | Step, Counted]:
            def param() -> Array:
                call.need_params(self)
                return widen(weight)

            grad = grad.astype(working_dtype(weight))
            t = t.astype(jnp.finfo(grad.dtype).dtype)
            result, new = self.direction(
                bounded(grad) if self.bounds_gradients else grad,
                dataclasses.replace(old, count=state.count),
                Leaf(t, index, decay, param),
            )
            if tail is not None and not isinstance(result, Step):
                result = Step(result, tail.learning_rate, decay)
            new = dataclasses.replace(new, count=None)
            return call.finish(result, weight), jax.tree.map(cast_like, new, old)

        pairs, structure = jax.tree.flatten_with_path(grads, is_leaf=is_none)
        weights, states = structure.flatten_up_to(params), scatter(state, structure)
        results: list[Any] = [None] * len(pairs)
        common = state.count + 1.0
        for i, (path, grad) in enumerate(pairs):
            if grad is not None:
                t = age(state, path) + 1.0 if state.start else common
                decay = None if tail is None else tail.decay(path)
                results[i], states[i] = run(
                    grad, states[i], weights[i], t, np.int32(i), decay
                )
        shared = dict(count=increment(state.count), start=state.start)
        state = gather(type(state), [*states], structure, **shared)
        return structure.unflatten(results), state


class AbstractScaling(AbstractLeafwise[Counted]):
    """A rule as a stage of a `Chain`: it gives its direction, with no tail."""

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> Counted:
        return self._init_leaves(params)

    def _apply(
        self, grads: PyTree, state: Counted, params: PyTree, call: Call
    ) -> tuple[PyTree, Counted]:
        return resolve_schedules(self, state.count)._apply_leaves(
            grads, state, params, call, None
        )


class AbstractRule(AbstractLeafwise[Counted]):
    r"""The base of an optimizer that states its rule for one leaf.

    The rule gives a direction $u$, and the library takes the step
    $w \leftarrow w - \eta (u + \lambda w)$. It also handles trees, missing gradients,
    dtypes, schedules and sharding.

    Attributes:
        learning_rate: $\eta$.
        weight_decay: $\lambda$.
        mask: The leaves that decay, or `None` for all.
        flattenable: Set it to `True` if the rule is elementwise, to allow `Flatten`.
        bounds_gradients: By default gradients are clamped to about 1e18 in float32, so
            that their squares are finite. Set it to `False` if the rule takes none.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> from jaxtyping import PyTree
        >>> class SignState(eqopt.AbstractCountedState):
        ...     mu: PyTree
        >>> class Sign(eqopt.AbstractRule[SignState]):
        ...     learning_rate: eqopt.NonNegative
        ...     b1: eqopt.Decay = 0.9
        ...     weight_decay: eqopt.NonNegative = 0.0
        ...     mask: object = None
        ...
        ...     def init_leaf(self, param):
        ...         return SignState(jnp.zeros_like(param))
        ...
        ...     def direction(self, grad, state, leaf):
        ...         mu = self.b1 * state.mu + (1 - self.b1) * grad
        ...         return jnp.sign(mu), SignState(mu)
        >>> opt, w = Sign(0.5), jnp.zeros(2)
        >>> print(opt.step(jnp.array([3.0, -4.0]), w, opt.init(w))[0])
        [-0.5  0.5]
    """

    learning_rate: eqx.AbstractVar[Any]
    weight_decay: eqx.AbstractVar[Any]
    mask: eqx.AbstractVar[Any]

    _descends: ClassVar[bool | None] = True

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> Counted:
        Tail.of(self, params, model)  # a mask that does not fit fails now
        return self._init_leaves(params)

    def _apply(
        self, grads: PyTree, state: Counted, params: PyTree, call: Call
    ) -> tuple[PyTree, Counted]:
        rule = resolve_schedules(self, state.count)
        tail = Tail.during(call, rule, params)
        return rule._apply_leaves(grads, state, params, call, tail)
