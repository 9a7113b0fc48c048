"""Refusing a step that would treat one shard of a weight as the whole of it.

Inside `jax.shard_map` a stage sees local arrays, and JAX records along which mesh axes
each may differ. An elementwise step is right on any shard. For any other, the step is
traced, and its program is searched for an operation that mixes the elements of such an
array. That finds a norm in an Optax transformation, or in a user's rule, as well.

With `check_vma=False`, as under `pmap`, JAX records nothing. Such a step then compares
a few elements of each weight between the shards as it runs.
"""

from collections.abc import Callable, Hashable
from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._numerics.programs import equations
from .._numerics.trees import leaves, quoted, swapped
from .._typing import Params, PyTree, Updates
from .traits import is_stage, within
from .walk import Child, walk

# How the names of the primitives begin that mix elements. The decompositions are left
# out, since none comes without a product or a norm.
_MIXING = (
    "reduce_",
    "arg",
    "cum",
    "dot_general",
    "conv_general",
    "sort",
    "top_k",
    "svd",
)


@runtime_checkable
class SeparatesModels(Protocol):
    """A wrapper for which each shard along some mesh axes is a model of its own."""

    def _model_axes(self) -> set[Hashable] | None:
        """Those axes, or `None` for all."""


def _varying(aval: Any) -> frozenset[Hashable]:
    if not isinstance(aval, jax.core.ShapedArray):
        return frozenset()
    kind: Any = aval
    return kind.vma if jax.__version_info__ < (0, 10) else kind.manual_axis_type.varying


def varying_axes(tree: PyTree) -> set[Hashable]:
    """The axes of a `shard_map` along which some array of `tree` may differ."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return set()
    return {axis for x in jax.tree.leaves(tree) for axis in _varying(jax.typeof(x))}


def shard_number(params: Params) -> Array | None:
    """Which of the models in a `shard_map` this is, if there are several."""
    axes = tuple(sorted(varying_axes(params), key=str))
    return lax.axis_index(axes) if axes else None


def _deed(eqn: Any, axes: set[Hashable] | None) -> str | None:
    name = eqn.primitive.name
    if name == "random_bits" and eqn.outvars[0].aval.size > 2:
        return "draws noise, which would be the same in each shard"
    if not name.startswith(_MIXING) or name == "reduce_precision":
        return None
    # Unsigned integers are bits that are being rounded, which any shard may do alone.
    is_mixed = any(
        (x.aval.size > 1 if axes is None else _varying(x.aval) & axes)
        and not jnp.issubdtype(x.aval.dtype, jnp.unsignedinteger)
        for x in eqn.invars
    )
    return "takes a norm, a check or a product of one shard alone" if is_mixed else None


def _differ(weights: list[Array], axes: tuple[Hashable, ...]) -> Array:
    """Whether the shards are further apart than replicas come by rounding."""
    samples = [lax.stop_gradient(w).ravel()[:8].real.astype("float32") for w in weights]
    sample = jnp.concatenate(samples)
    high, low = lax.pmax(sample, axes), lax.pmin(sample, axes)
    return (high - low > 0.02 * jnp.maximum(abs(high), abs(low)) + 1e-3).any()


def check_shards(
    top: Child, model: PyTree, grads: Updates, step: Callable[[Updates], Any]
) -> Updates:
    """Refuse `step` if it would differ from the same step outside the `shard_map`.

    Returns:
        `grads`, tied to any check that can be made only as the step runs.
    """
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not manual or not jax.tree.leaves(grads):
        return grads
    is_recorded = bool(varying_axes(lax.axis_index(manual)))
    axes = varying_axes(top.params) if is_recorded else set(manual)
    for stage in within(top.optimizer):
        if isinstance(stage, SeparatesModels):
            own = stage._model_axes()
            axes = set() if own is None else axes - own
    weights = leaves(top.params)
    split = [p for p, w in weights.items() if not is_recorded or varying_axes(w) & axes]
    if not axes or not split:
        return grads

    program = jax.make_jaxpr(lambda: step(grads))()
    deeds = [_deed(eqn, axes if is_recorded else None) for eqn in equations(program)]
    for visit in walk(top, model):
        stage = visit.optimizer
        if (visit.hidden or {}).keys() & split or (stage and stage._reads_shapes):
            deeds.append("goes by a weight's shape or rows, and would see one shard's")
    if (deed := next(filter(None, deeds), None)) is None:
        return grads
    stages = (x for x in within(top.optimizer) if is_stage(x) or x.guards)
    names = ", ".join(dict.fromkeys(type(x).__name__ for x in stages))
    message = (
        f"Inside `shard_map`, {quoted(split[0]) if is_recorded else 'a weight'} differs"
        f" between the shards along {', '.join(sorted(map(repr, axes)))}, and this "
        f"optimizer ({names}) {deed}. Take the step outside the `shard_map`, where JAX "
        "shards it. If each shard is a model of its own, say so with `PerShard(opt)`."
    )
    if is_recorded:
        raise ValueError(message)
    differ = _differ([*weights.values()], tuple(x for x in manual if x in axes))
    smallest = min(jax.tree.leaves(grads), key=jnp.size)
    return swapped(grads, smallest, eqx.error_if(smallest, differ, message))
