from typing import Any, ClassVar

import jax.numpy as jnp

from ..extend import AbstractWrapper, OptState, Outcome, Updates, WrapperContext, each


class Maximize(AbstractWrapper[Any]):
    """Maximize the objective (gradient ascent): `inner` minimizes its negative.

    Unlike with a negative learning rate, weight decay still pulls towards zero, and a
    line search looks for the highest value. `SAM`, `SkipSpikes` and `ReduceOnPlateau`
    assume that lower is better, so they must go inside `Maximize`. The wrapper adds no
    state.

    Args:
        inner: An optimizer or an Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Maximize(eqopt.LBFGS())
        >>> w, *_ = eqopt.run(jnp.sin, jnp.ones(()), opt, steps=5)
        >>> print(f"{w:.3f}")
        1.571
    """

    flattenable: ClassVar[bool] = True
    changes_gradients: ClassVar[bool] = True
    _maximises: ClassVar[bool] = True
    shares_state: ClassVar[bool] = True

    def wrap(
        self, grads: Updates, state: OptState, context: WrapperContext
    ) -> tuple[Outcome, OptState]:
        objective = context.objective.negated()
        return context.run(each(jnp.negative, grads), objective=objective), state
