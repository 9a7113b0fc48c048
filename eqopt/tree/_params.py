"""The parts of an optimizer's state that are laid out as the model is."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax
import optax

from .._optax.bridge import placeholder
from .._precision.quantized import Quantized
from .._protocol.state import AbstractState, Role, fields_of
from .._typing import PyTree, checked


@runtime_checkable
class _Initable(Protocol):
    @property
    def init(self) -> Callable[..., Any]: ...


def _marks(init: Callable[[PyTree], PyTree]) -> PyTree:
    """A fresh state, with a mark where `init` puts a tree that is like the weights."""

    def without_summaries(tree: PyTree) -> PyTree:
        def is_inner(x: Any) -> bool:
            return x is not tree and isinstance(x, AbstractState)

        tree = jax.tree.map(
            lambda x: without_summaries(x) if is_inner(x) else x, tree, is_leaf=is_inner
        )
        hidden = dict.fromkeys(fields_of(tree, Role.SUMMARY))
        return dataclasses.replace(tree, **hidden) if hidden else tree

    return without_summaries(eqx.filter_eval_shape(init, placeholder()))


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

    It sees through every wrapper and through Optax's transformations. Entries that a
    mask has left as `None` are unchanged.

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
        >>> opt = eqopt.Adam(0.1)
        >>> w = {"a": jnp.ones(2)}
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

    def visit(mark: Any, tree: PyTree) -> PyTree:
        if isinstance(mark, kind):
            return jax.tree.map(on_leaf, tree, *rest, is_leaf=stops)
        return other(tree)

    kind = type(placeholder())
    marks = _marks(opt.init if isinstance(opt, _Initable) else opt)
    return jax.tree.map(
        visit, marks, state, is_leaf=lambda x: x is None or isinstance(x, kind)
    )
