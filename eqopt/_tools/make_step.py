from collections.abc import Callable
from typing import Any, Protocol, TypeVar, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.bridge import OptaxLike, as_optimizer
from .._core.checks import check_state
from .._core.optimizer import AbstractOptimizer
from .._core.trees import only, trainable, without
from .._core.walk import Part, is_read, journeys
from .._typing import PyTree, checked
from .._wrappers.loss_scale import unscaled
from .loss_scale import find_scale

Model = TypeVar("Model")
State = TypeVar("State")


@runtime_checkable
class TrainingStep(Protocol):
    def __call__(
        self, model: Model, state: State, /, *args: Any, **kwargs: Any
    ) -> tuple[Model, State, Any]: ...


class _Objective(eqx.Module):
    """The loss on one batch, as a function of the model."""

    loss: Callable[..., Any]
    has_aux: bool = eqx.field(static=True)
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def with_aux(self, model: PyTree) -> tuple[Array, Any]:
        result = self.loss(model, *self.args, **self.kwargs)
        if self.has_aux != isinstance(result, tuple):
            raise TypeError(
                "`loss` must return a scalar, or with `has_aux=True` a pair "
                "`(scalar, aux)`."
            )
        value, aux = result if self.has_aux else (result, None)
        if jnp.shape(value) != ():
            raise TypeError(
                f"`loss` must return a scalar, but returned shape {jnp.shape(value)}. "
                "Take its mean."
            )
        return value, aux

    def __call__(self, model: PyTree) -> Array:
        return self.with_aux(model)[0]


@eqx.filter_jit(donate="all-except-first")
def _train(
    kept: tuple[AbstractOptimizer[Any], _Objective], model: PyTree, state: PyTree
) -> tuple[PyTree, PyTree, Any]:
    opt, objective = kept
    check_state(state, eqx.filter_eval_shape(opt.init, model))
    met = journeys(Part(opt, state, trainable(model)), model)
    paths = {path for path, journey in met.items() if is_read(journey)}
    scale = find_scale(opt, state)

    def loss(part: PyTree) -> tuple[Array, tuple[Array, Any]]:
        value, aux = objective.with_aux(eqx.combine(part, without(model, paths)))
        return value if scale is None else value * scale, (value, aux)

    grads, (value, aux) = jax.grad(loss, has_aux=True)(only(model, paths))
    grads = jax.tree.map(jnp.conj, grads)
    grad = grads if scale is None else unscaled(grads, scale)
    model, state = opt.step(
        grads, model, state, value=value, grad=grad, value_fn=objective
    )
    return model, state, (value, aux) if objective.has_aux else value


@checked
def make_step(
    loss: Callable[..., Any],
    opt: AbstractOptimizer[Any] | OptaxLike,
    *,
    has_aux: bool = False,
) -> TrainingStep:
    """A compiled training step: `step(model, state, *args) -> (model, state, loss)`.

    The step donates `model` and `state`, so use only the ones that it returns. It does
    not differentiate frozen leaves, conjugates complex gradients, and passes `value`,
    `grad` and `value_fn` to the stages that want them. With a `LossScale` it
    differentiates the scaled loss, but those three and its own result are unscaled.

    Args:
        loss: `loss(model, *args, **kwargs)`, which gets the step's other arguments.
        opt: An optimizer or an Optax transformation.
        has_aux: Whether `loss` returns `(value, aux)`. The step then returns that pair.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt, w = eqopt.SGD(0.25), jnp.zeros(())
        >>> step = eqopt.make_step(lambda w, target: (w - target) ** 2, opt)
        >>> w, state, loss = step(w, opt.init(w), jnp.array(2.0))
        >>> print(w, loss)
        1.0 4.0
    """
    optimizer = as_optimizer(opt)

    def step(
        model: Model, state: State, /, *args: Any, **kwargs: Any
    ) -> tuple[Model, State, Any]:
        return _train(
            (optimizer, _Objective(loss, has_aux, args, kwargs)), model, state
        )

    return step
