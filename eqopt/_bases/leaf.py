"""The loop that runs a rule for one leaf on a whole tree.

The user's state has a tree in each field, and the rule's has one leaf's arrays:

    AdamState(mu={"a": A, "b": B})  <->  [AdamState(mu=A), AdamState(mu=B)]

`scatter` goes from left to right, `_on_leaves` calls the rule on each entry with a
`Leaf` that says what else it may know, and `gather` goes back. The call is under
`jax.jit`, so that the many leaves of one shape are traced once.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int, PRNGKeyArray

from .._model.layout import Layout
from .._numerics.arrays import as_operand, cast_like, placed_leading, working_dtype
from .._numerics.scalars import of_operands
from .._numerics.trees import leaves
from .._protocol.objective import Objective
from .._protocol.starts import entry_of
from .._protocol.state import AbstractCountedState, Role, age, declarations, fields_of
from .._typing import KeyPath, PyTree
from .context import Context
from .hooked import AbstractHooked

Counted = TypeVar("Counted", bound=AbstractCountedState)

_BY_LEAF = Role.LIKE_WEIGHTS, Role.COPY, Role.SUMMARY


@dataclasses.dataclass(frozen=True)
class Leaf:
    """Information about the parameter (leaf) that a rule is working on.

    A rule that is not `flattenable` gets each layer of a stack as a leaf of its own.

    Attributes:
        t: The number of this step, from 1, as a float. Use it for bias correction: it
            counts only the steps that this leaf has taken. If some rows were frozen or
            reset, it is an array that broadcasts against the leaf.
        index: The leaf's position in the tree.
        weight_decay: This parameter's weight decay after the mask, or `None` if it has
            none.
        layout: How the parameter is read as matrices; `None` if it is empty or its view
            is `None`.
        masks: The names of the rule's mask fields that select this parameter.
        rate_factor: The factor by which `Multiply` scales the learning rate afterwards,
            or `None`. Only a rule whose step is not in proportion to its rate needs it.
    """

    t: Float[Array, "..."]
    index: Int[Array, ""]
    weight_decay: Any
    _param: Callable[[], Array]
    layout: Layout | None = None
    masks: frozenset[str] = frozenset()
    _context: Context = cast(Any, None)
    _layer: Any = 0
    rate_factor: Any = None

    @property
    def param(self) -> Inexact[Array, "..."]:
        """The weight. Reading it makes `params` a required argument of `update`."""
        return as_operand(self._param())

    def _of_param(self, fn: Callable[[Array], Array]) -> Array:
        """`fn(self.param)`, for a sum or a norm, with no copy of the weight."""
        return of_operands(fn, self._param())

    @property
    def key(self) -> PRNGKeyArray:
        """A random key, new for each leaf and step. See `Random`."""
        key = jax.random.fold_in(self._context.key, self.index)
        return jax.random.fold_in(key, self._layer)

    @property
    def extra(self) -> Mapping[str, Any]:
        """The call's keyword arguments."""
        return self._context.extra

    @property
    def objective(self) -> Objective:
        """The loss that the gradients belong to."""
        return self._context.objective


def scatter(state: Counted, structure: Any) -> list[Counted]:
    """One state for each leaf or `None` of `structure`, from a state of trees."""
    trees = fields_of(state, *_BY_LEAF).items()
    rows = {name: structure.flatten_up_to(tree) for name, tree in trees}
    blank: dict[str, Any] = dict.fromkeys(declarations(type(state)))
    return [
        type(state)(**blank | {name: row[i] for name, row in rows.items()})
        for i in range(structure.num_leaves)
    ]


def gather(states: list[Counted | None], structure: Any, shared: Counted) -> Counted:
    """The inverse of `scatter`. What belongs to no leaf is that of `shared`."""

    def tree(name: str) -> PyTree:
        return structure.unflatten(s if s is None else getattr(s, name) for s in states)

    trees = {name: tree(name) for name in fields_of(shared, *_BY_LEAF)}
    return dataclasses.replace(shared, **trees)


def matrix_ages(state: AbstractCountedState, path: KeyPath, layout: Layout) -> Array:
    """The age of the leaf or, if they differ, of the oldest row of each matrix."""
    ages = age(state, path)
    if not ages.ndim:
        return ages
    own = layout.out_axes + layout.in_axes
    others = [n for axis, n in enumerate(layout.shape) if axis not in own]
    return jnp.broadcast_to(ages.max(own), others).ravel()


class AbstractByLeaf(AbstractHooked[Counted]):
    """A stage whose hooks take one leaf's gradient and state.

    Attributes:
        bounds_gradients: By default gradients are clamped to about 1e18 in float32, so
            that their squares are finite. Set it to `False` if the rule squares no
            gradient.
    """

    reads_gradients: ClassVar[bool] = True
    reads_age: ClassVar[bool] = True
    bounds_gradients: ClassVar[bool] = True

    def _on_leaves(
        self, hook: Callable[..., tuple[Any, Counted]], context: Context
    ) -> Callable[[int, KeyPath, Array, Counted, Array], tuple[Any, Counted]]:
        """`hook(grad, state, leaf, weight, factor)`, traced once for each sort."""
        params, model, state = context._params, context._model, context._state
        layouts, members = self._layouts(params, model), self._mask_members(model)
        decays, common = leaves(context.decays), state.count.astype(float) + 1
        usual = self._optional_field("weight_decay")

        @functools.partial(jax.jit, static_argnums=0)
        def run(
            sort: Any, grad: Array, old: Counted, weight: Array, t: Array, *rest: Any
        ) -> tuple[Any, Counted]:
            def param() -> Array:
                context._call.need_params(self)
                return weight

            (is_usual, layout, masks), (index, decay, factor) = sort, rest
            grad = grad.astype(working_dtype(weight))
            t = t.astype(jnp.finfo(grad.dtype).dtype)
            decay = usual if is_usual else decay
            leaf = Leaf(t, index, decay, param, layout, masks, context, 0, factor)
            result, new = hook(grad, old, leaf, weight, factor)
            return result, jax.tree.map(cast_like, new, old)

        def on_leaf(
            i: int, path: KeyPath, grad: Array, old: Counted, weight: Array
        ) -> tuple[Any, Counted]:
            masks = frozenset(name for name in members if path in members[name])
            t = common
            if entry_of(state, path) is not None:
                t = placed_leading(age(state, path).astype(float) + 1, weight)
            is_usual = decays.get(path) is usual  # which may be a Python number
            rest = None if is_usual else decays.get(path), context._call.rates.get(path)
            sort = is_usual, layouts.get(path), masks
            return run(sort, grad, old, weight, t, np.int32(i), *rest)

        return on_leaf
