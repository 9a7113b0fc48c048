from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from .._numerics.trees import leaves, quoted
from .._protocol.order import OrderError
from .._typing import PyTree
from ..extend import (
    AbstractWrapper,
    OptState,
    Outcome,
    Updates,
    WrapperContext,
    each,
)


class Proximal(AbstractWrapper[Any]):
    r"""Follow each step with the proximal map of a penalty, such as the L1 norm.

    $$w \leftarrow \text{prox}(w - \eta u, \eta)$$

    Around `SGD` this minimises the loss plus the penalty. Around `Adam` the map still
    gets the plain learning rate $\eta$, so the penalty is decoupled, like AdamW's
    weight decay. The wrapper adds no state.

    Args:
        inner: One of eqopt's optimizers, or a `Chain` or `Route` that ends in them.
        prox: The proximal map. `prox(weights, learning_rate)` returns a pytree like
            `weights`, in which parameters that are not updated are `None`. If
            parameters have different learning rates, each takes its result from a call
            with its own rate.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> def shrink(w, rate):
        ...     return w - jnp.clip(w, -rate, rate)
        >>> opt = eqopt.Proximal(eqopt.SGD(0.5), shrink)
        >>> w = jnp.array([0.5, 4.0])
        >>> print(opt.step(w, w, opt.init(w))[0])
        [0.  1.5]
    """

    prox: Callable[..., PyTree]

    needs_step: ClassVar[bool] = True
    owns_weights: ClassVar[bool] = True
    gives_weights: ClassVar[bool] = True
    shares_state: ClassVar[bool] = True

    def wrap(
        self, grads: Updates, state: OptState, context: WrapperContext
    ) -> tuple[Outcome, OptState]:
        outcome = context.run(grads)
        weights = outcome.weights
        rates = leaves(each(lambda _, x: x.learning_rate, weights, outcome.steps))
        if not rates:
            return outcome, state
        for path in (path for path, rate in rates.items() if jnp.size(rate) != 1):
            raise OrderError(
                f"Proximal needs one rate for each leaf, but {quoted(path)} has "
                "several. Give that parameter one learning rate, or another optimizer "
                "with `Route`."
            )
        # One trace serves all rates, and XLA computes only the results that are used.
        stacked = jnp.stack([jnp.asarray(x, float).reshape(()) for x in rates.values()])
        results = leaves(jax.vmap(lambda rate: self.prox(weights, rate))(stacked))
        shapes = {path: w.shape for path, w in leaves(weights).items()}
        if {path: x.shape[1:] for path, x in results.items()} != shapes:
            raise ValueError(
                "Proximal: `prox` must return a tree with the structure and the shapes "
                "of the weights that it is given."
            )
        own = (results[path][i] for i, path in enumerate(rates))
        return outcome.with_weights(jax.tree.structure(weights).unflatten(own)), state
