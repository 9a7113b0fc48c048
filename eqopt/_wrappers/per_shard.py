from typing import Any, ClassVar

from ..extend import AbstractWrapper, OptState, Outcome, Updates, WrapperContext


class PerShard(AbstractWrapper[Any]):
    """Treat each shard inside `jax.shard_map` as a separate model.

    Inside `shard_map` an optimizer sees only its own shard of a parameter. If the
    shards differ, a norm, a check for NaN, a matrix step or random noise would not be
    that of the whole parameter, so eqopt raises an error. `PerShard` allows these
    per-shard results, which are what an ensemble or a population needs. Data
    parallelism, where all shards have the same weights, needs no wrapper. The wrapper
    adds no state.

    Args:
        inner: An optimizer or an Optax transformation.

    Examples:
        >>> import eqopt
        >>> opt = eqopt.PerShard(eqopt.Muon(0.02))
    """

    flattenable: ClassVar[bool] = True
    shares_state: ClassVar[bool] = True
    _joins: ClassVar[str | None] = "route"

    @property
    def gives_step(self) -> bool:
        return self.inner.gives_step

    def _model_axes(self) -> None:
        """All of them: see `SeparatesModels`."""

    def wrap(
        self, grads: Updates, state: OptState, context: WrapperContext
    ) -> tuple[Outcome, OptState]:
        return context.run(grads), state
