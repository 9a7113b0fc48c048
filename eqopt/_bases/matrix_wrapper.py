"""The base of optimizers that run an elementwise rule in other coordinates."""

import dataclasses
import types
from typing import Any, NoReturn, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.arithmetic import divide
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.state import declarations
from .._protocol.step import Step
from .._typing import PyTree
from .leaf import Leaf
from .matrix import AbstractMatrixRule, Matrix, State
from .rule import AbstractRule


def _fields(state: Any) -> dict[str, Any]:
    """As a plain dict, or the tools would take it for a state shaped like the model."""
    return {name: getattr(state, name) for name in declarations(type(state))}


class AbstractMatrixWrapper(AbstractMatrixRule[State]):
    """A matrix rule that calls an elementwise rule, on an array of any shape.

    The learning rate, the weight decay and its mask are `inner`'s, and `inner` is the
    default fallback.

    Attributes:
        inner: An `AbstractRule` that is `flattenable`, and does not read the weight.
    """

    inner: Any

    def __check_init__(self) -> None:
        name, inner = type(self).__name__, self.inner
        is_elementwise = isinstance(inner, AbstractRule) and inner.flattenable
        if not is_elementwise or inner.learning_rate is None:
            raise ValueError(
                f"{name}: `inner` must be one elementwise rule with a learning rate, "
                f"such as `eqopt.AdamW(1e-3)`, but is a {type(inner).__name__}. Put "
                f"wrappers and other stages outside {name}."
            )

    def init_inner(self, zeros: Array) -> dict[str, Any]:
        """The fields of `inner`'s state for such an array, to keep in a `Summary`."""
        return _fields(self.inner.init_leaf(zeros))

    def run_inner(
        self, grad: Array, fields: dict[str, Any], matrix: Matrix
    ) -> tuple[Array, dict[str, Any]]:
        """`inner`'s direction for `grad`, and the next fields of its state."""

        def param() -> NoReturn:
            raise ValueError(
                f"{type(self.inner).__name__} reads the weight, which has no meaning "
                f"inside {type(self).__name__}. Use another rule, such as AdamW."
            )

        blank = jax.eval_shape(self.inner.init_leaf, grad)
        t, context = (
            matrix.t.astype(grad.real.dtype),
            types.SimpleNamespace(key=matrix.key),
        )
        leaf = Leaf(t, jnp.int32(0), None, param, _context=cast(Any, context))
        state = dataclasses.replace(blank, **fields)
        result, new = self.inner.direction(grad, state, leaf)
        if isinstance(result, Step):
            result = result.direction * divide(result.learning_rate, self.learning_rate)
        return result, _fields(new)

    @property
    def learning_rate(self) -> Any:
        return self.inner.learning_rate

    def _optional_field(self, name: str, default: Any = None) -> Any:
        own = getattr(self, name, None)
        return self.inner._optional_field(name, default) if own is None else own

    def _fallback(self) -> AbstractOptimizer[Any]:
        return self.inner if self.fallback is None else self.fallback

    def _with_inner(self, inner: Any) -> Self:
        return eqx.tree_at(lambda rule: rule.inner, self, inner)

    def _before_init(self, model: PyTree) -> Self:
        return super()._before_init(model)._with_inner(self.inner._before_init(model))

    def _at_step(self, state: Any) -> Self:
        return super()._at_step(state)._with_inner(self.inner._at_step(state))
