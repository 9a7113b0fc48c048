"""A tree as one vector, and back."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Shaped

from .._typing import PyTree, checked, promoting


class _Slot(NamedTuple):
    """A leaf that lives in the vector."""

    shape: tuple[int, ...]
    dtype: np.dtype
    spec: PartitionSpec


class _Kept(NamedTuple):
    """A leaf that does not."""

    value: Any


class _Node(NamedTuple):
    """A JAX or optree structure, and the layouts of its leaves."""

    treedef: Any
    children: tuple["_Node | _Slot | _Kept", ...]


def _spec(x: ArrayLike) -> PartitionSpec:
    """How `x` is split over Explicit mesh axes; empty if it is not."""
    spec = jax.typeof(x).sharding.spec
    return spec if any(spec) else PartitionSpec()


def _reshard(x: Array, spec: PartitionSpec) -> Array:
    mesh = jax.typeof(x).sharding.mesh
    if not mesh.explicit_axes or _spec(x) == spec:
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, spec))


def _cast(x: Array, dtype: np.dtype) -> Array:
    return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _split_many(sizes: tuple[int, ...], flat: Array) -> list[Array]:
    # XLA compiles one kernel for each constant offset. With the offsets hidden, pieces
    # of one size share a kernel: 1,000 leaves compile nine times faster on a CPU.
    starts = lax.optimization_barrier(list(np.cumsum((0, *sizes[:-1]), dtype=np.int32)))
    return [
        lax.dynamic_slice(flat, (start,), (size,), allow_negative_indices=False)
        for start, size in zip(starts, sizes, strict=True)
    ]


@_split_many.defjvp
def _split_many_jvp(
    sizes: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[list[Array], list[Array]]:
    # A split transposes to one concatenation, but each slice to a whole vector.
    return _split_many(sizes, *primals), list(lax.split(*tangents, sizes))


def _split(sizes: tuple[int, ...], flat: Array) -> list[Array]:
    if len(sizes) > 32 and flat.size < 2**31 and eqx.is_inexact_array(flat):
        return _split_many(sizes, flat)
    return list(lax.split(flat, sizes)) if sizes else []


@jtu.register_static
@dataclasses.dataclass(frozen=True)
class _Unravel:
    layout: _Node = dataclasses.field(repr=False)
    sizes: tuple[int, ...]
    dtype: np.dtype | None  # what the vector must have, if the leaves' dtypes differ

    def __call__(self, flat: ArrayLike) -> PyTree:
        flat = jnp.asarray(flat)
        if flat.shape != (sum(self.sizes),):
            raise ValueError(
                f"`unravel` needs a vector of shape {(sum(self.sizes),)}, but got "
                f"shape {flat.shape}."
            )
        if self.dtype is not None and flat.dtype != self.dtype:
            raise ValueError(
                f"The tree has leaves of several dtypes, so `unravel` needs a vector "
                f"of dtype {self.dtype}, but got {flat.dtype}. Cast it with `astype`."
            )
        pieces = _split(self.sizes, _reshard(flat, PartitionSpec()))
        return self._build(self.layout, iter(pieces))

    def _build(self, layout: _Node | _Slot | _Kept, pieces: Iterator[Array]) -> PyTree:
        if isinstance(layout, _Node):
            children = [self._build(child, pieces) for child in layout.children]
            return layout.treedef.unflatten(children)
        if isinstance(layout, _Kept):
            return layout.value
        leaf = next(pieces).reshape(layout.shape)
        if self.dtype is not None:
            leaf = _cast(leaf, layout.dtype)
        return _reshard(leaf, layout.spec)


def _is_optree_node(x: Any, namespace: str) -> bool:
    if not namespace:
        return False
    import optree

    entry = optree.register_pytree_node.get(type(x), namespace=namespace)
    return entry is not None and entry.kind == optree.PyTreeKind.CUSTOM


@checked
@promoting
def tree_ravel(
    tree: Any,
    is_leaf: Callable[[Any], bool] | None = None,
    *,
    none_is_leaf: bool = False,
    namespace: str = "",
) -> tuple[Shaped[Array, " size"], Callable[[ArrayLike], Any]]:
    """Join the arrays and Python numbers of `tree` into one vector.

    Other leaves, such as an activation function, stay out of the vector and come back
    as they were. Arrays split over Explicit mesh axes give a replicated vector, and
    come back split as they were. `ravel_pytree` is another name for this function.

    Args:
        tree: Any tree.
        is_leaf: True for the nodes that should not be opened.
        none_is_leaf: Whether `None` is a leaf of no elements instead of an empty node.
            The vector is the same either way.
        namespace: If not empty, the types registered with optree in this namespace are
            opened too. This needs `eqopt[optree]`.

    Returns:
        The vector, which has the leaves' promoted dtype, and `unravel`, which turns
        such a vector into a tree. If all leaves have one dtype, `unravel` takes any
        dtype and keeps it; otherwise it needs the vector's, and restores each leaf's.
        It is hashable and equal for equal layouts, so it does not cause a recompile.

    Examples:
        >>> import jax.numpy as jnp
        >>> from eqopt.tree import tree_ravel
        >>> flat, unravel = tree_ravel({"a": jnp.eye(2), "b": 5.0, "name": "x"})
        >>> flat.tolist()
        [1.0, 0.0, 0.0, 1.0, 5.0]
        >>> tree = unravel(2 * flat)
        >>> float(tree["b"]), tree["name"]
        (10.0, 'x')
    """
    arrays: list[Array] = []

    def is_closed(x: Any) -> bool:
        return (none_is_leaf and x is None) or (is_leaf is not None and is_leaf(x))

    def open_tree(root: jtu.KeyPath, x: Any) -> _Node:
        leaves, treedef = jax.tree.flatten_with_path(
            x, lambda y: is_closed(y) or _is_optree_node(y, namespace)
        )
        return _Node(treedef, tuple(visit(root + path, y) for path, y in leaves))

    def visit(path: jtu.KeyPath, x: Any) -> _Node | _Slot | _Kept:
        if _is_optree_node(x, namespace) and not is_closed(x):
            import optree

            children, treedef = optree.tree_flatten(
                x, lambda y: y is not x, namespace=namespace
            )
            layouts = (
                open_tree((*path, jtu.FlattenedIndexKey(i)), child)
                for i, child in enumerate(children)
            )
            return _Node(treedef, tuple(layouts))
        if not eqx.is_array_like(x):
            return _Kept(x)
        dtype = jax.typeof(x).dtype
        if not (jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool_):
            raise TypeError(
                f"`tree{jtu.keystr(path)}` has dtype {dtype}, which a vector of "
                "numbers cannot hold. Leave it out with `eqx.filter`."
            )
        array = x if isinstance(x, Array) else jnp.asarray(x)
        arrays.append(_reshard(array, PartitionSpec()))
        return _Slot(array.shape, dtype, _spec(array))

    layout = open_tree((), tree)
    sizes = tuple(x.size for x in arrays)
    dtypes = {x.dtype for x in arrays}
    dtype = jnp.result_type(*dtypes or [jnp.float32])
    pieces = [lax.reshape(x, (x.size,)).astype(dtype) for x in arrays]
    flat = jnp.concatenate(pieces) if pieces else jnp.zeros(0, dtype)
    return flat, _Unravel(layout, sizes, dtype if len(dtypes) > 1 else None)


ravel_pytree = tree_ravel
