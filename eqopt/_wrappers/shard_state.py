from typing import Any, ClassVar, TypeVar, cast

import equinox as eqx
import jax
import jax.core
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from .._numerics.trees import each
from .._optax.bridge import OptaxLike, as_optimizer
from .._protocol.optimizer import AbstractOptimizer
from .._typing import Params, PyTree, Updates
from ..extend import AbstractWrapper, OptState, Outcome, WrapperContext

State = TypeVar("State")


class ShardState(AbstractWrapper[State]):
    """Shard the optimizer state over a mesh axis, with replicated weights (ZeRO-1).

    Each device updates its shard of each parameter, and the new weights are
    all-gathered. A parameter's state is sharded along its first axis that divides
    evenly, and stays replicated if no axis does. Parameters that are not on a mesh are
    not affected. The wrapper adds no state.

    From Rajbhandari et al., *ZeRO: Memory Optimizations Toward Training Trillion
    Parameter Models*, arXiv 1910.02054.

    Args:
        inner: An optimizer or an Optax transformation.
        axis_name: The mesh's data-parallel axis.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.ShardState(eqopt.AdamW(1e-3), "data")
    """

    axis_name: str = eqx.field(static=True)

    shares_state: ClassVar[bool] = True

    def __init__(self, inner: AbstractOptimizer[State] | OptaxLike, axis_name: str):
        self.inner = as_optimizer(inner)
        self.axis_name = axis_name

    def _move(self, x: Array, weight: Array, split: bool) -> Array:
        """`x` laid out as `weight` is, and if `split`, also cut over the axis."""
        sharding, name = jax.typeof(weight).sharding, self.axis_name
        mesh, spec = sharding.mesh, list(sharding.spec)
        if mesh.empty:
            return x
        if name not in mesh.axis_names:
            raise ValueError(
                f"ShardState: `axis_name` is {name!r}, but the weights lie on a mesh "
                f"with the axes {mesh.axis_names}. Pass one of those names."
            )
        if split and name not in jax.tree.leaves(spec):
            sizes = enumerate(weight.shape)
            free = [
                i for i, n in sizes if spec[i] is None and n % mesh.shape[name] == 0
            ]
            for i in free[:1]:
                spec[i] = name
        if not isinstance(x, jax.core.Tracer):
            return jax.device_put(
                x, cast(Any, weight.sharding).update(spec=PartitionSpec(*spec))
            )
        target = NamedSharding(mesh, PartitionSpec(*spec))
        if name in mesh.explicit_axes:
            return jax.sharding.reshard(x, target)
        return jax.lax.with_sharding_constraint(x, target)

    def _split(self, tree: PyTree, params: Params) -> PyTree:
        return each(lambda x, weight: self._move(x, weight, True), tree, params)

    def _whole(self, tree: PyTree, params: Params) -> PyTree:
        return each(lambda x, weight: self._move(x, weight, False), tree, params)

    def wrap(
        self, grads: Updates, state: State, context: WrapperContext
    ) -> tuple[Outcome, State]:
        # Or XLA would keep them split from one step of a compiled loop to the next.
        params = self._whole(context._params, context._params)
        grads = self._split(grads, params)
        outcome = context._moved(grads, params=self._split(params, params)).run(grads)
        return outcome._revised(lambda results: self._whole(results, params)), state

    def _init_inner(self, params: Params, model: PyTree, key: Array | None) -> OptState:
        return self.inner._init(self._split(params, params), model, key)
