"""Finding the traits that a user's class has, but does not state.

The contexts tell the `Call` whenever a hook does something that implies a trait:
`outcome.with_weights`, say, implies `owns_weights`. The order rules are then checked
again with that trait. So this wrapper, which states none, works alone and is refused
in `Chain(Box(SGD(1.0)), Scale(2.0))`:

    class Box(AbstractWrapper):
        def wrap(self, grads, state, context):
            outcome = context.run(grads)
            return outcome.with_weights(each(clip, outcome.weights)), state

For that to happen by `init`, it traces one step where the answer could matter.
"""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._numerics.trees import trainable
from .._optax.states import is_private
from .._typing import OptState, PyTree
from .call import Call, Want
from .order import Nest, OrderError, check_order, nest_of, refusal
from .traits import is_ours, is_stage, within
from .walk import Child

if TYPE_CHECKING:
    from .optimizer import AbstractOptimizer

_OF_STAGES = {"evaluates_loss", "reads_residuals"}
_OF_WRAPPERS = {"owns_weights", "changes_gradients", "pools_batches", "guards"}


def _possible(optimizer: Any) -> set[str]:
    """The traits that could be inferred for it."""
    if is_ours(optimizer):
        return set()
    return _OF_STAGES | _OF_WRAPPERS if optimizer._wraps else _OF_STAGES


def _needs_a_trace(optimizer: "AbstractOptimizer[Any]") -> bool:
    stages = within(optimizer)
    # Whether a stage can take a gradient for each loss, or a constraint the rates that
    # it is given, shows only in the shapes of a step.
    if any(x.takes_stacked or (x.needs_step and x.gives_weights) for x in stages):
        return len(stages) > 1
    is_open = not all(map(is_ours, stages))
    return is_open and any(map(refusal, nest_of(optimizer, _possible).flat()))


def _nest(child: Child, model: PyTree) -> Nest:
    """As `nest_of`, but from the state, which also shows what an Optax chain holds."""
    assert child.optimizer is not None
    model = model if child.model is None else child.model
    found = child.optimizer._children(child.state, child.params, model)
    is_optax = is_stage(child.optimizer) and child.optimizer.takes_stacked is None
    inferred = frozenset(
        ["_is_private"] if is_optax and is_private(child.state) else []
    )
    inside = [_nest(x, model) for x in found if x.optimizer]
    return Nest(child.optimizer, inside, inferred)


def check_recipe(
    optimizer: "AbstractOptimizer[Any]", state: OptState, model: PyTree
) -> None:
    """Refuse, at `init`, every order that building the optimizer could not."""
    check_order(*_nest(Child(optimizer, state, None), None).flat())
    if optimizer.n_in != 1 or not _needs_a_trace(optimizer):
        return

    def step(state: OptState, model: PyTree) -> None:
        params = grads = trainable(model)
        if any(x.takes_stacked for x in within(optimizer)):
            grads = jax.tree.map(lambda w: jnp.stack([w, w]), params)
        zero = jnp.zeros(())
        loss = dict(value=zero, grad=params, value_fn=lambda _: zero)
        extra = loss | {"residual_fn": trainable}
        call = Call.first(optimizer, Want.UPDATES, model, extra)
        call.run(grads, state, params)

    try:
        eqx.filter_eval_shape(step, state, model)
    except OrderError:
        raise
    except Exception:
        # A hook may need an extra argument that only the real step has. That step
        # reports any true error, and infers the same traits.
        return
