"""What one training step hands to the next."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
from jax.tree_util import DictKey

from .._numerics.arrays import cast_like
from .._numerics.trees import (
    ancestor,
    is_none,
    leaves,
    nnx_variables,
    nodes,
    quoted,
    trainable,
    without,
)
from .._protocol.walk import Child, is_frozen, stages_by_leaf
from .._typing import KeyPath, OptState, PyTree


def is_layers(x: Any) -> bool:
    return isinstance(x, eqx.nn.State)


class Variables(eqx.Module):
    """The arrays of a Flax NNX Module that are not trained, but that a call may change.

    They are batch statistics and the counters of random streams. NNX changes them in
    place, so the loss is called on a copy of the Module, from which they are read back.
    """

    paths: tuple[KeyPath, ...] = eqx.field(static=True)
    arrays: tuple[Any, ...]

    def into(self, model: PyTree) -> PyTree:
        """A new Module, with the variables in the holes that `model` has for them."""
        given = dict(zip(self.paths, self.arrays, strict=True))
        return jax.tree.map_with_path(given.get, model, is_leaf=is_none)

    def call(
        self, fn: Callable[..., Any], model: PyTree, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, "Variables"]:
        """The result of `fn` on the whole Module, and the variables after it."""
        result = fn(whole := self.into(model), *args, **kwargs)
        found, olds = leaves(whole), zip(self.paths, self.arrays, strict=True)
        return result, Variables(self.paths, tuple(_like(found[p], x) for p, x in olds))


Layers: TypeAlias = eqx.nn.State | Variables | None


def _like(new: Any, old: Any) -> Any:
    return cast_like(new, old) if eqx.is_inexact_array(old) else new


def _check_unshared(model: PyTree) -> None:
    """As a pytree, a Module has a copy of a shared variable in each of its places."""
    seen: dict[int, KeyPath] = {}
    cls = sys.modules["flax.nnx"].Variable
    for path, node in jax.tree.leaves_with_path(model, lambda x: isinstance(x, cls)):
        if isinstance(node, cls) and seen.setdefault(id(node), path) != path:
            raise ValueError(
                f"{quoted(seen[id(node)])} and {quoted(path)} are one variable, which "
                "training the Module whole would split in two. Train the `State` from "
                "`nnx.split`, and call `nnx.merge` in the loss, or use `nnx.Optimizer`."
            )


def check_batch_stats(top: Child, model: PyTree) -> None:
    """Refuse to train Linen's running statistics, which in a dict look like weights."""
    roots = {
        (*path, DictKey("batch_stats"))
        for path, node in nodes(model).items()
        if isinstance(node, Mapping) and {"params", "batch_stats"} <= node.keys()
    }
    if not roots:
        return
    for path, journey in stages_by_leaf(top, model).items():
        if ancestor(path, roots) is not None and not is_frozen(journey):
            raise ValueError(
                f"{quoted(path)} is a running statistic, but would be trained as a "
                'weight. Train only `variables["params"]`. To update the statistics, '
                "pass the pair `(params, stats)`, with `stats` an `eqx.nn.State`: see "
                "docs/layouts.md. To keep them fixed, use "
                '`eqopt.Freeze(opt, select.path("batch_stats"))`.'
            )


class Carry(NamedTuple):
    """The user's model, split once where training is entered, and a state for it.

    Attributes:
        model: What the loss is differentiated for, and the optimizer steps.
        layers: The state of layers such as batch norm, if the user's model is a pair
            from `eqx.nn.make_with_state`, or an NNX Module's other variables.
        state: The optimizer's.
    """

    model: PyTree
    layers: Layers
    state: OptState

    @staticmethod
    def of(model: PyTree, state: OptState = None) -> "Carry":
        is_pair = type(model) is tuple and len(model) == 2 and is_layers(model[1])
        if is_pair:
            return Carry(model[0], model[1], state)
        if "flax.nnx" not in sys.modules:  # this runs at each call of a step
            return Carry(model, None, state)
        _check_unshared(model)
        others = nnx_variables(model)
        found = {path: x for path, x in leaves(model).items() if path in others}
        if not found:
            return Carry(model, None, state)
        layers = Variables(tuple(found), tuple(found.values()))
        return Carry(without(model, found), layers, state)

    @property
    def joined(self) -> PyTree:
        """The model, in the form in which the user gave it."""
        if isinstance(self.layers, Variables):
            return self.layers.into(self.model)
        return self.model if self.layers is None else (self.model, self.layers)

    def check_trainable(self) -> None:
        if not jax.tree.leaves(trainable(self.model)):
            raise ValueError(
                "Nothing is trainable: `model` has no floating-point array. Make Python"
                " numbers arrays with `jnp.asarray`, and a class an `eqx.Module`."
            )
