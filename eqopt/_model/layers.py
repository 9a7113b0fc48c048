"""The one reading of a model: which axes stack layers, and what each array is."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx

from .._numerics.trees import ancestor, dotted, leaves, nodes, trainable
from .._typing import KeyPath, PyTree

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


def _is_paramax(node: Any, name: str = "AbstractUnwrappable") -> bool:
    """By name, since eqopt does not depend on Paramax."""
    bases = (x for x in type(node).__mro__ if x.__module__.startswith("paramax"))
    return isinstance(node, eqx.Module) and any(x.__name__ == name for x in bases)


class Place(NamedTuple):
    """What one array is in its model.

    Attributes:
        layer: The layer of Equinox's that it is a field of, if any.
        stacked: How many of its leading axes count layers.
        is_matrix: Whether it has two or more axes of its own. A convolution's bias,
            `(out, 1, 1)`, and a gain have them only so as to broadcast.
    """

    layer: Any
    stacked: int
    is_matrix: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Reading:
    """A model, and the numbers of stacked axes that the user has stated for it."""

    model: PyTree
    stated: Mapping[KeyPath, int] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def nodes(self) -> dict[KeyPath, Any]:
        return nodes(self.model)

    @functools.cached_property
    def weights(self) -> dict[KeyPath, Any]:
        return leaves(trainable(self.model))

    @functools.cached_property
    def untrainable(self) -> frozenset[KeyPath]:
        """The weights that Paramax keeps gradients from."""
        roots = {p for p, x in self.nodes.items() if _is_paramax(x, "NonTrainable")}
        inside = (p for p in self.weights if roots and ancestor(p, roots) is not None)
        return frozenset(inside)

    @functools.cached_property
    def places(self) -> dict[KeyPath, Place]:
        known = self._in_layers()
        stacked = self._beside(known) | {p: x.stacked for p, x in known.items()}
        stacked |= self.stated

        def place(path: KeyPath, x: Any) -> Place:
            own = x.shape[(n := stacked.get(path, 0)) :]
            layer, _, may_be_matrix = known.get(path, (None, 0, True))
            return Place(layer, n, len(own) >= 2 and may_be_matrix)

        return {path: place(path, x) for path, x in self.weights.items()} | self._tied(
            stacked
        )

    def _in_layers(self) -> dict[KeyPath, Place]:
        """The arrays of known layers, also where Paramax has wrapped a field."""
        wrappers = {path for path, node in self.nodes.items() if _is_paramax(node)}
        fields = defaultdict(list)
        for path in self.weights:
            ends = range(len(path), 0, -1) if wrappers else [len(path)]
            for field in (
                path[:n] for n in ends if n == len(path) or path[:n] in wrappers
            ):
                if _rank(self.nodes[field[:-1]], dotted(field[-1:])) is not None:
                    fields[field].append(path)
                    break

        found, depths = {}, {}
        # Plain fields come first, since a wrapped one may have any number of axes.
        for field in sorted(fields, key=wrappers.__contains__):
            layer, name = self.nodes[field[:-1]], dotted(field[-1:])
            rank = _rank(layer, name) or 0
            main = max(fields[field], key=lambda path: self.weights[path].size)
            stacked = max(self.weights[main].ndim - rank, 0)
            depth = depths.setdefault(field[:-1], stacked)
            stacked = depth if field in wrappers else stacked
            for path in fields[field]:
                own = self.weights[path].shape[stacked:]
                if path == main and (field == path or len(own) == rank):
                    is_gain = name == "bias" or isinstance(layer, nn.WeightNorm)
                    is_norm = isinstance(layer, nn.LayerNorm | nn.RMSNorm)
                    found[path] = Place(layer, stacked, is_norm or not is_gain)
                else:  # a factor of the weight, or its gain
                    found[path] = Place(None, stacked, sum(n > 1 for n in own) > 1)
        return found

    def _beside(self, known: dict[KeyPath, Place]) -> dict[KeyPath, int]:
        """A Module is stacked if its layers are, and its arrays all share the axes."""
        if not any(place.stacked for place in known.values()):
            return {}
        members, found = defaultdict(list), {}
        for path in self.weights:
            for module in (path[:n] for n in range(len(path))):
                if isinstance(self.nodes[module], eqx.Module):
                    members[module].append(path)
        for paths in members.values():
            n = min((known[path].stacked for path in paths if path in known), default=0)
            while len({self.weights[path].shape[:n] for path in paths}) > 1:
                n -= 1
            found |= {path: max(n, found.get(path, 0)) for path in paths}
        return found

    def _tied(self, stacked: Mapping[KeyPath, int]) -> dict[KeyPath, Place]:
        """A head whose weight `Shared` also lends to an embedding is that embedding."""
        found = {}
        for root in (
            p for p, node in self.nodes.items() if isinstance(node, nn.Shared)
        ):
            inside = {p: x for p, x in self.nodes.items() if p[: len(root)] == root}
            tables = {
                (x.num_embeddings, x.embedding_size): x
                for x in inside.values()
                if isinstance(x, nn.Embedding) and not leaves(trainable(x))
            }
            for path in inside.keys() & self.weights.keys():
                n = stacked.get(path, 0)
                if (table := tables.get(self.weights[path].shape[n:])) is not None:
                    found[path] = Place(table, n, True)
        return found


def as_reading(model: PyTree) -> Reading:
    """What is passed from stage to stage as the model may be either."""
    return model if isinstance(model, Reading) else Reading(model)
