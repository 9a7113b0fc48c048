"""The three public methods, which check a call and then run `_init` or `_apply`."""

from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._numerics.arrays import cast_like, make_donatable, put_back
from .._numerics.trees import each, leaves, trainable
from .._typing import KeyPath, OptState, Params, PyTree, Updates, checked, promoting
from . import checks
from .call import Call, Want
from .gradients import aligned, check_reduced, check_results, check_single
from .node import AbstractNode, Child, within
from .objective import split_extra
from .walk import check_descent

State = TypeVar("State")
Model = TypeVar("Model")


class AbstractOptimizer(AbstractNode[State]):
    """The base of every optimizer, transform, wrapper and combinator.

    To write one, subclass one of the five bases in `eqopt.extend`.
    """

    @promoting
    def init(self, params: PyTree, *, key: PRNGKeyArray | None = None) -> State:
        """The state before the first step.

        Args:
            params: The model as it is. Its inexact arrays are the trainable leaves.
            key: For stages that draw random numbers, in place of their own seeds.
        """
        checks.check_model(params)
        checks.check_key(key)
        weights = trainable(params)
        self._check_streams(weights)
        return make_donatable(self._init(weights, _whole(self, params), key), params)

    def update(
        self, grads: Updates, state: State, params: PyTree = None, **extra: Any
    ) -> tuple[Updates, State]:
        """The updates to add to the weights, as in Optax, and the next state.

        Args:
            grads: Shaped like the model. `None` leaves a leaf and its state alone.
            state: From `init` or the previous call.
            params: The model, for algorithms that read the weights.
            **extra: Passed to every stage, such as `value`, `grad` and `value_fn`.
        """
        return _update(self, grads, state, params, _as_arrays(extra))

    def step(
        self, grads: Updates, params: Model, state: State, **extra: Any
    ) -> tuple[Model, State]:
        """The next model and state: `update`, then apply, in one pass over memory.

        Args:
            grads: Shaped like the model. `None` leaves a leaf and its state alone.
            params: The model as it is.
            state: From `init` or the previous call.
            **extra: Passed to every stage, such as `value`, `grad` and `value_fn`.
        """
        weights, state = _step(self, grads, params, state, _as_arrays(extra))
        # Returning untouched weights from the compiled function would copy them.
        old, structure = jax.tree.flatten(params)
        pairs = zip(weights, old, strict=True)
        merged = (w if new is None else put_back(new, w) for new, w in pairs)
        return structure.unflatten(merged), state


class AbstractSingleStream(AbstractOptimizer[State]):
    """An optimizer that takes one tree of gradients and gives one of updates."""

    n_in: ClassVar[int] = 1
    n_out: ClassVar[int] = 1

    def _carry(self, params: Params) -> Params:
        return params

    def _check_streams(self, params: Params) -> None:
        pass


class AbstractStage(AbstractSingleStream[State]):
    """An optimizer that works on the gradients itself, with a state of its own."""


class AbstractAround(AbstractSingleStream[State]):
    """An optimizer around an `inner` one."""

    inner: eqx.AbstractVar[AbstractOptimizer[Any]]

    def __check_init__(self) -> None:
        check_single_stream(self, self.inner)


def check_single_stream(outer: object, inner: AbstractNode[Any]) -> None:
    if (inner.n_in, inner.n_out) != (1, 1):
        raise ValueError(
            f"{type(outer).__name__} needs an optimizer with one stream in and one out,"
            f" but {type(inner).__name__} has {inner.n_in} and {inner.n_out}."
        )


def _whole(optimizer: AbstractOptimizer[Any], params: PyTree) -> PyTree:
    return params if optimizer.n_in == 1 else params[0]


def _as_arrays(extra: dict[str, Any]) -> dict[str, Any]:
    """As arrays, Python floats can change without another compilation."""
    return jax.tree.map(
        lambda x: np.asarray(x) if isinstance(x, float) else x, extra, is_leaf=callable
    )


def _aligned(
    optimizer: AbstractOptimizer[Any], grads: PyTree, params: PyTree
) -> PyTree:
    stages = within(optimizer)
    grads = aligned(grads, params, any(x.takes_stacked is not False for x in stages))
    for outer in (x for x in stages if x.takes_detours or x.evaluates_loss):
        if any(x.takes_stacked for x in within(outer)):
            check_single(grads, params, _outside(optimizer))
    return grads


def _outside(optimizer: AbstractOptimizer[Any]) -> str | None:
    """What to do if a stage meets the gradients before they are combined."""
    for name in (type(x).__name__ for x in within(optimizer) if x.takes_stacked):
        return (
            f"A stage meets the gradients of several losses before {name} has combined "
            f"them. Put {name} outside all others: `Chain({name}(), ...)`."
        )
    return None


def _kinds(*trees: PyTree) -> list[Any]:
    """One leaf of each type and dtype. Checking all would double a trace's time."""
    found = jax.tree.leaves(trees)
    return [*{(type(x), eqx.is_array(x) and x.dtype): x for x in found}.values()]


@checked  # after the checks that name the leaf, and on the arrays that they pick out
def _check_types(updates: Updates, state: OptState) -> None:
    pass


def _run(
    optimizer: AbstractOptimizer[Any],
    grads: Updates,
    state: OptState,
    params: Params,
    call: Call,
) -> tuple[Updates, OptState]:
    _check_types(_kinds(grads, params), _kinds(state))
    new = optimizer._apply(grads, state, params, call)
    _check_types(*map(_kinds, new))
    check_reduced(grads, params, new, (params, state), _outside(optimizer))
    return new


def _fresh(optimizer: AbstractOptimizer[State], params: PyTree) -> State:
    return eqx.filter_eval_shape(optimizer.init, params)


@eqx.filter_jit
@promoting
def _step(
    optimizer: AbstractOptimizer[Any],
    grads: PyTree,
    params: PyTree,
    state: PyTree,
    extra: dict[str, Any],
) -> tuple[list[Array | None], PyTree]:
    if (optimizer.n_in, optimizer.n_out) != (1, 1):
        raise ValueError(
            f"`step` needs one stream in and one out, but {type(optimizer).__name__} "
            f"has {optimizer.n_in} and {optimizer.n_out}. Fork the gradient with a "
            "`Reorder` before it and join the results with a `Merge`, or call `update`."
        )
    if params is None and jax.tree.leaves(grads):
        raise ValueError("`step` needs `params`: call `step(grads, params, state)`.")
    checks.check_order(grads, params, state, is_step=True)
    grads = _aligned(optimizer, grads, params)
    checks.check_state(state, _fresh(optimizer, params))
    weights = trainable(params)
    check_descent(Child(optimizer, state, weights), params)
    call = Call(Want.WEIGHTS, params, True, *split_extra(extra, params))
    results, state = _run(optimizer, grads, state, weights, call)
    check_results(results, weights)
    new = leaves(results)
    return [new.get(path) for path in leaves(params)], state


@eqx.filter_jit
@promoting
def _update(
    optimizer: AbstractOptimizer[Any],
    given: PyTree,
    state: PyTree,
    params: PyTree,
    extra: dict[str, Any],
) -> tuple[PyTree, PyTree]:
    checks.check_order(given, params, state, is_step=False)
    has_params = params is not None
    if has_params:
        grads = _aligned(optimizer, given, params)
        checks.check_state(state, _fresh(optimizer, params))
    else:
        grads = trainable(given)
        params = jax.tree.map(jnp.zeros_like, grads)
        grads = checks.with_state(grads, state, _fresh(optimizer, params))
    weights = trainable(params)
    model = _whole(optimizer, params)
    call = Call(Want.UPDATES, model, has_params, *split_extra(extra, model))
    updates, state = _run(optimizer, grads, state, weights, call)

    def fill(weight: Array, update: Array | None) -> Array:
        return jnp.zeros_like(weight) if update is None else cast_like(update, weight)

    updates = each(fill, optimizer._carry(weights), updates)
    if jax.tree.structure(updates) == jax.tree.structure(weights):
        updates = eqx.combine(updates, _integer_zeros(given, params))
    return updates, state


def _integer_zeros(grads: PyTree, params: PyTree) -> PyTree:
    """Zeros for the integer arrays with a gradient, as `optax.apply_updates` needs."""
    given = leaves(grads)

    def zeros(path: KeyPath, x: Any) -> Array | None:
        is_integer = eqx.is_array(x) and any(
            jnp.issubdtype(x.dtype, kind) for kind in (np.integer, np.bool_)
        )
        return jnp.zeros_like(x) if is_integer and path in given else None

    return jax.tree.map_with_path(zeros, params)
