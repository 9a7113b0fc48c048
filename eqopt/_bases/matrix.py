"""What the matrix optimizers share: the fallback, and running a rule on matrices."""

import abc
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._core.arrays import cast_like, working_dtype, zeros_like
from .._core.bridge import as_optimizer
from .._core.call import Call, Step, merge, split_key
from .._core.fields import resolve_schedules
from .._core.layout import AbstractViewing, Layout, layouts, of_kind
from .._core.numerics import bounded
from .._core.optimizer import AbstractOptimizer, AbstractStage
from .._core.state import SHARED, AbstractCountedState, increment, zero_count
from .._core.tail import Tail
from .._core.trees import is_none, leaves, only, without
from .._core.walk import Part
from .._optimizers.adam import AdamW
from .._typing import KeyPath, PyTree
from .devices import automatically, is_even, mesh_of, neutral, spread, stacked
from .leaf import age, gather, scatter
from .wrapper import check_single_stream

_STACK = "matrices"


class AbstractMatrixState(AbstractCountedState):
    """The state of a matrix optimizer, whose trees have holes at the fallback's leaves.

    A field marked `SUMMARY` holds what belongs to whole matrices. Its arrays have a
    leading axis that counts the leaf's matrices.

    Attributes:
        mu: The momentum.
        fallback: The fallback's state.
        key: The data of the random key, if the algorithm draws numbers.
    """

    mu: PyTree
    fallback: Any = eqx.field(default=None, kw_only=True, metadata=SHARED)
    key: Array | None = eqx.field(default=None, kw_only=True, metadata=SHARED)


State = TypeVar("State", bound=AbstractMatrixState)
Tree = TypeVar("Tree")


class Matrix(NamedTuple):
    """What a rule may know about the matrix that it is working on.

    Attributes:
        t: The number of this step, from 1, counted from when the leaf joined.
        kernel: The number of positions in a convolution's kernel, and otherwise 1.
        key: This step's random key, if the state has one. All matrices share it, so
            that stacking layers changes nothing.
    """

    t: Int[Array, ""]
    kernel: int
    key: Any


def refreshed(is_due: Bool[Array, ""], compute: Callable[[], Tree], old: Tree) -> Tree:
    """For use in a rule: `compute()` if it is due and comes out finite, or else `old`.

    The branch is taken for a whole stack at once, since a `cond` for each of its
    matrices would turn into computing both sides.
    """

    def attempt() -> Tree:
        new = compute()
        finite = [jnp.isfinite(x).all() for x in jax.tree.leaves(new)]
        is_good = is_due & jnp.array(finite).all()
        return jax.tree.map(
            lambda x, y: jnp.where(is_good, cast_like(x, y), y), new, old
        )

    return lax.cond(lax.psum(is_due.astype(int), _STACK) > 0, attempt, lambda: old)


def fallback_field() -> Any:
    return eqx.field(
        default=None, converter=lambda x: x if x is None else as_optimizer(x)
    )


class _Scaled(eqx.Module):
    schedule: Callable[..., Any]
    factor: float

    def __call__(self, count: Array) -> ArrayLike:
        return self.factor * self.schedule(count)


class AbstractMatrixRule(AbstractViewing[State]):
    """An optimizer that states its rule for one matrix, with a fallback for the rest.

    The rule has two halves. `_average` is elementwise, and runs where the weight lies.
    `_direction` needs a whole matrix, and runs on the one device that is given it.
    """

    learning_rate: eqx.AbstractVar[Any]
    weight_decay: eqx.AbstractVar[Any]
    mask: eqx.AbstractVar[Any]
    fallback: eqx.AbstractVar[AbstractOptimizer[Any] | None]

    _descends: ClassVar[bool | None] = True
    # Whether the rule sums squares of gradients, which must then be clamped.
    _bounds_gradients: ClassVar[bool] = True
    # Whether a matrix's first gradient only starts its preconditioner.
    _waits_a_step: ClassVar[bool] = False
    # The default fallback's learning rate, as a multiple of this optimizer's.
    _fallback_rate: ClassVar[float] = 1.0
    # The kinds of leaf that the rule takes, and the seed of its random numbers.
    _kinds: ClassVar[tuple[str, ...]] = ("matrix",)
    _seed: ClassVar[int | None] = None

    @abc.abstractmethod
    def _init_matrix(self, zeros: Array) -> State:
        """One matrix's state. Fields that are shaped like the weight start at zero."""

    @abc.abstractmethod
    def _average(
        self, grad: Array, state: State, t: Float[Array, ""], layout: Layout
    ) -> tuple[Array | tuple[Array, ...], State]:
        """Update the fields that are shaped like the weight.

        Returns a tuple of such arrays for `_direction`, or else the direction itself.
        """

    @abc.abstractmethod
    def _direction(
        self, inputs: tuple[Array, ...], state: State, matrix: Matrix
    ) -> tuple[Array, State]:
        """One matrix's direction, and `state` with its summaries updated."""

    def __check_init__(self) -> None:
        if self.fallback is not None:
            check_single_stream(self, self.fallback)

    def _views(self, params: PyTree, model: PyTree) -> dict[KeyPath, Layout]:
        return of_kind(layouts(self.views, params, model), *self._kinds)

    def _fallback(self) -> AbstractOptimizer[Any]:
        """The default is made on demand, so that it follows a replaced rate."""
        if self.fallback is not None:
            return self.fallback
        rate, factor = self.learning_rate, self._fallback_rate
        rate = _Scaled(rate, factor) if callable(rate) else factor * rate
        decay = 0.0 if self.mask is None else self.weight_decay
        return AdamW(rate, weight_decay=decay, mask=self.mask)

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> State:
        own, other = split_key(key, 2)
        rest = without(params, self._views(params, model))
        return dataclasses.replace(
            Matrices(self)._init(params, model, own),
            fallback=self._fallback()._init(rest, model, other),
        )

    def _apply(
        self, grads: PyTree, state: State, params: PyTree, call: Call
    ) -> tuple[PyTree, State]:
        paths = self._views(params, call.model)
        others, fallback = self._fallback()._apply(
            without(grads, paths), state.fallback, without(params, paths), call
        )
        results, state = Matrices(self)._apply(grads, state, only(params, paths), call)
        return merge(results, others), dataclasses.replace(state, fallback=fallback)

    def _parts(self, state: State, params: PyTree, model: PyTree) -> Sequence[Part]:
        paths = self._views(params, model)
        own = dataclasses.replace(state, fallback=None)
        return [
            Part(Matrices(self), own, only(params, paths)),
            Part(self._fallback(), state.fallback, without(params, paths), "fallback"),
        ]


class _Work(NamedTuple):
    """What `_direction` needs for one leaf."""

    inputs: tuple[Array, ...]
    summaries: Any
    t: Array


class Matrices(AbstractStage[Any]):
    """The part of a matrix optimizer that is not its fallback."""

    rule: AbstractMatrixRule[Any]

    _descends: ClassVar[bool | None] = True

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> Any:
        rule = resolve_schedules(self.rule, zero_count())
        Tail.of(rule, params, model)  # a mask that does not fit fails now
        views = rule._views(params, model)
        pairs, structure = jax.tree.flatten_with_path(params, is_leaf=is_none)
        states = [
            _init_leaf(rule, weight, views[path]) if path in views else None
            for path, weight in pairs
        ]
        if rule._seed is None:
            key = None
        else:
            key = (
                jax.random.key(rule._seed, impl="threefry2x32") if key is None else key
            )
            key = jax.random.bits(key, (2,), jnp.uint32)
        sample = jax.eval_shape(rule._init_matrix, jnp.zeros((1, 1)))
        return gather(type(sample), states, structure, count=zero_count(), key=key)

    def _apply(
        self, grads: PyTree, state: Any, params: PyTree, call: Call
    ) -> tuple[PyTree, Any]:
        rule = resolve_schedules(self.rule, state.count)
        tail = Tail.during(call, rule, params)
        views, weights = rule._views(params, call.model), leaves(params)
        pairs, structure = jax.tree.flatten_with_path(grads, is_leaf=is_none)
        paths = [path for path, _ in pairs]
        states = dict(zip(paths, scatter(state, structure), strict=True))

        directions, groups = {}, defaultdict(dict)
        for path, grad in pairs:
            if grad is not None and path in views:
                t, view = increment(age(state, path)), views[path]
                grad = grad.astype(working_dtype(weights[path]))
                result, states[path] = _average(rule, grad, states[path], t, view)
                if isinstance(result, tuple):
                    work = _Work(result, _split(states[path])[0], t)
                    groups[_group(path, view, work)][path] = work
                else:
                    directions[path] = result

        key = state.key
        if key is not None:
            key = jax.random.wrap_key_data(key, impl="threefry2x32")
            key = jax.random.fold_in(key, state.count)
        for group in groups.values():
            results = _solve(rule, key, [views[p] for p in group], [*group.values()])
            for path, (direction, summaries) in zip(group, results, strict=True):
                directions[path] = direction
                states[path] = eqx.combine(_split(states[path])[1], summaries)

        def step(path: KeyPath) -> Step:
            decay = tail.decay(path)
            if rule._waits_a_step and decay is not None:
                decay = jnp.where(age(state, path) > 0, decay, 0)
            return Step(directions[path], tail.learning_rate, decay)

        steps = structure.unflatten(step(p) if p in directions else None for p in paths)
        shared = dict(count=increment(state.count), start=state.start, key=state.key)
        new = gather(type(state), [*states.values()], structure, **shared)
        return call.emit(steps, params), new


def _split(state: State) -> tuple[State, State]:
    """One leaf's summaries, and its fields that are shaped like the weight."""
    fields = dataclasses.fields(state)
    alike = [f.name for f in fields if f.metadata.get("like_params", True)]
    summaries = [f.name for f in fields if f.name not in alike]
    return (
        dataclasses.replace(state, **dict.fromkeys(alike)),
        dataclasses.replace(state, **dict.fromkeys(summaries)),
    )


def _init_leaf(rule: AbstractMatrixRule[State], weight: Array, layout: Layout) -> State:
    summaries, dtypes = _init_summaries(rule, weight, layout)
    alike = jax.tree.map(lambda dtype: zeros_like(weight, dtype), dtypes)
    return eqx.combine(alike, summaries)


@eqx.filter_jit
def _init_summaries(
    rule: AbstractMatrixRule[State], weight: Array, layout: Layout
) -> tuple[State, State]:
    """One leaf's summaries, and the dtypes of its other fields."""
    zeros = jnp.zeros((layout.rows, layout.columns), working_dtype(weight))
    summaries, alike = _split(rule._init_matrix(zeros))
    zero = zeros_like(weight).real.sum()  # so that the results lie on its devices

    def repeat(x: Array) -> Array:
        x = jnp.broadcast_to(x, (layout.count, *x.shape)) + zero.astype(x.dtype)
        return spread(x, mesh_of(weight))

    return jax.tree.map(repeat, summaries), jax.tree.map(lambda x: x.dtype, alike)


@eqx.filter_jit  # so that it is traced once for each shape, not for each leaf
def _average(
    rule: AbstractMatrixRule[State], grad: Array, old: State, t: Array, layout: Layout
) -> tuple[Array | tuple[Array, ...], State]:
    # A cube's range leaves room to add up the squares of a whole matrix.
    grad = bounded(grad, power=3) if rule._bounds_gradients else grad
    result, new = rule._average(grad, old, t.astype(grad.real.dtype), layout)
    return result, jax.tree.map(cast_like, new, old)


def _group(path: KeyPath, layout: Layout, work: _Work) -> Any:
    """Leaves for which this is equal are stacked.

    That does not pay on one CPU, nor for a leaf that divides evenly among devices.
    """
    mesh = mesh_of(work)
    if jax.default_backend() == "cpu" if mesh is None else is_even(layout.count, mesh):
        return path
    return layout.rows, layout.columns, layout.kernel, work.inputs[0].dtype


@eqx.filter_jit
def _solve(
    rule: AbstractMatrixRule[State], key: Any, views: list[Layout], works: list[_Work]
) -> list[tuple[Array, State]]:
    """Run `_direction` on all the matrices, of one shape, in these leaves."""
    arrays, static = eqx.partition(rule, eqx.is_array)
    mesh = mesh_of(works)

    def one(shared: PyTree, passing: PyTree, summaries: State) -> tuple[Array, State]:
        (arrays, key), (inputs, t) = shared, passing
        matrix = Matrix(t, views[0].kernel, key)
        return eqx.combine(arrays, static)._direction(inputs, summaries, matrix)

    def run(shared: PyTree, works: list[_Work]) -> list[tuple[Array, State]]:
        passing = []
        for view, work in zip(views, works, strict=True):
            inputs = tuple(view.to_matrices(neutral(x, mesh)) for x in work.inputs)
            passing.append((inputs, jnp.full(view.count, work.t)))
        each = jax.vmap(one, (None, 0, 0), axis_name=_STACK)
        directions, kept = stacked(each, shared, passing, [w.summaries for w in works])
        return [
            (neutral(view.from_matrices(direction), mesh), summaries)
            for view, direction, summaries in zip(views, directions, kept, strict=True)
        ]

    olds = [(work.inputs[0], work.summaries) for work in works]
    return jax.tree.map(
        cast_like, automatically(run, olds, mesh)((arrays, key), works), olds
    )
