import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.arrays import cast_like, is_narrow, widen
from .._numerics.trees import leaves, path_names, quoted
from .._optax.bridge import OptaxLike, as_optimizer
from .._protocol.call import Call, Want
from .._protocol.exact import AbstractRounding
from .._protocol.gate import Gate
from .._protocol.optimizer import AbstractAround, AbstractOptimizer
from .._protocol.starts import with_counted
from .._protocol.state import Joined
from .._protocol.traits import within
from .._protocol.walk import Child
from .._typing import KeyPath, Params, PyTree, Updates
from ..tree import tree_ravel

State = TypeVar("State")


def ravel(tree: PyTree) -> tuple[Array, Callable[[Array], PyTree]]:
    """One vector of at least float32, in which 16-bit leaves lose nothing."""
    return tree_ravel(jax.tree.map(widen, tree))


def _raveled(factors: Mapping[KeyPath, Any], params: Params) -> dict[KeyPath, Array]:
    def spread(path: KeyPath, weight: Array) -> Array:
        return factors.get(path, 1) * jnp.ones_like(widen(weight).real)

    return {(): ravel(jax.tree.map_with_path(spread, params))[0]} if factors else {}


class Flatten(AbstractAround[State]):
    """Run `inner` on all parameters concatenated into one vector.

    With very many small parameters this runs and compiles faster. Every parameter must
    have a gradient. The state is the state of `inner` for that one vector.

    Args:
        inner: An elementwise optimizer without masks, or an Optax transformation.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Flatten(eqopt.Adam(1e-3))
        >>> opt.init([jnp.ones(2), jnp.ones((2, 3))]).mu.shape
        (8,)
    """

    inner: AbstractOptimizer[Any]

    flattenable: ClassVar[bool] = True
    _joins: ClassVar[str | None] = "vector"

    def __init__(self, inner: AbstractOptimizer[State] | OptaxLike):
        self.inner = as_optimizer(inner)

    def _init(self, params: Params, model: PyTree, key: Array | None) -> State:
        rounders = [x for x in within(self.inner) if isinstance(x, AbstractRounding)]
        if rounders and any(map(is_narrow, jax.tree.leaves(params))):
            name = type(rounders[0]).__name__
            raise ValueError(
                f"Flatten hides the weights' dtypes, which {name} rounds to. Put "
                f"Flatten inside: `{name}(Flatten(...))`."
            )
        vector, _ = ravel(params)
        # So that `migrate` can tell this vector from another of the same length.
        joined = tuple((path_names(p), w.shape) for p, w in leaves(params).items())
        state = self.inner._init(vector, vector, key)
        return with_counted(state, lambda *_: {"joined": Joined(joined)})

    def _apply(
        self, grads: Updates, state: State, params: Params, call: Call
    ) -> tuple[PyTree, State]:
        given = leaves(grads)
        for path in leaves(params):
            if path not in given:
                raise ValueError(
                    f"Flatten needs a gradient for every leaf, but {quoted(path)} has "
                    "None. To freeze that parameter, put a `Freeze` outside the "
                    "`Flatten`."
                )
        vector, unravel = ravel(params)
        objective = call.objective_for(self, params)
        objective = objective._through(lambda tree: ravel(tree)[0], unravel)
        rates, decays = (_raveled(x, params) for x in (call.rates, call.decays))
        inner_call = dataclasses.replace(
            call.wanting(Want.UPDATES).about(objective),
            model=vector,
            gate=Gate(),
            rates=rates,
            decays=decays,
        )
        update, state = self.inner._apply(ravel(grads)[0], state, vector, inner_call)
        if update is None:
            return jax.tree.map(lambda _: None, params), state
        return call.emit(unravel(cast_like(update, vector)), params), state

    def _children(self, state: State, params: Params, model: PyTree) -> Sequence[Child]:
        return [Child(self.inner, state, params, is_flat=True)]
