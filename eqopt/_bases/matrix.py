"""What the matrix optimizers share: the fallback, and running a rule on matrices."""

import abc
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Inexact, Int

import eqopt

from .._model.layout import Layout
from .._model.masks import Mask, mask_field
from .._model.views import Views, views_field
from .._numerics.arithmetic import bounded
from .._numerics.arrays import cast_like, working_dtype, zeros_like
from .._numerics.batched import anywhere
from .._numerics.devices import (
    automatically,
    is_even,
    mesh_of,
    neutral,
    spread,
    stacked,
)
from .._numerics.random import split_key
from .._numerics.trees import is_none, leaves, only, without
from .._optax.bridge import as_optimizer
from .._protocol.call import Call
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.state import (
    AbstractCountedState,
    Role,
    age,
    declarations,
    fields_of,
    increment,
    state_of,
)
from .._protocol.step import Step, merge
from .._protocol.walk import Child
from .._typing import KeyPath, OptState, Params, PyTree, Updates
from .context import Context
from .leaf import AbstractByLeaf, Leaf, gather, matrix_ages, scatter


class AbstractMatrixState(AbstractCountedState):
    """The state of a matrix optimizer. Its trees have `None` for fallback parameters.

    A `Summary` holds what belongs to whole matrices. Its arrays have a leading
    axis that counts the leaf's matrices. The other fields are shaped like the weight.

    Attributes:
        fallback: The fallback's state, which the library fills in.
    """

    fallback: Annotated[OptState, state_of("fallback", "fallback")] = eqx.field(
        default=None, kw_only=True
    )


State = TypeVar("State", bound=AbstractMatrixState)
Tree = TypeVar("Tree")


class Matrix(NamedTuple):
    """Information about the matrix that a rule is working on.

    Attributes:
        t: The number of this step, from 1, counted from when the leaf joined.
        kernel: The number of positions in a convolution's kernel, and otherwise 1.
        key: This step's random key. All matrices share it, so that stacking layers
            changes nothing.
    """

    t: Int[Array, ""]
    kernel: int
    key: Any


def refreshed(is_due: Bool[Array, ""], compute: Callable[[], Tree], old: Tree) -> Tree:
    """For use in a rule: `compute()` if it is due and comes out finite, or else `old`.

    The branch is taken for a whole stack, and a whole sweep, at once. A `cond` for each
    matrix would turn into computing both sides.
    """

    def attempt() -> Tree:
        new = compute()
        finite = [jnp.isfinite(x).all() for x in jax.tree.leaves(new)]
        is_good = is_due & jnp.array(finite).all()
        return jax.tree.map(
            lambda x, y: jnp.where(is_good, cast_like(x, y), y), new, old
        )

    return lax.cond(anywhere(is_due), attempt, lambda: old)


class _Scaled(eqx.Module):
    schedule: Callable[..., Any]
    factor: float

    def __call__(self, count: Array) -> ArrayLike:
        return self.factor * self.schedule(count)


class AbstractMatrixRule(AbstractByLeaf[State]):
    """The base of an optimizer that states its rule for one matrix.

    The rule has two halves. `accumulate` is elementwise, and runs on the weight's own
    shards. `direction` needs a whole matrix, and runs on the one device that is given
    it. Stacked layers, convolutions, the fallback and sharding are handled here, and
    the step is taken as for an `AbstractRule`.

    Attributes:
        mask: The parameters that get weight decay.
        fallback: The optimizer for the parameters whose kind is not among `kinds`. By
            default it is AdamW.
        views: A dict from selectors to a `View`, or to `None` for the fallback.
        fallback_rate: The default fallback's rate, as a multiple of this optimizer's.
        waits_a_step: Whether a matrix's first gradient only starts its preconditioner,
            so that the matrix gets no weight decay on that step either.
    """

    learning_rate: eqx.AbstractVar[Any]
    _: KW_ONLY
    mask: Mask = mask_field()
    fallback: AbstractOptimizer[Any] | None = eqx.field(
        default=None, converter=lambda x: x if x is None else as_optimizer(x)
    )
    views: Views = views_field()

    descends: ClassVar[bool | None] = True
    fallback_rate: ClassVar[float] = 1.0
    waits_a_step: ClassVar[bool] = False

    @abc.abstractmethod
    def init_matrix(self, zeros: Inexact[Array, "rows columns"]) -> State:
        """One matrix's state. Fields that are shaped like the weight start at zero."""

    def accumulate(
        self, grad: Inexact[Array, "..."], state: State, leaf: Leaf
    ) -> tuple[Array | tuple[Array, ...], State]:
        """Update the fields that are shaped like the weight, for a whole leaf.

        Returns a tuple of such arrays for `direction`, by default just the gradient.
        An array in place of the tuple is the direction itself.
        """
        return (grad,), state

    @abc.abstractmethod
    def direction(
        self, inputs: tuple[Array, ...], state: State, matrix: Matrix
    ) -> tuple[Inexact[Array, "rows columns"], State]:
        """One matrix's direction, and `state`, which has only its summaries.

        Its matrix products keep all of float32 on any platform, unless they are given
        a `precision` of their own.
        """

    @property
    def gives_step(self) -> bool:
        return self.fallback is None or self.fallback.gives_step

    def _fallback(self) -> AbstractOptimizer[Any]:
        """The default is made on demand, so that it follows a replaced rate."""
        if self.fallback is not None:
            return self.fallback
        rate, factor = self.learning_rate, self.fallback_rate
        rate = _Scaled(rate, factor) if callable(rate) else factor * rate
        decay = 0.0 if self.mask is None else self._optional_field("weight_decay", 0.0)
        return eqopt.AdamW(rate, weight_decay=decay, mask=self.mask)

    def _matrices(self, params: Params, model: PyTree) -> dict[KeyPath, Layout]:
        """A head goes where the embeddings go."""
        found, takes_all = super()._matrices(params, model), "embedding" in self.kinds
        return {path: x for path, x in found.items() if takes_all or not x.is_head}

    def _init(self, params: Params, model: PyTree, key: Array | None) -> State:
        rule, views = self._before_init(model), self._matrices(params, model)
        pairs, structure = jax.tree.flatten_with_path(params, is_leaf=is_none)
        states = [
            _init_leaf(rule, weight, views[path]) if path in views else None
            for path, weight in pairs
        ]
        own, other = split_key(key, 2)
        sample = jax.eval_shape(rule.init_matrix, jnp.zeros((1, 1)))
        return dataclasses.replace(
            self._first_state(gather(states, structure, sample), own),
            fallback=self._fallback()._init(without(params, views), model, other),
        )

    def _apply(
        self, grads: Updates, state: State, params: Params, call: Call
    ) -> tuple[PyTree, State]:
        state = self._started(state, params, call.model)
        views, rule = self._matrices(params, call.model), self._at_step(state)
        others, fallback = self._fallback()._apply(
            without(grads, views), state.fallback, without(params, views), call
        )
        grads, params = only(grads, views), only(params, views)
        context = Context(rule, params, call.model, grads, state, call)
        directions, new = rule._directions(context, views)
        decays = leaves(context.decays)

        def step(path: KeyPath, _: Array) -> Step:
            decay = decays.get(path)
            if rule.waits_a_step and decay is not None:
                decay = jnp.where(age(state, path) > 0, decay, 0)
            return Step(directions[path], rule.learning_rate, decay)

        steps = jax.tree.map_with_path(step, grads)
        new = self._next_state(new, state, context._still(steps))
        new = dataclasses.replace(new, fallback=fallback)
        return merge(call.emit(call.multiplied(steps), params), others), new

    def _directions(
        self, context: Context, views: dict[KeyPath, Layout]
    ) -> tuple[dict[KeyPath, Array], State]:
        def hook(grad: Array, old: State, leaf: Leaf, *_: Any) -> Any:
            # This power leaves room to add up the squares of a whole matrix.
            grad = bounded(grad, power=2.5) if self.bounds_gradients else grad
            return self.accumulate(grad, old, leaf)

        state, weights = context._state, leaves(context._params)
        pairs, structure = jax.tree.flatten_with_path(context._grads, is_leaf=is_none)
        states = dict(zip(dict(pairs), scatter(state, structure), strict=True))
        run, directions, works = self._on_leaves(hook, context), {}, {}
        for i, (path, grad) in enumerate(pairs):
            if grad is not None:
                result, states[path] = run(i, path, grad, states[path], weights[path])
                if isinstance(result, tuple):
                    t = increment(matrix_ages(state, path, views[path]))
                    works[path] = _Work(result, _split(states[path])[0], t)
                else:
                    directions[path] = result

        solved = _solve_leaves(self, context.key, views, works)
        for path, (direction, summaries) in solved.items():
            directions[path] = direction
            states[path] = _joined(_split(states[path])[1], summaries)
        return directions, gather([*states.values()], structure, state)

    def _children(self, state: State, params: Params, model: PyTree) -> Sequence[Child]:
        rest = without(params, self._matrices(params, model))
        return [Child(self._fallback(), state.fallback, rest, "fallback")]


class _Work(NamedTuple):
    """What `direction` needs for one leaf."""

    inputs: tuple[Array, ...]
    summaries: Any
    t: Array


def _split(state: State) -> tuple[State, State]:
    """One leaf's summaries, and its fields that are shaped like the weight."""
    summaries = fields_of(state, Role.SUMMARY)
    others = declarations(type(state)).keys() - summaries.keys()
    return (
        dataclasses.replace(state, **dict.fromkeys(others)),
        dataclasses.replace(state, **dict.fromkeys(summaries)),
    )


def _joined(alike: State, summaries: State) -> State:
    """The inverse of `_split`."""
    return dataclasses.replace(alike, **fields_of(summaries, Role.SUMMARY))


def _of_parts(parts: Sequence[State]) -> State:
    """One leaf's summaries. If it is cut unequally, each is a list of the parts'."""
    if len(parts) == 1:
        return parts[0]
    fields = [fields_of(part, Role.SUMMARY) for part in parts]
    lists = {name: [x[name] for x in fields] for name in fields[0]}
    return dataclasses.replace(parts[0], **lists)


def _parts_of(work: _Work, layout: Layout) -> list[_Work]:
    """The inverse of `_of_parts`, with the inputs cut likewise."""
    if not layout.shares:
        return [work]
    lists = fields_of(work.summaries, Role.SUMMARY).items()
    return [
        _Work(
            inputs,
            dataclasses.replace(work.summaries, **{name: x[i] for name, x in lists}),
            work.t,
        )
        for i, inputs in enumerate(zip(*map(layout.cut, work.inputs), strict=True))
    ]


def _init_leaf(rule: AbstractMatrixRule[State], weight: Array, layout: Layout) -> State:
    found = (_init_summaries(rule, weight, part) for part in layout.parts())
    summaries, dtypes = zip(*found, strict=True)
    alike = jax.tree.map(lambda dtype: zeros_like(weight, dtype), dtypes[0])
    return _joined(alike, _of_parts(summaries))


@eqx.filter_jit
def _init_summaries(
    rule: AbstractMatrixRule[State], weight: Array, layout: Layout
) -> tuple[State, State]:
    """One leaf's summaries, and the dtypes of its other fields."""
    zeros = jnp.zeros((layout.rows, layout.columns), working_dtype(weight))
    summaries, alike = _split(rule.init_matrix(zeros))
    zero = zeros_like(weight).real.sum()  # so that the results lie on its devices

    def repeat(x: Array) -> Array:
        x = jnp.broadcast_to(x, (layout.count, *x.shape)) + zero.astype(x.dtype)
        return spread(x, mesh_of(weight))

    return jax.tree.map(repeat, summaries), jax.tree.map(lambda x: x.dtype, alike)


def _group(name: Any, layout: Layout, work: _Work) -> Any:
    """Leaves for which this is equal may be stacked.

    That does not pay for a leaf that divides evenly among devices.
    """
    if (mesh := mesh_of(work)) is not None and is_even(layout.count, mesh):
        return name
    return layout.rows, layout.columns, layout.kernel, work.inputs[0].dtype


def _solve_leaves(
    rule: AbstractMatrixRule[State],
    key: Any,
    views: dict[KeyPath, Layout],
    works: dict[KeyPath, _Work],
) -> dict[KeyPath, tuple[Array, State]]:
    """Each leaf's direction and summaries. Matrices of one shape run together."""
    groups, solved = defaultdict(dict), defaultdict(dict)
    for path, work in works.items():
        parts = zip(views[path].parts(), _parts_of(work, views[path]), strict=True)
        for i, (view, part) in enumerate(parts):
            groups[_group((path, i), view, part)][path, i] = view, part
    for group in groups.values():
        layouts, parts = map(list, zip(*group.values(), strict=True))
        results = _solve_group(rule, key, layouts, parts)
        for (path, i), result in zip(group, results, strict=True):
            solved[path][i] = result

    def whole(path: KeyPath) -> tuple[Array, State]:
        results = (solved[path][i] for i in sorted(solved[path]))
        directions, summaries = zip(*results, strict=True)
        direction = cast_like(views[path].joined(directions), works[path].inputs[0])
        return direction, _of_parts(summaries)

    return {path: whole(path) for path in works}


def _solve_group(
    rule: AbstractMatrixRule[State], key: Any, views: list[Layout], works: list[_Work]
) -> list[tuple[Array, State]]:
    """`_solve`, but a leaf at a time on one CPU, where a stack only costs copies."""

    def together() -> list[tuple[Array, State]]:
        return _solve(rule, key, views, works)

    def in_turn() -> list[tuple[Array, State]]:
        pairs = zip(views, works, strict=True)
        return [_solve(rule, key, [view], [work])[0] for view, work in pairs]

    is_small = works[0].inputs[0].size <= 2**14  # cheaper to stack than to compile
    if len(works) == 1 or is_small or mesh_of(works) is not None:
        return together()
    return lax.platform_dependent(cpu=in_turn, default=together)


@eqx.filter_jit
def _solve(
    rule: AbstractMatrixRule[State], key: Any, views: list[Layout], works: list[_Work]
) -> list[tuple[Array, State]]:
    """Run `direction` on all the matrices, of one shape, in these leaves."""
    arrays, static = eqx.partition(rule, eqx.is_array)
    mesh = mesh_of(works)

    def one(shared: PyTree, passing: PyTree, summaries: State) -> tuple[Array, State]:
        (arrays, key), (inputs, t) = shared, passing
        matrix = Matrix(t, views[0].kernel, key)
        with jax.default_matmul_precision("highest"):
            return eqx.combine(arrays, static).direction(inputs, summaries, matrix)

    def run(shared: PyTree, works: list[_Work]) -> list[tuple[Array, State]]:
        passing = []
        for view, work in zip(views, works, strict=True):
            inputs = tuple(view.to_matrices(neutral(x, mesh)) for x in work.inputs)
            passing.append((inputs, jnp.repeat(work.t, view.count // work.t.size)))
        each = jax.vmap(one, (None, 0, 0))
        directions, kept = stacked(each, shared, passing, [w.summaries for w in works])
        return [
            (neutral(view.from_matrices(direction), mesh), summaries)
            for view, direction, summaries in zip(views, directions, kept, strict=True)
        ]

    olds = [(work.inputs[0], work.summaries) for work in works]
    return jax.tree.map(
        cast_like, automatically(run, olds, mesh)((arrays, key), works), olds
    )
