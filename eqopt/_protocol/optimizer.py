"""The root class: three public methods, and the four private ones under them.

`init`, `update` and `step` check a call once, at the top, and then run `_init` or
`_apply`. An optimizer that holds others calls their `_init` and `_apply` directly.
The tools, such as `describe`, use `_children` and `_report`, and know no class.
"""

import abc
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._fields.checked import AbstractChecked
from .._numerics.arrays import cast_like, is_narrow, make_donatable, put_back
from .._numerics.trees import each, leaves, only, trainable
from .._typing import KeyPath, Params, PyTree, Updates, promoting
from . import checks
from .call import Call, Want
from .descent import check_descent, descending
from .gradients import aligned, check_results, conjugated, integer_zeros
from .inference import check_recipe
from .keys import independent_keys
from .missed import with_frozen
from .order import check_order, nest_of
from .starts import Frozen
from .streams import MultiStream, weights_after
from .traits import Traits, within
from .walk import Child, walk
from .writing import step_salt

State = TypeVar("State")
Model = TypeVar("Model")


class Report(NamedTuple):
    """What one optimizer, without those inside it, tells `describe` and `metrics`.

    Attributes:
        title: Its name in a list of stages.
        metrics: Its values for a logger.
        remarks: What it does differently to some of its leaves.
    """

    title: str
    metrics: Mapping[str, ArrayLike] = {}
    remarks: Mapping[KeyPath, str] = {}


class AbstractOptimizer(Traits, AbstractChecked, Generic[State]):
    """The base of every optimizer, transform, wrapper and combinator.

    To write one, subclass one of the five bases in `eqopt.extend`.
    """

    def __check_init__(self) -> None:
        check_order(nest_of(self))

    @promoting
    def init(self, params: PyTree, *, key: PRNGKeyArray | None = None) -> State:
        """Return the optimizer state before the first step.

        Args:
            params: The model, with no filtering needed. Its floating-point and complex
                arrays are the trainable parameters.
            key: A PRNG key for stages that draw random numbers. It overrides their
                seeds.
        """
        checks.check_model(params)
        checks.check_key(key)
        state = _first_state(self, params, key)
        check_recipe(self, state, params)
        state = independent_keys(self, state, params, has_key=key is not None)
        return make_donatable(with_room(self, state, params), params)

    def update(
        self, grads: Updates, state: State, params: PyTree = None, **extra: Any
    ) -> tuple[Updates, State]:
        """Return the updates to add to the parameters, and the new state, as in Optax.

        Args:
            grads: The gradients, in the structure of the model. A gradient of `None`
                leaves that parameter and its state unchanged. As in Optax, you must
                conjugate complex gradients first.
            state: The optimizer state, from `init` or the previous call.
            params: The model, for algorithms that read the weights. If it is given, the
                update of a 16-bit weight is rounded stochastically, so that adding it
                to the weight does not lose it.
            **extra: Extra arguments for every stage, such as `value`, `grad` and
                `value_fn`.
        """
        if "conjugate" in extra:
            raise TypeError(
                "`update` has no `conjugate`: as in Optax, conjugate complex gradients "
                "yourself, or call `step`."
            )
        return _update(self, grads, state, params, _as_arrays(extra))

    def step(
        self,
        grads: Updates,
        params: Model,
        state: State,
        *,
        conjugate: bool | None = None,
        **extra: Any,
    ) -> tuple[Model, State]:
        """Return the updated model and the new state.

        This is `update` followed by `apply_updates`, in one pass over memory. 16-bit
        weights are rounded stochastically, so that small updates are not lost on
        average.

        Args:
            grads: The gradients, in the structure of the model. A gradient of `None`
                leaves that parameter and its state unchanged.
            params: The model, with no filtering needed.
            state: The optimizer state, from `init` or the previous call.
            conjugate: Needed only for complex gradients: `True` if they are as JAX
                gives them, and `False` if you have conjugated them.
            **extra: Extra arguments for every stage, such as `value`, `grad` and
                `value_fn`.
        """
        weights, state = _step(self, grads, params, state, conjugate, _as_arrays(extra))
        # Returning untouched weights from the compiled function would copy them.
        old, structure = jax.tree.flatten(params)
        pairs = zip(weights, old, strict=True)
        merged = (w if new is None else put_back(new, w) for new, w in pairs)
        return structure.unflatten(merged), state

    @abc.abstractmethod
    def _init(self, params: Params, model: PyTree, key: Array | None) -> State:
        """The state for `params`, which is the part of `model` that it trains."""

    @abc.abstractmethod
    def _apply(
        self, grads: Updates, state: State, params: Params, call: Call
    ) -> tuple[PyTree, State]:
        """The result in the form of `call.want`, with `None` for leaves that stay."""

    def _children(self, state: State, params: Params, model: PyTree) -> Sequence[Child]:
        """The optimizers directly inside, each with its state and its weights."""
        return ()

    def _report(self, state: State, params: Params, model: PyTree) -> Report:
        """What the tools show of it. `metrics` passes `None` for weights and model."""
        return Report(type(self).__name__)


class AbstractAround(AbstractOptimizer[State]):
    """An optimizer around an `inner` one."""

    inner: eqx.AbstractVar[AbstractOptimizer[Any]]

    _wraps: ClassVar[bool] = True


def _whole(optimizer: AbstractOptimizer[Any], params: PyTree) -> PyTree:
    return params if optimizer.n_in == 1 else params[0]


def _first_state(
    optimizer: AbstractOptimizer[State], params: PyTree, key: Array | None
) -> State:
    weights = trainable(params)
    if isinstance(optimizer, MultiStream):
        optimizer._check_outermost(weights)
    return optimizer._init(weights, _whole(optimizer, params), key)


@promoting
def abstract_state(optimizer: AbstractOptimizer[State], params: PyTree) -> State:
    """The shapes of `init`'s result, to check a state against."""
    return eqx.filter_eval_shape(_first_state, optimizer, params, None)


def with_room(
    optimizer: AbstractOptimizer[State],
    state: State,
    params: PyTree,
    missing: Collection[KeyPath] = (),
) -> State:
    """`state` in the structure that a step gives it, which a loop's carry must have.

    `missing` are the leaves whose gradient will be `None`. See `starts.py`.
    """
    top = Child(optimizer, state, trainable(params))
    frozen = Frozen(top, _whole(optimizer, params))
    state = frozen.with_room(state, missing)
    return with_frozen(state, top.params, frozen.picks)


def _as_arrays(extra: dict[str, Any]) -> dict[str, Any]:
    """As arrays, Python floats can change without another compilation."""
    return jax.tree.map(
        lambda x: np.asarray(x) if isinstance(x, float) else x, extra, is_leaf=callable
    )


def _aligned(
    optimizer: AbstractOptimizer[Any], grads: PyTree, params: PyTree
) -> PyTree:
    may_stack = any(x.takes_stacked is not False for x in within(optimizer))
    return aligned(grads, params, may_stack)


@eqx.filter_jit
@promoting
def _step(
    optimizer: AbstractOptimizer[Any],
    grads: PyTree,
    model: PyTree,
    state: PyTree,
    conjugate: bool | None,
    extra: dict[str, Any],
) -> tuple[list[Array | None], PyTree]:
    """A list of the new weights, with `None` for those that stay, and the state."""
    if (optimizer.n_in, optimizer.n_out) != (1, 1):
        raise ValueError(
            f"`step` needs one stream in and one out, but {type(optimizer).__name__} "
            f"has {optimizer.n_in} and {optimizer.n_out}. Fork the gradient with a "
            "`Reorder` before it and join the results with a `Merge`, or call `update`."
        )
    if model is None and jax.tree.leaves(grads):
        raise ValueError("`step` needs `params`: call `step(grads, params, state)`.")
    checks.check_arguments(grads, model, state, is_step=True)
    grads, extra = conjugated(_aligned(optimizer, grads, model), extra, conjugate)
    checks.check_state(state, abstract_state(optimizer, model))
    params = trainable(model)
    check_descent(Child(optimizer, state, params), model)
    call = Call.first(optimizer, Want.WEIGHTS, model, extra)
    results, state = call.run(grads, state, params)
    check_results(results, params)
    new = leaves(results)
    return [new.get(path) for path in leaves(model)], state


@eqx.filter_jit
@promoting
def _update(
    optimizer: AbstractOptimizer[Any],
    given: PyTree,
    state: PyTree,
    params: PyTree,
    extra: dict[str, Any],
) -> tuple[PyTree, PyTree]:
    checks.check_arguments(given, params, state, is_step=False)
    has_params = params is not None
    if has_params:
        grads = _aligned(optimizer, given, params)
        checks.check_state(state, abstract_state(optimizer, params))
    else:
        grads = trainable(given)
        params = jax.tree.map(jnp.zeros_like, grads)
        grads = checks.with_state(grads, state, abstract_state(optimizer, params))
    weights, model = trainable(params), _whole(optimizer, params)
    call = Call.first(optimizer, Want.UPDATES, model, extra, has_params=has_params)
    updates, new = call.run(grads, state, weights)
    if has_params and (optimizer.n_in, optimizer.n_out) == (1, 1):
        updates = _addable(Child(optimizer, state, weights), updates, call)

    def fill(weight: Array, update: Array | None) -> Array:
        return jnp.zeros_like(weight) if update is None else cast_like(update, weight)

    updates = each(fill, weights_after(optimizer, weights), updates)
    if jax.tree.structure(updates) == jax.tree.structure(weights):
        updates = eqx.combine(updates, integer_zeros(given, params))
    return updates, new


def _addable(top: Child, updates: Updates, call: Call) -> Updates:
    """For 16-bit weights, the updates that lead to where `step` would have gone."""
    narrow = {path for path, w in leaves(top.params).items() if is_narrow(w)}
    if not narrow:
        return updates
    # What is no whole step may go on to another stage, in a chain of Optax's.
    paths = narrow & descending(top, call.model)
    for visit in walk(top, call.model):
        if visit.optimizer is not None and visit.optimizer._rounds:
            paths -= leaves(visit.params).keys()
    salt = step_salt(top.optimizer, top.state, top.params)
    call = dataclasses.replace(call, salt=salt)
    moved = call.moved(only(updates, paths), top.params)
    return eqx.combine(call.emit_weights(moved, top.params), updates)
