"""Errors for a wrong call. They run while tracing, so a compiled step pays nothing."""

from collections.abc import Iterable
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from beartype.door import is_bearable
from jax.tree_util import GetAttrKey
from jaxtyping import PRNGKeyArray, TypeCheckError

from .._numerics.trees import ancestor, leaves, nodes, quoted, trainable, without
from .._typing import KeyPath, OptState, PyTree, Updates, checked
from .slots import slots
from .state import AbstractCountedState, AbstractEncoded, AbstractState

_STEP = "`step` takes (grads, params, state), the order in which it returns them"
_UPDATE = "`update` takes (grads, state, params)"


def check_model(params: PyTree) -> None:
    if isinstance(params, type):
        raise TypeError(f"`params` is the class {params.__name__}; pass an instance.")
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(params)):
        raise TypeError(
            "`params` holds shapes, not arrays. For an abstract state, call "
            "`eqx.filter_eval_shape(opt.init, params)`."
        )


@checked
def _check_types(updates: Updates, state: OptState) -> None:
    pass


def check_types(updates: PyTree, state: PyTree) -> None:
    """Check one leaf of each type and dtype. All would double a trace's time."""

    def kinds(tree: PyTree) -> list[Any]:
        found = jax.tree.leaves(tree)
        return [*{(type(x), eqx.is_array(x) and x.dtype): x for x in found}.values()]

    _check_types(kinds(updates), kinds(state))


def check_key(key: Any) -> None:
    if not is_bearable(key, PRNGKeyArray | None):
        raise TypeCheckError(
            f"`key` must be a JAX key, such as `jax.random.key(0)`, but got {key!r}."
        )


def _holds_state(tree: PyTree) -> bool:
    return any(isinstance(node, AbstractState) for node in nodes(tree).values())


def _fits(grads: PyTree, tree: PyTree) -> bool:
    paths = leaves(trainable(grads)).keys()
    return bool(paths) and paths <= leaves(tree).keys()


def _is_like(grads: PyTree, tree: PyTree) -> bool:
    """Which tells a loss from a gradient, if the model is a bare array."""
    given, arrays = leaves(tree), leaves(trainable(grads))
    return all(np.shape(x) == np.shape(given[path]) for path, x in arrays.items())


def check_arguments(
    grads: PyTree, params: PyTree, state: PyTree, is_step: bool
) -> None:
    """Catch arguments in the wrong order, and `(loss, grads)` in place of `grads`."""
    order = f"{_STEP}; {_UPDATE}." if is_step else f"{_UPDATE}; {_STEP}."
    if _holds_state(grads):
        raise TypeError(f"`grads` is an optimizer state. {order}")
    functions = (any(map(callable, jax.tree.leaves(x))) for x in (grads, params))
    if params is not None and tuple(functions) == (True, False):
        raise TypeError(f"`grads` looks like the model, and `params` not. {order}")
    if _fits(grads, params):
        return
    if _holds_state(params) or (params is not None and _fits(grads, state)):
        raise TypeError(f"`params` and `state` are swapped. {order}")
    is_sequence = isinstance(grads, tuple | list) and len(grads) > 1
    if is_sequence and all(_fits(x, params) and _is_like(x, params) for x in grads):
        raise ValueError(
            f"`grads` holds {len(grads)} gradients of `params`, where one is expected. "
            "Add them up, or stack them for a stage that combines them, such as ConFIG."
        )
    if isinstance(grads, tuple) and len(grads) == 2 and params is not None:
        first, second = grads
        if _fits(second, params):
            raise ValueError(
                "`grads` does not match `params`: it looks like `(loss, grads)`. "
                "Unpack it first: `loss, grads = eqx.filter_value_and_grad(...)(...)`."
            )
        if _fits(first, params):
            raise ValueError(
                "`grads` does not match `params`: it looks like `(grads, aux)`. "
                "Unpack it first."
            )


def _outline(state: PyTree) -> dict[KeyPath, str]:
    """The classes and shapes in a state, without what `migrate` may have added."""
    outline, added = {}, set()
    ends = leaves(state)  # an NNX Variable passes for an array, whatever it holds
    for path, node in nodes(state).items():
        if added and ancestor(path, added) is not None:
            continue
        if isinstance(node, AbstractCountedState) and node.start:
            added.add((*path, GetAttrKey("start")))
        if isinstance(node, AbstractEncoded):
            added.add((*path, GetAttrKey("scales")))
        is_named_tuple = isinstance(node, tuple) and type(node) is not tuple
        if isinstance(node, AbstractState) or is_named_tuple:
            outline[path] = type(node).__name__
        elif path in ends and (
            eqx.is_array_like(node) or isinstance(node, jax.ShapeDtypeStruct)
        ):
            outline[path] = f"an array of shape {np.shape(cast(Any, node))}"
    return outline


def _compare(
    state: PyTree, got: dict[KeyPath, str], want: dict[KeyPath, str], paths: Iterable
) -> None:
    for path in paths:
        if got.get(path) == want.get(path):
            continue
        node = nodes(state).get(path)
        found = got.get(path, "nothing" if node is None else type(node).__name__)
        advice = "Make it with this optimizer's `init`, or convert it with `migrate`."
        if path not in got and want[path].endswith("shape ()"):
            advice += (
                " If the model went through `jax.jit`, which turns Python numbers into "
                "arrays, use `eqx.filter_jit`."
            )
        raise ValueError(
            f"`state` does not belong to this optimizer and model: at {quoted(path)} "
            f"it has {found}, where {want.get(path, 'nothing')} is expected. {advice}"
        )


def check_state(state: PyTree, fresh: PyTree) -> None:
    got, want = _outline(state), _outline(fresh)
    _compare(state, got, want, {**want, **got})
    expected = leaves(fresh)
    for path, x in leaves(state).items():
        dtype = getattr(expected.get(path), "dtype", np.int32)
        is_whole = eqx.is_array(x) and not eqx.is_inexact_array(x)
        if is_whole and jnp.issubdtype(dtype, jnp.inexact):
            raise ValueError(
                f"`state` has an array of {x.dtype} at {quoted(path)}, where {dtype} "
                "is expected. Make it with this optimizer's `init`."
            )


def check_kind(state: PyTree, fresh: PyTree) -> None:
    """Check `state` against a `fresh` one for another model, by their classes alone."""
    ours = (p for p, node in nodes(fresh).items() if isinstance(node, AbstractState))
    _compare(state, _outline(state), _outline(fresh), ours)


def with_state(grads: Updates, state: PyTree, fresh: OptState) -> Updates:
    """Check `state` against a `fresh` one that was made from the gradients.

    Without `params` the state may know more leaves than the gradients show. And where
    it has `None`, the weight is not trained, so that gradient is dropped.
    """
    got, want = _outline(state), _outline(fresh)
    holes = {path for path, node in nodes(state).items() if node is None}
    untrained = {
        slot.path: slot.leaf
        for slot in slots(fresh, grads)
        if slot.path in holes and slot.leaf
    }
    # A hole for every leaf is no integer array, but another optimizer's state.
    if set(untrained.values()) == leaves(grads).keys():
        untrained = {}
    _compare(state, got, want, (path for path in want if path not in untrained))
    return without(grads, set(untrained.values()))
