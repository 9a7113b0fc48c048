"""The parts of an optimizer's state that are laid out as the model is."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax
import optax

from .._precision.quantized import Quantized
from .._typing import PyTree, checked


@runtime_checkable
class _Initable(Protocol):
    @property
    def init(self) -> Callable[..., Any]: ...


def _placeholder() -> PyTree:
    """Optax's leafless stand-in for a model, which its own wrappers recognise."""
    seen = []
    optax.tree_map_params(lambda params: seen.append(params) or (), lambda x: x, ())
    return seen[0]


def map_param_trees(
    init: Callable[[PyTree], PyTree],
    fn: Callable[..., PyTree],
    state: PyTree,
    *rest: PyTree,
    other: Callable[[PyTree], PyTree] = lambda tree: tree,
    summaries: bool = True,
) -> PyTree:
    """Call `fn` on each model-like tree in `state` and in the states `rest`.

    They are found where `init` puts its argument. `other` gets all else, including,
    unless `summaries`, the trees whose arrays do not have their weights' shapes.
    """
    placeholder = _placeholder()

    def is_hole(x: Any) -> bool:
        return x is None or isinstance(x, type(placeholder))

    def hide_summaries(tree: PyTree) -> PyTree:
        def is_module(x: Any) -> bool:
            return x is not tree and isinstance(x, eqx.Module)

        tree = jax.tree.map(
            lambda x: hide_summaries(x) if is_module(x) else x, tree, is_leaf=is_module
        )
        fields = dataclasses.fields(tree) if isinstance(tree, eqx.Module) else ()
        hidden = [f.name for f in fields if not f.metadata.get("like_params", True)]
        return dataclasses.replace(tree, **dict.fromkeys(hidden)) if hidden else tree

    def visit(mark: Any, tree: PyTree, *others: PyTree) -> PyTree:
        return fn(tree, *others) if isinstance(mark, type(placeholder)) else other(tree)

    template = eqx.filter_eval_shape(init, placeholder)
    template = template if summaries else hide_summaries(template)
    return jax.tree.map(visit, template, state, *rest, is_leaf=is_hole)


@checked
def tree_map_params(
    opt: _Initable | Callable[[PyTree], PyTree],
    f: Callable[..., Any],
    state: PyTree,
    *rest: PyTree,
    transform_non_params: Callable[[Any], Any] | None = None,
    is_leaf: Callable[[Any], bool] | None = None,
) -> PyTree:
    """Map `f` over the arrays of a state that are shaped like the parameters.

    It sees through every wrapper and through Optax's transformations. Holes left by
    masks stay as they are.

    Args:
        opt: The optimizer, or its `init` function.
        f: Called with an array of the state and the matching entries of `rest`.
        state: A state of `opt`.
        *rest: Trees with the whole model's structure, such as shardings.
        transform_non_params: Called on every other array, such as a count or the
            scales of an int8 state.
        is_leaf: As in `jax.tree.map`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.Adam(0.1), {"a": jnp.ones(2)}
        >>> state = eqopt.tree.tree_map_params(
        ...     opt, lambda x, y: x + y, opt.init(w), {"a": 3.0}
        ... )
        >>> print(state.mu["a"], state.count)
        [3. 3.] 0
    """

    def stops(x: Any) -> bool:
        is_hole = x is None or isinstance(x, optax.MaskedNode)
        is_whole = isinstance(x, Quantized) or (is_leaf is not None and is_leaf(x))
        return is_hole or is_whole

    def on_leaf(x: Any, *others: Any) -> Any:
        if x is None or isinstance(x, optax.MaskedNode):
            return f(x, *others) if is_leaf is not None and is_leaf(x) else x
        if isinstance(x, Quantized):
            codes = f(x.codes, *others)
            return dataclasses.replace(x, codes=codes, scales=other(x.scales))
        return f(x, *others)

    def other(tree: PyTree) -> PyTree:
        return jax.tree.map(transform_non_params or (lambda x: x), tree)

    return map_param_trees(
        opt.init if isinstance(opt, _Initable) else opt,
        lambda tree: jax.tree.map(on_leaf, tree, *rest, is_leaf=stops),
        state,
        other=other,
        summaries=False,
    )
