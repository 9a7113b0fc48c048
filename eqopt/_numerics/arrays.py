"""Where an array lies and how wide it is."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike

from .._typing import PyTree
from .memory import is_on_host


def working_dtype(x: Any) -> jnp.dtype:
    """The dtype of arithmetic on `x`: float32 for anything narrower."""
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    return jnp.dtype(jnp.float32) if dtype.itemsize < 4 else dtype


def widen(x: ArrayLike) -> Array:
    """`x` in at least float32."""
    return jnp.asarray(x, working_dtype(x))


def as_operand(weight: Array) -> Array:
    """A weight to compute with: in at least float32, and 0 where it is infinite.

    An attention mask holds -inf, of which a decay, a norm or a difference would make
    NaN. Whatever is computed for such an element is dropped when the weight is written.
    """
    wide = widen(weight)
    return jax.lax.select(jnp.isinf(wide), jnp.zeros_like(wide), wide)


def keeping_infinite(new: Array, weight: Array) -> Array:
    """`new` in the dtype of `weight`, and `weight` itself where that is infinite."""
    new = cast_like(new, weight)
    return (
        jnp.where(jnp.isinf(weight), weight, new) if new.shape == weight.shape else new
    )


def checksum(tree: PyTree) -> Array:
    """A hash of a tree's floating-point values that does not depend on their order."""

    def total(x: Array) -> Array:
        values = jax.lax.stop_gradient(jnp.real(x)).astype(jnp.float32)
        bits = jax.lax.bitcast_convert_type(values, jnp.uint32)
        return (bits ^ (bits >> 15)).sum(dtype=jnp.uint32)

    return sum(map(total, jax.tree.leaves(tree)), jnp.uint32(0))


def placed(x: Array, reference: Array) -> Array:
    """`x`, split over explicit mesh axes as `reference` is."""
    sharding = jax.typeof(reference).sharding
    is_there = tuple(jax.typeof(x).sharding.spec) == tuple(sharding.spec)
    if is_there or jnp.ndim(x) != reference.ndim:  # a wrong shape has its own error
        return x
    if sharding.mesh.empty:
        sharding = NamedSharding(jax.typeof(x).sharding.mesh, PartitionSpec())
    return jax.sharding.reshard(x, sharding)


def placed_leading(x: Array, reference: Array) -> Array:
    """`x`, split over explicit mesh axes as those of `reference` that it shares are."""
    sharding = jax.typeof(reference).sharding
    if not any(sharding.spec):
        return x
    pairs = zip(sharding.spec, x.shape, reference.shape, strict=False)
    spec = PartitionSpec(*(axis if n == m else None for axis, n, m in pairs))
    return jax.sharding.reshard(x, sharding.update(spec=spec))


def cast_like(x: Array, reference: Array) -> Array:
    """`x`, ready to replace `reference`: the same dtype and the same layout."""
    if jnp.issubdtype(reference.dtype, jax.dtypes.prng_key):
        return x
    if not jnp.iscomplexobj(reference):
        x = jnp.real(x)
    return placed(jnp.asarray(x).astype(reference.dtype), reference)


def place_with(x: Array, weight: Array) -> Array:
    """Make a fresh array of `weight`'s shape lie where `weight` does.

    Under `jit` a constant has no reason to be sharded, so it gets a dependence on the
    weight that does not change its value.
    """
    if jnp.shape(x) != weight.shape or x is weight or is_on_host(x):
        return x
    if isinstance(weight, jax.core.Tracer):
        return _tie(x, weight)
    if isinstance(x, jax.core.Tracer) or not _is_committed(weight):
        return x
    return jax.device_put(x, weight.sharding)


@jax.jit
def _tie(x: Array, weight: Array) -> Array:
    return x + jnp.isnan(weight).astype(x.dtype) * jnp.zeros((), x.dtype)


def zeros_like(weight: Array, dtype: Any = None) -> Array:
    """Zeros that lie where `weight` does, by default in its working dtype."""
    return place_with(jnp.zeros_like(weight, dtype or working_dtype(weight)), weight)


def real_zeros_like(weight: Array) -> Array:
    """As `zeros_like`, but real also for a complex weight, as a mean square is."""
    return zeros_like(weight, jnp.finfo(working_dtype(weight)).dtype)


def is_narrow(weight: Array) -> bool:
    """Whether a step is rounded to fewer bits than it is computed in."""
    return weight.dtype.itemsize < 4


def _is_committed(x: Any) -> bool:
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return is_concrete and x.committed


def put_back(new: Array, old: Array) -> Array:
    """A new weight where the old one lay: on automatic axes it may follow its state."""
    if not _is_committed(new) or not _is_committed(old) or new.sharding == old.sharding:
        return new
    return jax.device_put(new, old.sharding)


def make_donatable(state: PyTree, params: PyTree) -> PyTree:
    """Give a new state what the state after a step will have.

    That is buffers of its own, so that it can be donated, and strong dtypes and the
    weights' devices, so that the second step does not compile again.
    """
    weights = jax.tree.leaves(params)
    taken = {id(weight) for weight in weights}
    home = next((w.sharding for w in weights if _is_committed(w)), None)
    if isinstance(home, NamedSharding):
        home = NamedSharding(home.mesh, PartitionSpec())

    def own(x: Any) -> Array:
        shared = id(x) in taken
        taken.add(id(x))
        x = jnp.copy(x) if shared else jnp.asarray(x)
        if jax.typeof(x).weak_type:
            x = x.astype(x.dtype)
        if home is None or isinstance(x, jax.core.Tracer) or x.committed:
            return x
        return jax.device_put(x, home)

    return jax.tree.map(own, state)
