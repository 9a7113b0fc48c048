from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import equinox as eqx

from .._model.labels import Labels, as_labels
from .._numerics.trees import leaves, quoted
from .._optax.bridge import OptimizerLike
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.state import AbstractState
from .._typing import Params, PyTree
from ._groups import AbstractGrouped, Group, as_branch


class PartitionState(AbstractState):
    """The state of `Partition`: each optimizer's state, by label."""

    inner_states: dict[Hashable, Any]


class Partition(AbstractGrouped[PartitionState]):
    """Use a different optimizer for each label, like `optax.multi_transform`.

    Args:
        transforms: The optimizer for each label, or `None` to freeze.
        param_labels: A pytree of labels, which may be a prefix of the model, or a
            function from the parameters to such a pytree.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> rates = {"fast": eqopt.SGD(0.5), "slow": eqopt.SGD(0.25)}
        >>> opt = eqopt.Partition(rates, ["fast", "slow"])
        >>> w = [jnp.ones(1)] * 2
        >>> print(*opt.step(w, w, opt.init(w))[0])
        [0.5] [0.75]
    """

    transforms: dict[Hashable, AbstractOptimizer[Any] | None]
    param_labels: Labels = eqx.field(static=True)

    def __init__(
        self, transforms: Mapping[Any, OptimizerLike | None], param_labels: Any
    ):
        if not isinstance(transforms, Mapping):
            raise TypeError("Partition: `transforms` must map labels to optimizers.")
        # In the order that JAX gives a dict, which is then the same inside `jit`.
        self.transforms = {k: as_branch(transforms[k]) for k in sorted(transforms)}
        self.param_labels = as_labels(param_labels)

    def _arguments(self) -> dict[str, Any]:
        return {"param_labels": self.param_labels.given}

    def _groups(self, params: Params, model: PyTree) -> list[Group]:
        labels = self.param_labels.of(model)
        members = {label: set() for label in self.transforms}
        for path in leaves(params):
            if labels[path] not in members:
                raise ValueError(
                    f"{quoted(path)} has the label {labels[path]!r}, but `transforms` "
                    f"only has {', '.join(map(repr, members))}. Add that label to "
                    "`transforms`, or correct `param_labels`."
                )
            members[labels[path]].add(path)
        return [Group(k, self.transforms[k], frozenset(v)) for k, v in members.items()]

    def _pack(self, states: list[Any]) -> PartitionState:
        return PartitionState(dict(zip(self.transforms, states, strict=True)))

    def _unpack(self, state: PartitionState) -> Sequence[Any]:
        return [state.inner_states[label] for label in self.transforms]
