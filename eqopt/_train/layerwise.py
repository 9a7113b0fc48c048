"""A loss that says where its layers are."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from .._fields.checked import AbstractChecked
from .._model.layers import as_reading
from .._model.masks import AbstractSelector, picked
from .._model.picks import under
from .._numerics.trees import ancestor, leaves, quoted
from .._typing import KeyPath, PyTree
from .microbatches import Inputs, is_key


class Blocks(NamedTuple):
    """A model's layers: one `node` of stacked arrays, or a list of them.

    Attributes:
        root: The path of `node` in the model.
        depth: The number of layers.
    """

    root: KeyPath
    node: PyTree
    depth: int
    is_stacked: bool


def with_keys(inputs: Inputs, number: Any) -> Inputs:
    """`inputs` with new random keys, which differ with `number`."""

    def renewed(path: KeyPath, x: Any) -> Any:
        is_random = eqx.is_array(x) and is_key(path, x)
        return jax.random.fold_in(x, number) if is_random else x

    return jax.tree.map_with_path(renewed, inputs)


def _is_list(node: PyTree) -> bool:
    """A tuple with an array in it is one stacked layer, such as `(weights, biases)`."""
    is_tuple = type(node) is tuple and not any(map(eqx.is_array, node))
    return is_tuple or type(node) is list


class Layerwise(AbstractChecked):
    """A loss in three parts, which recomputes each layer in the backward pass.

    It is an ordinary loss, `loss(model, *args, **kwargs)`, with gradient checkpointing.
    With `make_step(..., in_backward=True)` each layer is also stepped as soon as its
    gradient exists, so that the whole gradient is never in memory.

    All three functions get the loss's other arguments. Each random key among those is
    replaced by a new one for `before`, for each layer, and for `after`.

    Args:
        layers: A selector that names one node of the model. That is a list of layers,
            or a layer whose arrays are stacked along their first axis.
        before: `before(model, *args) -> x`, where `x` is an array or a tree of arrays.
            A weight that every layer uses can travel in `x`.
        layer: `layer(block, x, *args) -> x`, for one layer.
        after: `after(model, x, *args) -> value`, or `(value, aux)` with `has_aux`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> loss = eqopt.Layerwise(
        ...     eqopt.select.path("blocks"),
        ...     before=lambda model, x: x * model["gain"],
        ...     layer=lambda block, x, _: x * block,
        ...     after=lambda model, x, _: x**2 / 2,
        ... )
        >>> model = {"gain": jnp.ones(()), "blocks": jnp.array([1.0, 2.0])}
        >>> opt = eqopt.SGD(0.125)
        >>> step = eqopt.make_step(loss, opt, in_backward=True)
        >>> model, state, value = step(model, opt.init(model), 1.0)
        >>> print(value, model["blocks"])
        2.0 [0.5  1.75]
    """

    layers: AbstractSelector = eqx.field(static=True)
    before: Callable[..., Any]
    layer: Callable[..., Any]
    after: Callable[..., Any]

    def __call__(self, model: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        blocks, inputs = self._blocks(model), (args, kwargs)
        x, _ = self._forward(blocks, self._before(model, inputs), inputs)
        return self._after(model, x, inputs)

    def _before(self, model: PyTree, inputs: Inputs) -> PyTree:
        args, kwargs = with_keys(inputs, 0)
        return self.before(model, *args, **kwargs)

    def _after(self, model: PyTree, x: PyTree, inputs: Inputs) -> Any:
        args, kwargs = with_keys(inputs, 1)
        return self.after(model, x, *args, **kwargs)

    def _layer(self, block: PyTree, x: PyTree, inputs: Inputs, number: Any) -> PyTree:
        args, kwargs = with_keys(inputs, 2 + number)
        return self.layer(block, x, *args, **kwargs)

    def _forward(
        self, blocks: Blocks, x: PyTree, inputs: Inputs
    ) -> tuple[PyTree, PyTree]:
        """The last layer's result, and the layers' inputs, in a stack or a list."""
        if not blocks.is_stacked:
            given = []
            for number, block in enumerate(blocks.node):
                given.append(x)
                x = eqx.filter_checkpoint(self._layer)(block, x, inputs, number)
            return x, given
        arrays, static = eqx.partition(blocks.node, eqx.is_array)

        def advance(x: PyTree, layer: tuple[PyTree, Any]) -> tuple[PyTree, PyTree]:
            return self._layer(eqx.combine(layer[0], static), x, inputs, layer[1]), x

        # In a loop XLA cannot share the two computations anyway.
        advance = jax.checkpoint(advance, prevent_cse=False)
        return lax.scan(advance, x, (arrays, jnp.arange(blocks.depth)))

    def _blocks(self, model: PyTree) -> Blocks:
        reading = as_reading(model)
        named, picks = self.layers._roots(reading), picked(self.layers, reading)
        roots = [p for p in named if not p or ancestor(p[:-1], named) is None]
        is_whole = {p for p, x in picks.items() if x is True} == under(
            roots, reading
        ).keys()
        if len(roots) != 1 or not is_whole:
            raise ValueError(
                f"Layerwise: `layers` must name one whole node of the model, as "
                f"`select.path('blocks')` does, but {self.layers} does not. Name the "
                "list or the stack that holds the layers."
            )
        root, node = roots[0], reading.nodes[roots[0]]
        if isinstance(node, eqx.nn.Sequential):
            root, node = (*root, jax.tree_util.GetAttrKey("layers")), node.layers
        if _is_list(node):
            return Blocks(root, node, len(node), False)
        arrays = leaves(eqx.filter(node, eqx.is_array))
        shapes: dict[str, Any] = {
            quoted(root + path): x.shape for path, x in arrays.items()
        }
        shapes = shapes or {quoted(root): ()}
        first, depth = next(iter(shapes.items()))
        for name, shape in shapes.items():
            if not shape or shape[0] != depth[0]:
                other = "" if name == first else f", and {first} has {depth}"
                raise ValueError(
                    f"Layerwise: {quoted(root)} is not a list, so the first axis of "
                    f"each array in it must count the layers, but {name} has shape "
                    f"{shape}{other}. Stack the layers, or put them in a list."
                )
        return Blocks(root, node, depth[0], True)
