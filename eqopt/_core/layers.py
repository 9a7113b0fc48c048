"""What Equinox's layers say about the axes of their arrays."""

from typing import Any

import equinox as eqx

from .._typing import KeyPath, PyTree
from .trees import dotted, leaves, nodes, trainable

nn = eqx.nn


def _rank(layer: Any, field: str) -> int | None:
    """The number of axes of `layer.field` when the layer is not stacked."""
    is_weight = field.startswith("weight")
    match layer:
        case nn.Linear() | nn.Embedding() | nn.GRUCell() | nn.LSTMCell():
            return 2 if is_weight else 1
        case nn.Conv() | nn.ConvTranspose():
            return layer.num_spatial_dims + (2 if is_weight else 1)
        case nn.LayerNorm() | nn.RMSNorm():
            return len(layer.shape)
        case nn.GroupNorm() | nn.BatchNorm() | nn.PReLU():
            return 1
        case nn.WeightNorm():
            return 0 if layer.axis is None else _rank(layer.layer, layer.weight_name)
    return None


def owners(model: PyTree) -> dict[KeyPath, tuple[Any, int]]:
    """For each array of a known layer: that layer, and its number of stacked axes."""
    everything = nodes(model)
    found = {}
    for path, array in leaves(trainable(model)).items():
        layer = everything[path[:-1]]
        if (rank := _rank(layer, dotted(path[-1:]))) is not None:
            found[path] = layer, max(array.ndim - rank, 0)
    return found


def matrices(model: PyTree) -> frozenset[KeyPath]:
    """The leaves with two or more axes of their own.

    A convolution's bias, `(out, 1, 1)`, and `WeightNorm`'s gain have them only so as to
    broadcast.
    """
    known = owners(model)

    def is_matrix(path: KeyPath, array: Any) -> bool:
        layer, stacked = known.get(path, (None, 0))
        is_conv = isinstance(layer, nn.Conv | nn.ConvTranspose)
        if is_conv and dotted(path[-1:]) == "bias":
            return False
        return array.ndim - stacked >= 2 and not isinstance(layer, nn.WeightNorm)

    arrays = leaves(trainable(model))
    return frozenset(path for path, array in arrays.items() if is_matrix(path, array))
