from typing import Any, ClassVar

from ..extend import AbstractWrapper, OptState, Outcome, Updates, WrapperContext


class PerShard(AbstractWrapper[Any]):
    """Say that inside `jax.shard_map` each shard is a model of its own.

    There a stage sees only its own shard of a parameter. If the shards differ, a norm,
    a finite check, a matrix step or random noise would not be that of the whole
    parameter, and is refused. For an ensemble, or a population, that is what you want.
    Data parallelism, where all shards have the same weights, needs no wrapper. The
    state is `inner`'s.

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
