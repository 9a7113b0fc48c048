"""The base of optimizers that change how one other optimizer is run."""

from typing import Any, ClassVar, TypeVar

import equinox as eqx

from .._core.optimizer import AbstractOptimizer, AbstractSingleStream

State = TypeVar("State")


def check_single_stream(outer: object, inner: AbstractOptimizer[Any]) -> None:
    if (inner.n_in, inner.n_out) != (1, 1):
        raise ValueError(
            f"{type(outer).__name__} needs an optimizer with one stream in and one out,"
            f" but {type(inner).__name__} has {inner.n_in} and {inner.n_out}."
        )


class AbstractWrapper(AbstractSingleStream[State]):
    """An optimizer around an `inner` one."""

    inner: eqx.AbstractVar[AbstractOptimizer[Any]]

    flattenable: ClassVar[bool] = True

    def __check_init__(self) -> None:
        check_single_stream(self, self.inner)
