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

from .._typing import KeyPath, PyTree
from .state import AbstractCountedState, AbstractState
from .trees import ancestor, is_none, leaves, nodes, quoted, trainable, without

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


def check_order(grads: PyTree, params: PyTree, state: PyTree, is_step: bool) -> None:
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


def _mismatch(problem: str) -> ValueError:
    return ValueError(
        f"`grads` does not match `params`: {problem}. Take the gradient with respect "
        "to the model, as `eqx.filter_grad` does."
    )


def _gradient(path: KeyPath, grad: Any, weight: Any, per_example: bool) -> Any:
    if grad is None or (eqx.is_array(grad) and grad.dtype == jax.dtypes.float0):
        return None
    if not eqx.is_inexact_array(weight):
        if isinstance(weight, float | complex) and eqx.is_array(grad):
            raise ValueError(
                f"{quoted(path)} has a gradient, but is a Python number and would never"
                " be trained. Make it an array with `jnp.asarray`, or differentiate "
                "with `eqx.filter_grad` to leave it out."
            )
        return None
    if not eqx.is_array_like(grad):
        raise _mismatch(f"it has a {type(grad).__name__} at {quoted(path)}")
    grad = jnp.asarray(grad)
    if weight.shape not in (grad.shape, grad.shape[per_example:]):
        raise _mismatch(
            f"at {quoted(path)} the gradient has shape {grad.shape} and the weight has "
            f"shape {weight.shape}"
        )
    if jnp.iscomplexobj(grad) and not jnp.iscomplexobj(weight):
        raise _mismatch(f"at {quoted(path)} the gradient is complex, the weight real")
    is_alike = jnp.iscomplexobj(grad) == jnp.iscomplexobj(weight)
    return (
        grad if is_alike and eqx.is_inexact_array(grad) else grad.astype(weight.dtype)
    )


def aligned(grads: PyTree, params: PyTree, per_example: bool = False) -> PyTree:
    """`grads` in the structure of `params`, with a hole where a leaf is untouched.

    With `per_example` they may have a leading axis, and `check_reduced` must follow.
    """
    given = dict(jax.tree.leaves_with_path(grads, is_leaf=is_none))
    known = nodes(params)
    for path, grad in given.items():
        if grad is None:
            continue
        if path not in known:
            raise _mismatch(f"it has a leaf at {quoted(path)}, and `params` has none")
        if not jax.tree_util.all_leaves([known[path]], is_leaf=is_none):
            kind = type(known[path]).__name__
            raise _mismatch(f"it has a leaf at {quoted(path)}, `params` a {kind}")

    def find(path: KeyPath, weight: Any) -> Any:
        root = ancestor(path, given)
        if root is None and eqx.is_inexact_array(weight):
            raise _mismatch(f"it has nothing for {quoted(path)}, not even None")
        grad = None if root is None else given[root]
        return _gradient(path, grad, weight, per_example)

    return jax.tree.map_with_path(find, params)


def check_reduced(grads: PyTree, params: PyTree, new: PyTree, old: PyTree) -> None:
    """Refuse per-example gradients whose axis is left in the results or the state."""
    shapes = {path: jnp.shape(x) for path, x in leaves(old).items()}
    if any(shapes.get(p, jnp.shape(x)) != jnp.shape(x) for p, x in leaves(new).items()):
        aligned(grads, params)


def _outline(state: PyTree) -> dict[KeyPath, str]:
    """The classes and shapes in a state, without what `migrate` may have added."""
    outline, added = {}, set()
    for path, node in nodes(state).items():
        if added and ancestor(path, added) is not None:
            continue
        if isinstance(node, AbstractCountedState) and node.start:
            added.add((*path, GetAttrKey("start")))
        is_named_tuple = isinstance(node, tuple) and type(node) is not tuple
        if isinstance(node, AbstractState) or is_named_tuple:
            outline[path] = type(node).__name__
        elif eqx.is_array_like(node) or isinstance(node, jax.ShapeDtypeStruct):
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


def check_kind(state: PyTree, fresh: PyTree) -> None:
    """Check `state` against a `fresh` one for another model, by their classes alone."""
    ours = (p for p, node in nodes(fresh).items() if isinstance(node, AbstractState))
    _compare(state, _outline(state), _outline(fresh), ours)


def with_state(grads: PyTree, state: PyTree, fresh: PyTree) -> PyTree:
    """Check `state` against a `fresh` one that was made from the gradients.

    Without `params` the state may know more leaves than the gradients show. And where
    it has a hole, the weight is not trained, so that gradient is dropped.
    """
    got, want = _outline(state), _outline(fresh)
    holes = {path for path, node in nodes(state).items() if node is None}
    known, untrained = leaves(grads), {}
    for path in want.keys() & holes:
        tails = (path[n:] for n in range(len(path)))
        if (leaf := next((tail for tail in tails if tail in known), None)) is not None:
            untrained[path] = leaf
    # A hole for every leaf is no integer array, but another optimizer's state.
    if set(untrained.values()) == known.keys():
        untrained = {}
    _compare(state, got, want, (path for path in want if path not in untrained))
    return without(grads, set(untrained.values()))
