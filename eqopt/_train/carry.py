"""What one training step hands to the next."""

from typing import Any, NamedTuple

import equinox as eqx
import jax

from .._numerics.trees import trainable
from .._typing import OptState, PyTree


def is_layers(x: Any) -> bool:
    return isinstance(x, eqx.nn.State)


class Carry(NamedTuple):
    """The user's model, split once where training is entered, and a state for it.

    Attributes:
        model: What the loss is differentiated for, and the optimizer steps.
        layers: The state of layers such as batch norm, if the user's model is a pair
            from `eqx.nn.make_with_state`.
        state: The optimizer's.
    """

    model: PyTree
    layers: eqx.nn.State | None
    state: OptState

    @staticmethod
    def of(model: PyTree, state: OptState = None) -> "Carry":
        is_pair = type(model) is tuple and len(model) == 2 and is_layers(model[1])
        return Carry(*model, state) if is_pair else Carry(model, None, state)

    @property
    def joined(self) -> PyTree:
        """The model, in the form in which the user gave it."""
        return self.model if self.layers is None else (self.model, self.layers)

    def check_trainable(self) -> None:
        if not jax.tree.leaves(trainable(self.model)):
            raise ValueError(
                "Nothing is trainable: `model` has no floating-point array. Make Python"
                " numbers arrays with `jnp.asarray`, and a class an `eqx.Module`."
            )
