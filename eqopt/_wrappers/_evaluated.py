"""What wrappers share that keep a second set of weights."""

import abc
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp

from .._bases.wrapper import AbstractWrapper
from .._core.arrays import cast_like
from .._core.optimizer import AbstractOptimizer
from .._core.trees import leaves, without
from .._core.walk import Part, is_frozen, journeys
from .._typing import PyTree

State = TypeVar("State")


class AbstractEvaluated(AbstractWrapper[State]):
    """A wrapper under which the weights to evaluate are not the ones in the model."""

    _owns_weights: ClassVar[bool] = True
    # If not, it only undoes a detour, and an average further in has the last word.
    _averages: ClassVar[bool] = True

    @abc.abstractmethod
    def _evaluated(self, state: State, params: PyTree) -> PyTree:
        """The weights to evaluate, with holes where they are the model's."""


def unfrozen(
    inner: AbstractOptimizer[Any], state: Any, params: PyTree, model: PyTree
) -> PyTree:
    """`params` without the leaves that `inner` freezes, which need no second copy."""
    met = journeys(Part(inner, state, params), model)
    return without(params, {path for path in met if is_frozen(met[path])})


def restarted(
    optimizer: AbstractOptimizer[Any], state: Any, params: PyTree, model: PyTree
) -> Any:
    """A fresh state that can take the place of `state`, also after a `migrate`."""
    fresh = leaves(optimizer._init(params, model, None))
    return jax.tree.map_with_path(
        lambda path, x: cast_like(
            fresh[path] if path in fresh else jnp.zeros_like(x), x
        ),
        state,
    )
