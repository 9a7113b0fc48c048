import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jaxtyping import Array

from .._bases.wrapper import AbstractWrapper
from .._core.arrays import cast_like, widen
from .._core.bridge import OptaxLike, as_optimizer
from .._core.call import Call, Want, no_direction
from .._core.masks import AbstractSelector, is_uniform
from .._core.optimizer import AbstractOptimizer, within
from .._core.trees import leaves, quoted
from .._core.walk import Part
from .._typing import PyTree
from ..tree import tree_ravel

State = TypeVar("State")


def ravel(tree: PyTree) -> tuple[Array, Callable[[Array], PyTree]]:
    """One vector of at least float32, in which 16-bit leaves lose nothing."""
    return tree_ravel(jax.tree.map(widen, tree))


def _needs_leaves(stage: AbstractOptimizer[Any]) -> bool:
    values = (getattr(stage, field.name) for field in dataclasses.fields(stage))
    masks = (value for value in values if isinstance(value, AbstractSelector))
    return not stage.flattenable or not all(map(is_uniform, masks))


class Flatten(AbstractWrapper[State]):
    """Run `inner` on all leaves joined into one vector.

    For very many small leaves this is faster, and compiles faster. Every leaf must have
    a gradient. The state is `inner`'s, for that vector.

    Args:
        inner: An elementwise optimizer without masks, or an Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Flatten(eqopt.Adam(1e-3))
        >>> opt.init([jnp.ones(2), jnp.ones((2, 3))]).mu.shape
        (8,)
    """

    inner: AbstractOptimizer[Any]

    def __init__(self, inner: AbstractOptimizer[State] | OptaxLike):
        self.inner = as_optimizer(inner)

    def __check_init__(self) -> None:
        for stage in filter(_needs_leaves, within(self.inner)):
            raise ValueError(
                f"Flatten hides the leaves and their shapes, which "
                f"{type(stage).__name__} or its mask needs. Put Flatten inside it, or "
                "leave it out. An elementwise rule of your own can set `flattenable`."
            )

    def _init(self, params: PyTree, model: PyTree, key: Array | None) -> State:
        vector, _ = ravel(params)
        return self.inner._init(vector, vector, key)

    def _apply(
        self, grads: PyTree, state: State, params: PyTree, call: Call
    ) -> tuple[PyTree, State]:
        if call.want is Want.STEPS:
            raise no_direction()
        given = leaves(grads)
        for path in leaves(params):
            if path not in given:
                raise ValueError(
                    f"Flatten needs a gradient for every leaf, but {quoted(path)} has "
                    "None. To keep it still, put a `Freeze` outside the `Flatten`."
                )
        vector, unravel = ravel(params)
        inner_call = dataclasses.replace(call, extra=call.extra_for(params))
        inner_call = inner_call.through(lambda grad: ravel(grad)[0], unravel)
        inner_call = dataclasses.replace(inner_call, want=Want.UPDATES, model=vector)
        update, state = self.inner._apply(ravel(grads)[0], state, vector, inner_call)
        if update is None:
            return jax.tree.map(lambda _: None, params), state
        return call.emit(unravel(cast_like(update, vector)), params), state

    def _parts(self, state: State, params: PyTree, model: PyTree) -> Sequence[Part]:
        return [Part(self.inner, state, params)]
