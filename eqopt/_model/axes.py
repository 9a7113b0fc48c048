"""Where a weight's axes lie in an array that is made from it.

A reshape joins and splits axes, so each axis of the array is a product of factors, and
each factor is all or part of one axis of a weight. A `(heads, dim, out)` weight that
is reshaped to `(heads * dim, out)` has two factors in its first axis.

`moved` says what each primitive that only rearranges an array does to the factors.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.extend.core import JaxprEqn

Shape: TypeAlias = tuple[int, ...]


class Label(NamedTuple):
    """One axis of one weight. Weights are numbered in the order of the leaves."""

    weight: int
    axis: int


JOINED = Label(-1, -1)
"""Labels an axis along which several weights lie side by side."""


class Factor(NamedTuple):
    """All or part of an axis.

    Attributes:
        is_shard: It is one device's share, which a reshape keeps even at size 1.
        is_outer: It is one side of an outer product of activations.
    """

    size: int
    label: Label | None = None
    is_shard: bool = False
    is_outer: bool = False


Axis: TypeAlias = tuple[Factor, ...]
Origins: TypeAlias = tuple[Axis, ...]
"""The factors of each axis of an array."""


def unlabelled(shape: Shape) -> Origins:
    return tuple((Factor(size),) for size in shape)


def size_of(axis: Axis) -> int:
    return math.prod(factor.size for factor in axis)


def is_labelled(axis: Axis) -> bool:
    return any(factor.label is not None for factor in axis)


def weight_axes(axes: Iterable[Axis]) -> frozenset[int]:
    """The weight's own axes that lie in these."""
    labels = (factor.label for axis in axes for factor in axis)
    return frozenset(x.axis for x in labels if x is not None and x != JOINED)


def broadcast(origins: Origins, shape: Shape, to: Sequence[int]) -> Origins:
    """With axis `i` at `to[i]`. An axis that is repeated is no longer the weight's."""
    new = list(unlabelled(shape))
    for axis, position in zip(origins, to, strict=True):
        if size_of(axis) == shape[position]:
            new[position] = axis
    return tuple(new)


def resized(origins: Origins, shape: Shape) -> Origins | None:
    """After a slice or a pad; `None` if that cuts across joined axes."""
    new = []
    for axis, size in zip(origins, shape, strict=True):
        first, *rest = axis or (Factor(1),)
        inner = size_of(tuple(rest))
        if inner and size % inner == 0:
            new.append((first._replace(size=size // inner), *rest))
        elif len(weight_axes([axis])) > 1:
            return None
        else:
            new.append((Factor(size, next((x.label for x in axis if x.label), None)),))
    return tuple(new)


def sharded(origins: Origins, shape: Shape) -> Origins | None:
    """On entering or leaving a `shard_map`."""
    new = resized(origins, shape)
    return new and tuple(
        (now[0]._replace(is_shard=True), *now[1:]) if size_of(was) != size else now
        for was, now, size in zip(origins, new, shape, strict=True)
    )


def _reshaped(origins: Origins, shape: Shape) -> Origins | None:
    left = [
        x
        for axis in reversed(origins)
        for x in reversed(axis)
        if x.size != 1 or x.is_shard
    ]
    new = []
    for size in shape:
        axis = []
        while size > 1:
            factor = left.pop()
            taken = math.gcd(size, factor.size)
            if taken not in (size, factor.size):  # as from (2, 3) to (3, 2)
                return None
            if taken < factor.size:
                left.append(factor._replace(size=factor.size // taken))
            axis.append(factor._replace(size=taken))
            size //= taken
        new.append(tuple(axis))
    return tuple(new)


def without(origins: Origins, axes: Iterable[int]) -> Origins:
    gone = set(axes)
    return tuple(axis for i, axis in enumerate(origins) if i not in gone)


def crossed(origins: Origins, shared: Sequence[int]) -> Origins:
    """Those of an outer product, whose two operands both have the `shared` axes."""
    return tuple(
        axis if i in shared else tuple(x._replace(is_outer=True) for x in axis)
        for i, axis in enumerate(origins)
    )


def joined_along(origins: Origins, position: int, size: int) -> Origins:
    """With a new axis, along which other weights lie beside this one."""
    return (*origins[:position], (Factor(size, JOINED),), *origins[position:])


def _concatenated(origins: Origins, shape: Shape, position: int) -> Origins | None:
    if is_labelled(origins[position]):
        return resized(origins, shape)
    return joined_along(without(origins, [position]), position, shape[position])


def _gathered(origins: Origins, shape: Shape, numbers: Any) -> Origins | None:
    """The axes of the slices that are gathered, beside those of their indices."""
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = resized(without(origins, gone), tuple(shape[i] for i in numbers.offset_dims))
    if kept is None:
        return None
    new = list(broadcast(kept, shape, numbers.offset_dims))
    others = [i for i in range(len(shape)) if i not in numbers.offset_dims]
    for axis, index in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        new[others[index]] = origins[axis]
    return tuple(new)


def moved(eqn: JaxprEqn, origins: Origins, shape: Shape) -> Origins | None:
    """The origins of a result of `shape`, or `None` where they cannot be told."""
    params = eqn.params
    if 0 in shape:
        return unlabelled(shape)
    match eqn.primitive.name:
        case "transpose":
            return tuple(origins[i] for i in params["permutation"])
        case "reshape":
            order = params["dimensions"] or range(len(origins))
            return _reshaped(tuple(origins[i] for i in order), shape)
        case "broadcast_in_dim":
            return broadcast(origins, shape, params["broadcast_dimensions"])
        case "squeeze":
            return without(origins, params["dimensions"])
        case "unstack":
            return without(origins, [params["axis"]])
        case "stack":
            return joined_along(origins, params["axis"], shape[params["axis"]])
        case "concatenate":
            return _concatenated(origins, shape, params["dimension"])
        case "gather":
            return _gathered(origins, shape, params["dimension_numbers"])
        case "tile":
            pairs = zip(params["reps"], origins, strict=True)
            return tuple((Factor(n), *axis) if n > 1 else axis for n, axis in pairs)
    return resized(origins, shape) if len(origins) == len(shape) else None
