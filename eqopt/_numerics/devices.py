"""Divide a stack of matrices among the devices of a mesh."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from .._typing import PyTree

_WHOLE = PartitionSpec()


def mesh_of(tree: PyTree) -> AbstractMesh | None:
    """The mesh of these arrays, unless there is nothing to do on it.

    That is so if a `shard_map` has taken all its axes, or they are Auto and one long.
    """
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    return next(
        (mesh for mesh in meshes if mesh.explicit_axes or _size(mesh) > 1), None
    )


def _axes(mesh: AbstractMesh) -> tuple[str, ...]:
    return tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)


def _size(mesh: AbstractMesh) -> int:
    return math.prod(mesh.shape[axis] for axis in _axes(mesh))


def is_even(n: int, mesh: AbstractMesh) -> bool:
    return n % _size(mesh) == 0


def _spec(x: Array, mesh: AbstractMesh, first: int = 0) -> PartitionSpec:
    """All devices along one axis of `x`: the earliest from `first` that allows it."""
    axis = next((i for i in range(first, x.ndim) if is_even(x.shape[i], mesh)), None)
    return _WHOLE if axis is None else PartitionSpec(*[None] * axis, _axes(mesh))


def _constrained(x: Array, mesh: AbstractMesh, spec: PartitionSpec) -> Array:
    return lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def spread(x: Array, mesh: AbstractMesh | None) -> Array:
    """`x` split over the whole mesh, as `stacked` takes and returns what it keeps."""
    if mesh is None:
        return x
    spec = _spec(x, mesh)
    if not mesh.explicit_axes:
        return _constrained(x, mesh, spec)
    spec = PartitionSpec(*(axes and mesh.explicit_axes for axes in spec))
    return jax.sharding.reshard(x, NamedSharding(mesh, spec))


def neutral(x: Array, mesh: AbstractMesh | None) -> Array:
    """`x` made whole, if the mesh has Auto axes.

    Along those, a weight's layout is unknown while tracing, and XLA would let the
    layout of a stack spread to the weight and its momentum.
    """
    if mesh is None or not mesh.auto_axes:
        return x
    # A new value, since `x` may be the momentum itself, which must stay where it is.
    return _constrained(lax.optimization_barrier(x), mesh_of(x) or mesh, _WHOLE)


def automatically(
    fn: Callable[..., PyTree], like: PyTree, mesh: AbstractMesh | None
) -> Callable[..., PyTree]:
    """`fn`, free to reshape arrays on Explicit axes. Its results lie as `like`."""
    if mesh is None or not mesh.explicit_axes:
        return fn
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, like)

    def run(*args: PyTree) -> PyTree:
        with jax.sharding.use_abstract_mesh(mesh):
            axes = mesh.explicit_axes
            return jax.sharding.auto_axes(fn, axes=axes, out_sharding=specs)(*args)

    return run


def _joined(batches: list[PyTree], spare: int = 0) -> PyTree:
    """One stack. It is padded with a real matrix, as zeros make a singular factor."""

    def join(*xs: Array) -> Array:
        return jnp.concatenate([*xs, jnp.repeat(xs[0][:1], spare, 0)] if spare else xs)

    return jax.tree.map(join, *batches)


def _cut(stack: PyTree, likes: list[PyTree]) -> list[PyTree]:
    """The inverse of `_joined`."""
    if not jax.tree.leaves(stack):
        return likes
    ends = np.cumsum([0, *(len(jax.tree.leaves(x)[0]) for x in likes)])
    return [
        jax.tree.map(lambda x, i=i: x[ends[i] : ends[i + 1]], stack)
        for i in range(len(likes))
    ]


def stacked(
    fn: Callable[[PyTree, PyTree, PyTree], tuple[Array, PyTree]],
    shared: PyTree,
    passing: list[PyTree],
    kept: list[PyTree],
) -> tuple[list[Array], list[PyTree]]:
    """Run `fn(shared, passing, kept) -> (result, kept)` on several batches at once.

    Every array of a batch counts matrices along its first axis, and the result is
    shaped like the first array of `passing`. Each device gets a share of the matrices.
    """
    mesh = mesh_of((passing, kept))
    if mesh is None:
        result, new = fn(shared, _joined(passing), _joined(kept))
        return _cut(result, passing), _cut(new, kept)

    # XLA finds the move between two layouts only when it involves one axis at a time,
    # and otherwise gathers everything. So it is left just the move to slices of rows.
    axes, size = _axes(mesh), _size(mesh)
    spare = -sum(len(jax.tree.leaves(batch)[0]) for batch in passing) % size
    rows = jax.tree.map(lambda x: _spec(x, mesh, first=1), passing)
    homes = jax.tree.map(lambda x: _spec(x, mesh), kept)
    outs = [jax.tree.leaves(specs)[0] for specs in rows]

    def collect(x: Array, spec: PartitionSpec) -> Array:
        if spec == _WHOLE:
            return x.reshape(size, -1, *x.shape[1:])[lax.axis_index(axes)]
        axis = len(spec) - 1
        return lax.all_to_all(x, axes, 0, axis, tiled=True) if axis else x

    def send_back(x: Array, spec: PartitionSpec) -> Array:
        if spec == _WHOLE:
            return lax.all_gather(x, axes, tiled=True)
        axis = len(spec) - 1
        return lax.all_to_all(x, axes, axis, 0, tiled=True) if axis else x

    def on_device(shared: PyTree, passing: list[PyTree], kept: list[PyTree]) -> PyTree:
        stacks = _joined(passing, spare), _joined(kept, spare)
        results = fn(shared, *jax.tree.map(collect, stacks, (rows[0], homes[0])))
        result, new = jax.tree.map(send_back, results, (outs[0], homes[0]))
        return _cut(result, passing), _cut(new, kept)

    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(_WHOLE, rows, homes),
        out_specs=(outs, homes),
        axis_names=set(axes),
        check_vma=False,
    )(shared, passing, kept)
