"""The step inside the backward pass.

The forward pass keeps each layer's input. The backward pass recomputes one layer,
takes its gradient, steps it, and drops that gradient before it goes on. The weights
that only `after` reads are stepped first, and those that `before` reads last, with the
sum of both gradients if they are tied.

A clip or a guard needs a sum over all layers before it can step any. An earlier
backward pass then runs the optimizer only as far as that sum, and writes nothing: XLA
drops the rest of that pass's work, as no result reads it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._numerics.dependence import NOISE, Dependence, Walk
from .._numerics.norm import norm
from .._numerics.piece import Measure, Piece
from .._numerics.trees import leaves, only, quoted
from .._typing import KeyPath, PyTree
from .layerwise import Layerwise
from .loss import Loss, times
from .microbatches import Inputs
from .pieces import BothSides, Held, Pieces
from .stacks import along_layers, copied_out, layer_of, with_layer

Act: TypeAlias = Callable[
    [Sequence[KeyPath], Sequence[Any], Sequence[Held], Piece],
    tuple[list[Held] | None, list[Array]],
]
"""From a piece's paths, gradients and `held` to the next `held`, if any, and sums."""


def _read_by(
    fn: Callable[[PyTree], PyTree], model: PyTree, paths: Container[KeyPath]
) -> set[Any]:
    """Those of `paths` whose weights reach the result of `fn(model)`."""
    free = only(model, paths)
    jaxpr = jax.make_jaxpr(lambda free: fn(eqx.combine(free, model)))(free)
    inputs = [Dependence(frozenset([path])) for path in leaves(free)]
    found = Walk(for_gradients=True)(jaxpr, inputs)
    return {path for x in found for path in x.labels} - {NOISE}


def _conjugated(grads: PyTree) -> dict[KeyPath, Array]:
    return leaves(jax.tree.map(jnp.conj, grads))


class Backward:
    """The forward pass of a `Layerwise` loss, from which backward passes can start.

    Attributes:
        stacks: The leaves with a gradient that are stepped one layer at a time.
    """

    def __init__(
        self,
        loss: Loss,
        model: PyTree,
        inputs: Inputs,
        moving: set[KeyPath],
        scale: Array | None,
    ):
        fn = loss.fn
        assert isinstance(fn, Layerwise)
        self._fn, self._inputs, self._blocks = fn, inputs, fn._blocks(model)
        root = self._blocks.root
        self._inside = [
            p for p in leaves(only(model, moving)) if p[: len(root)] == root
        ]
        self.stacks = frozenset(self._inside if self._blocks.is_stacked else ())
        outside = moving.difference(self._inside)

        def before(model: PyTree) -> PyTree:
            return fn._before(model, inputs)

        def after(model: PyTree, x: PyTree) -> tuple[Array, tuple[Array, Any]]:
            last = dataclasses.replace(
                loss, fn=lambda m: fn._after(m, x, inputs), in_backward=False
            )
            value, (_, aux) = last(model, None, ((), {}))
            return value if scale is None else times(value, scale), (value, aux)

        early = _read_by(before, model, moving)
        x, self._pull_before = eqx.filter_vjp(
            lambda free: before(eqx.combine(free, model)), only(model, early & outside)
        )
        x, self._given = self._forward(x)
        late = _read_by(lambda model: after(model, x)[0], model, moving)
        for path in (p for p in self._inside if p in early | late):
            raise ValueError(
                f"With `in_backward` a layer is stepped as soon as its own gradient is "
                f"known, but `{'before' if path in early else 'after'}` reads "
                f"{quoted(path)} too. Use it in `layer`, and add a penalty up in `x`."
            )
        scaled, pull_after, (self.value, self.aux) = eqx.filter_vjp(
            lambda free, x: after(eqx.combine(free, model), x),
            only(model, outside),
            x,
            has_aux=True,
        )
        grads, self._dx = pull_after(jnp.ones_like(scaled))
        self._late = {
            p: g for p, g in _conjugated(grads).items() if p in late or p not in early
        }
        self._early = early
        self._tied: dict[KeyPath, Array] = {}

    def _forward(self, x: PyTree) -> tuple[PyTree, PyTree]:
        """`Layerwise._forward`, in whose scan an older XLA widens whole stacks."""
        blocks = self._blocks
        if not blocks.is_stacked or jax.__version_info__ >= (0, 12):
            return self._fn._forward(blocks, x, self._inputs)
        arrays, static = eqx.partition(blocks.node, eqx.is_array)
        arrays, _ = along_layers(arrays)

        def advance(x: PyTree, number: Array) -> tuple[PyTree, PyTree]:
            own = copied_out(arrays, number, blocks.depth)
            block = eqx.combine(jax.tree.map(lambda w: w[0], own), static)
            return self._fn._layer(block, x, self._inputs, number), x

        return lax.scan(advance, x, jnp.arange(blocks.depth))

    def run(
        self, act: Act, held: Mapping[KeyPath, Held], indices: Mapping[KeyPath, Array]
    ) -> tuple[dict[KeyPath, Held], list[Array]]:
        """One backward pass. Returns the next `held`, and each sum over all pieces."""
        held, parts = dict(held), []

        def visit(paths: list[KeyPath], grads: Mapping[KeyPath, Any], dx: Any) -> Any:
            # The barriers finish each piece before the next is begun.
            found = [*map(grads.get, paths)]
            weights = [held[p].weight if p in grads else None for p in paths]
            found, weights, dx = lax.optimization_barrier((found, weights, dx))
            own = [
                held[p] if w is None else held[p]._replace(weight=w)
                for p, w in zip(paths, weights, strict=True)
            ]
            new, sums = act(paths, found, own, Piece(indices))
            if new is None:
                sums, dx = lax.optimization_barrier((sums, dx))
            new, dx = lax.optimization_barrier((new, dx))
            held.update(zip(paths, new or (), strict=False))
            parts.append(sums)
            return dx

        head = [path for path in self._late if path not in self._early]
        dx, blocks = visit(head, self._late, self._dx), self._blocks
        if blocks.is_stacked:
            dx, new, sums = self._through_stack(
                act, [held[p] for p in self._inside], dx
            )
            held.update(zip(self._inside, new or (), strict=False))
            parts.append(sums)
        for number in () if blocks.is_stacked else reversed(range(blocks.depth)):
            root = (*blocks.root, jax.tree_util.SequenceKey(number))
            paths = [p for p in self._inside if p[: len(root)] == root]
            block = blocks.node[number]
            arrays, x, dx = lax.optimization_barrier(
                (eqx.filter(block, eqx.is_array), self._given[number], dx)
            )
            block = eqx.combine(arrays, block)
            grads, dx = self._gradient(block, root, paths, x, dx, number)
            dx = visit(paths, grads, dx)
        grads = _conjugated(*self._pull_before(dx))
        # Summed in the first pass only, so that the sum can take the place of a term.
        self._tied = self._tied or {
            path: x + self._late[path]
            for path, x in grads.items()
            if path in self._late
        }
        done = {*head, *self._inside}
        first = [path for path in held if path not in done]
        visit(first, grads | self._tied, None)
        return held, [_total(xs) for xs in zip(*parts, strict=True)]

    def _gradient(
        self,
        block: PyTree,
        root: KeyPath,
        paths: Sequence[KeyPath],
        x: PyTree,
        dx: PyTree,
        number: Any,
    ) -> tuple[dict[KeyPath, Array], PyTree]:
        """The gradients of one layer's leaves at `paths`, and of its input."""

        def layer(free: PyTree, x: PyTree) -> PyTree:
            return self._fn._layer(eqx.combine(free, block), x, self._inputs, number)

        free = only(block, {path[len(root) :] for path in paths})
        grads, dx = eqx.filter_vjp(layer, free, x)[1](dx)
        return {root + path: g for path, g in _conjugated(grads).items()}, dx

    def _through_stack(
        self, act: Act, held: list[Held], dx: PyTree
    ) -> tuple[PyTree, list[Held] | None, list[Array]]:
        (root, node, depth, _), paths, is_written = self._blocks, self._inside, []

        def retreat(carry: tuple[PyTree, list[Held]], layer: Any) -> Any:
            # The stacks are in the carry, since a scan's outputs are new arrays. The
            # barriers keep XLA from widening whole stacks in place of their slices.
            (dx, stacks), (number, x) = carry, layer
            own = copied_out(stacks, number, depth)
            weights = {p: x.weight for p, x in zip(paths, own, strict=True)}

            def sliced(path: KeyPath, x: Any) -> Any:
                if root + path in weights:
                    return weights[root + path][0]
                return layer_of(x, number, depth)[0] if eqx.is_array(x) else x

            block = jax.tree.map_with_path(sliced, node)
            found, dx = self._gradient(block, root, paths, x, dx, number)
            grads, dx = lax.optimization_barrier(([found[p][None] for p in paths], dx))
            piece = Piece({path: number[None] for path in paths}, number)
            new, sums = act(paths, grads, own, piece)
            is_written.append(new is not None)
            if new is not None:
                stacks = with_layer(stacks, lax.optimization_barrier(new), number)
            return (dx, stacks), sums

        stacks, restore = along_layers(held)
        layers = jnp.arange(depth), self._given
        (dx, stacks), sums = lax.scan(retreat, (dx, stacks), layers, reverse=True)
        return dx, restore(stacks) if any(is_written) else None, sums


def _total(parts: Sequence[Array]) -> Array:
    """The whole's norm, count or finiteness, from those of the pieces."""
    joined = jnp.concatenate([*map(jnp.ravel, parts)])
    if eqx.is_inexact_array(joined):
        return norm(joined)
    return joined.all() if joined.dtype == bool else joined.sum(dtype=joined.dtype)


def _pooled(
    piece: Piece, pieces: Pieces, totals: Mapping[int, Array], found: dict[int, Array]
) -> Piece:
    """`piece`, whose sums over the tree are `totals`, or else are noted in `found`."""
    numbers = itertools.count()

    def pool(measure: Measure, tree: PyTree) -> Array:
        if not pieces.is_like_weights(tree):
            return measure(tree)
        if (number := next(numbers)) in totals:
            return totals[number]
        # A pass keeps nothing that depends on a sum which is not yet known.
        return found.setdefault(number, measure(tree))

    return dataclasses.replace(piece, pool=pool)


def step_in_backward(
    backward: Backward,
    pieces: Pieces,
    held: Mapping[KeyPath, Held],
    indices: Mapping[KeyPath, Array],
    passes: Sequence[int],
) -> tuple[dict[KeyPath, Held], PyTree, Array]:
    """Take the sums that the stages need, each in its pass, and then the step.

    Returns the next `held`, the rest of the state, and the gradient's norm.
    """
    totals, shared = {}, None

    def add_up(due: list[int], paths: Any, grads: Any, own: Any, piece: Piece) -> Any:
        piece = _pooled(piece, pieces, totals, found := {})
        pieces.step(paths, grads, own, piece, BothSides)
        return None, [found[i] for i in due]

    def step(paths: Any, grads: Any, own: Any, piece: Piece) -> Any:
        nonlocal shared  # the last piece's, which is in no loop
        piece = _pooled(piece, pieces, totals, found := {})
        new, shared = pieces.step(paths, grads, own, piece)
        if found:
            raise ValueError(
                "A stage takes a norm of the whole tree on the second side of a branch,"
                " where `in_backward` cannot follow it. Take it before the branch."
            )
        return new, [norm(grads)]  # which XLA drops unless a loop logs it

    for turn in sorted(set(passes)):
        due = [i for i, n in enumerate(passes) if n == turn]
        _, sums = backward.run(functools.partial(add_up, due), held, indices)
        totals.update(zip(due, sums, strict=True))
    new, (size,) = backward.run(step, held, indices)
    return new, shared, size
