"""The base of wrappers that need a direction, a learning rate and a decay apart."""

from collections.abc import Iterator
from typing import Any, TypeVar

from .._bases.wrapper import AbstractWrapper
from .._combinators._streams import check_not_owners
from .._combinators.chain import Chain
from .._combinators.partition import Partition
from .._combinators.route import Route
from .._core.bridge import FromOptax
from .._core.call import Call, Want, no_direction
from .._core.optimizer import AbstractOptimizer, AbstractStage
from .._typing import PyTree
from .apply_if_finite import ApplyIfFinite
from .conditional import ConditionallyMask, ConditionallyTransform
from .flatten import Flatten
from .freeze import Freeze
from .multi_steps import MultiSteps

State = TypeVar("State")

_OPAQUE = (
    ApplyIfFinite,
    ConditionallyMask,
    ConditionallyTransform,
    Flatten,
    FromOptax,
    MultiSteps,
)


def _ends(optimizer: AbstractOptimizer[Any] | None) -> Iterator[AbstractOptimizer[Any]]:
    """The optimizers that have the last word on some leaf."""
    match optimizer:
        case Chain():
            branches = optimizer.stages[-1:]
        case Route():
            branches = (*optimizer.optimizers, optimizer.default)
        case Partition():
            branches = optimizer.transforms.values()
        case Freeze():
            branches = (optimizer.inner,)
        case None:
            return
        case _:
            yield optimizer
            return
    for branch in branches:
        yield from _ends(branch)


class AbstractStepWrapper(AbstractWrapper[State]):
    """A wrapper that reshapes the `Step` that `inner` takes for each leaf.

    The constructor refuses an `inner` that is known to have none, and the first step
    refuses the rest.
    """

    def __check_init__(self) -> None:
        check_not_owners([self.inner], f"Put {{}} outside {type(self).__name__}.")
        for end in _ends(self.inner):
            is_transform = isinstance(end, AbstractStage) and end._descends is False
            if is_transform or isinstance(end, _OPAQUE):
                raise ValueError(
                    f"{type(self).__name__} cannot wrap {type(end).__name__}. "
                    f"{no_direction()}"
                )

    def _steps(
        self, grads: PyTree, inner_state: Any, params: PyTree, call: Call
    ) -> tuple[PyTree, Any]:
        """A `Step` or a hole for each leaf, and `inner`'s next state.

        A `Step` is a tuple, so give `each` the weights first and the steps after.
        """
        return self.inner._apply(grads, inner_state, params, call.wanting(Want.STEPS))
