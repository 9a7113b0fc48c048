"""Lining gradients up with the weights, and saying where they do not fit."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.trees import ancestor, is_none, leaves, nnx_variables, nodes, quoted
from .._typing import KeyPath, Params, PyTree, Updates
from .order import OrderError
from .traits import within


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


def aligned(grads: Updates, params: Params, per_example: bool = False) -> PyTree:
    """`grads` in the structure of `params`, with `None` where a leaf is untouched.

    With `per_example` they may have a leading axis, and `check_reduced` must follow.
    """
    given = dict(jax.tree.leaves_with_path(grads, is_leaf=is_none))
    known, untrained = nodes(params), nnx_variables(params)
    for path, grad in given.items():
        if grad is None:
            continue
        if path not in known:
            raise _mismatch(f"it has a leaf at {quoted(path)}, and `params` has none")
        if not jax.tree_util.all_leaves([known[path]], is_leaf=is_none):
            kind = type(known[path]).__name__
            raise _mismatch(f"it has a leaf at {quoted(path)}, `params` a {kind}")

    def find(path: KeyPath, weight: Any) -> Any:
        if path in untrained:
            return None
        root = ancestor(path, given)
        if root is None and eqx.is_inexact_array(weight):
            raise _mismatch(f"it has nothing for {quoted(path)}, not even None")
        grad = None if root is None else given[root]
        return _gradient(path, grad, weight, per_example)

    return jax.tree.map_with_path(find, params)


def conjugated(
    grads: Updates, extra: dict[str, Any], conjugate: bool | None
) -> tuple[Updates, dict[str, Any]]:
    """Complex gradients that point uphill, also among the extra arguments."""
    found = [path for path, x in leaves(grads).items() if jnp.iscomplexobj(x)]
    if conjugate not in (None, True, False) or (found and conjugate is None):
        what = f"The gradient of {quoted(found[0])} is complex. " if found else ""
        raise ValueError(
            f"{what}Pass `conjugate=True` for gradients as JAX gives them, or "
            "`conjugate=False` if you have conjugated them, as Optax expects."
        )
    if not (found and conjugate):
        return grads, extra

    def conj(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.conj() if eqx.is_inexact_array(x) else x, tree)

    new = {"grad": conj(extra["grad"])} if "grad" in extra else {}
    if (grad_fn := extra.get("grad_fn")) is not None:
        new["grad_fn"] = lambda *args: conj(grad_fn(*args))
    return conj(grads), extra | new


def check_reduced(
    optimizer: Any, grads: Updates, params: Params, new: PyTree, old: PyTree
) -> None:
    """Refuse a leading axis of the gradients that is left in the results or state."""
    shapes = {path: jnp.shape(x) for path, x in leaves(old).items()}
    if all(shapes.get(p, jnp.shape(x)) == jnp.shape(x) for p, x in leaves(new).items()):
        return
    for name in (type(x).__name__ for x in within(optimizer) if x.takes_stacked):
        raise OrderError(
            f"A stage meets the gradients of several losses before {name} has combined "
            f"them. Put {name} outside all others: `Chain({name}(), ...)`."
        )
    aligned(grads, params)


def integer_zeros(grads: PyTree, params: PyTree) -> PyTree:
    """Zeros for the integer arrays with a gradient, as `optax.apply_updates` needs."""
    given = leaves(grads)

    def zeros(path: KeyPath, x: Any) -> Array | None:
        is_integer = eqx.is_array(x) and any(
            jnp.issubdtype(x.dtype, kind) for kind in (jnp.integer, jnp.bool_)
        )
        return jnp.zeros_like(x) if is_integer and path in given else None

    return jax.tree.map_with_path(zeros, params)


def check_results(weights: Params, params: Params) -> None:
    """Refuse new weights that a stage has broadcast to another shape."""
    old = leaves(params)
    for path, new in leaves(weights).items():
        if new.shape != old[path].shape:
            raise ValueError(
                f"A stage gave a result of shape {new.shape} for {quoted(path)}, whose "
                f"shape is {old[path].shape}."
            )
