"""The one reading of a model: which axes stack layers, and what each array is.

The evidence is, from the weakest: an array's shape, its name, the class of its layer,
how the loss uses it, and what the user states. `Reading.places` weighs these.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx

from .._numerics.trees import ancestor, dotted, leaves, nodes, trainable
from .._typing import KeyPath, PyTree
from .lining import inverse, lined_up, transposed
from .places import Axes, Place, by_name, by_shape, is_from, others
from .uses import Finding

nn = eqx.nn

TRACE_IT = "`opt = eqopt.WithLayout(opt, eqopt.trace_layout(loss, model, batch))`"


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
    return isinstance(node, eqx.Module) and is_from("paramax", node, name)


class _Field(NamedTuple):
    """An array in one of Equinox's layers.

    Attributes:
        layer: That layer, or `None` for a factor or a gain of a wrapped weight.
        stacked: How many of its leading axes count layers.
        is_weight: False for a bias or a gain, whatever axes it has to broadcast with.
    """

    layer: Any
    stacked: int
    is_weight: bool = True

    def place(self, ndim: int, stack: Axes) -> Place:
        own, layer = others(ndim, stack), self.layer
        is_norm = isinstance(layer, nn.LayerNorm | nn.RMSNorm)
        if is_norm or not self.is_weight or len(own) < 2:
            return Place("vector", "layer", stack, own)
        if isinstance(layer, nn.Conv | nn.ConvTranspose):
            return Place("matrix", "layer", stack, own[:1], own[1:], own[2:])
        kind = "embedding" if isinstance(layer, nn.Embedding) else "matrix"
        return Place(kind, "layer", stack, own[-2:-1], own[-1:])


def _restacked(place: Place, stack: Axes, ndim: int) -> Place | None:
    """`place` with these axes as its stack, if it has sides left beside them."""
    if place.kind == "vector":
        return place._replace(stack=stack, out_axes=others(ndim, stack))
    rows, columns, window = (
        tuple(axis for axis in axes if axis not in stack)
        for axes in (place.out_axes, place.in_axes, place.window)
    )
    new = place._replace(stack=stack, out_axes=rows, in_axes=columns, window=window)
    return new if rows and columns else None


def _overrules(traced: Place, is_sure: bool, usual: Place) -> bool:
    """Whether the trace knows better than a layer's class or a name.

    Those say more than a use that is elementwise, as of a table that is only sliced,
    or than one that the walk cannot follow.
    """
    if not set(traced.stack) <= set(usual.stack):
        return True
    if traced.kind == "embedding":
        is_same = usual.kind == "embedding" and usual.out_axes == traced.out_axes
        return usual.kind != "vector" and not is_same
    if traced.kind != "matrix" or not is_sure or usual.kind == "embedding":
        return False
    return set(traced.in_axes) - set(usual.stack) != set(usual.in_axes)


@dataclasses.dataclass(frozen=True, eq=False)
class Reading:
    """A model, and what is known about its arrays.

    Attributes:
        stated: The numbers of stacked axes that the user has stated.
        traced: What the loss has shown of each weight, if it has been traced.
        is_final: Whether `traced` holds even inside a `WithLayout`, to check that one.
        settled: For a model inside an Optax transformation, the reading from outside.
        orders: The order in which the stages see the axes of a weight, for those whose
            layers `WithLayout` has moved to the front.
    """

    model: PyTree
    stated: Mapping[KeyPath, int] = dataclasses.field(default_factory=dict)
    traced: Mapping[KeyPath, Finding] | None = None
    is_final: bool = False
    settled: Mapping[KeyPath, Place] = dataclasses.field(default_factory=dict)
    orders: Mapping[KeyPath, Axes] = dataclasses.field(default_factory=dict)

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
        return {
            path: self.settled.get(path) or self._place(path) for path in self.weights
        }

    @functools.cached_property
    def wide_norms(self) -> frozenset[KeyPath]:
        """The gains and biases of Equinox's norms over two or more axes."""
        return frozenset(
            path
            for path, field in self._fields.items()
            if isinstance(field.layer, nn.LayerNorm | nn.RMSNorm)
            and len(self.places[path].out_axes) > 1
        )

    def origin(self, path: KeyPath) -> str:
        """What the reading of a weight comes from, in words."""
        finding = (self.traced or {}).get(path)
        if finding is not None and finding.place is None:
            return "unused by the loss"
        place = self.places[path]
        is_traced = place.source == "trace" or place.is_head
        return "from the trace" if is_traced else f"from its {place.source}"

    def order(self, path: KeyPath) -> Axes:
        """The axes of a weight, with those that count layers first."""
        stack = self.places[path].stack
        return stack + others(self.weights[path].ndim, stack)

    def layers_first(self, path: KeyPath) -> tuple[int, ...]:
        """The shape of a weight, likewise."""
        return tuple(self.weights[path].shape[axis] for axis in self.order(path))

    def along_layers(self, x: Any, path: KeyPath) -> Any:
        """`x`, whose first axes count layers, lined up with the stored weight."""
        order = self.order(path)
        return transposed(lined_up(x, len(order)), inverse(order))

    @functools.cached_property
    def reordered(self) -> "Reading":
        """The reading for stages that see each weight with its layers first."""
        orders = ((path, self.order(path)) for path in self.weights)
        moved = {path: x for path, x in orders if x != tuple(sorted(x))}
        return self if moved == self.orders else dataclasses.replace(self, orders=moved)

    @functools.cached_property
    def seen_places(self) -> dict[KeyPath, Place]:
        """`places`, with the axes numbered as the stages see them."""
        moved = {p: self.places[p].transposed(x) for p, x in self.orders.items()}
        return self.places | moved

    def as_seen(self, x: Any, path: KeyPath) -> Any:
        """What broadcasts against the stored weight, for the weight that stages see."""
        return transposed(x, self.orders[path]) if path in self.orders else x

    def _place(self, path: KeyPath) -> Place:
        ndim, finding = self.weights[path].ndim, (self.traced or {}).get(path)
        stack = tuple(range(self._stacked.get(path, 0)))
        usual = self._untraced(path, stack)
        if finding is None:
            return usual
        traced, is_sure = finding
        if traced is None:  # its gradient is zero, so there is nothing to get wrong
            vector = Place("vector", "shape", stack, others(ndim, stack))
            return vector if usual.kind == "unknown" else usual
        is_missed = not traced.stack and not set(stack) & set(traced.in_axes)
        if path in self.stated or is_missed:
            traced = _restacked(traced, stack, ndim) or usual
        elif usual.source != "layer":
            usual = self._untraced(path, traced.stack)
        if usual.source == "shape" or _overrules(traced, is_sure, usual):
            return traced
        return usual._replace(is_head=traced.is_head and usual.kind == "matrix")

    def _untraced(self, path: KeyPath, stack: Axes) -> Place:
        shape, field = self.weights[path].shape, self._fields.get(path)
        if field is not None and field.layer is not None:
            return field.place(len(shape), stack)
        place = by_name(path, self.nodes, stack) or by_shape(shape, stack)
        is_gain = field is not None and place.kind == "vector"  # of a wrapped weight
        return place._replace(source="layer") if is_gain else place

    @functools.cached_property
    def _stacked(self) -> dict[KeyPath, int]:
        """How many leading axes count layers, as far as that is known with no trace."""
        known = self._in_layers
        found = self._beside(known) | {path: x.stacked for path, x in known.items()}
        return found | dict(self.stated)

    @functools.cached_property
    def _fields(self) -> dict[KeyPath, _Field]:
        return self._in_layers | self._tied(self._stacked)

    @functools.cached_property
    def _in_layers(self) -> dict[KeyPath, _Field]:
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
                    found[path] = _Field(layer, stacked, not is_gain)
                else:  # a factor of the weight, or its gain
                    found[path] = _Field(None, stacked)
        return found

    def _beside(self, known: dict[KeyPath, _Field]) -> dict[KeyPath, int]:
        """A Module is stacked if its layers are, and its arrays all share the axes."""
        if not any(field.stacked for field in known.values()):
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

    def _tied(self, stacked: Mapping[KeyPath, int]) -> dict[KeyPath, _Field]:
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
                    found[path] = _Field(table, n)
        return found


def as_reading(model: PyTree) -> Reading:
    """What is passed from stage to stage as the model may be either."""
    return model if isinstance(model, Reading) else Reading(model)
