from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from .._numerics.trees import leaves, only, trainable
from .._optax.bridge import OptimizerLike, as_optimizer
from .._protocol.checks import check_state
from .._protocol.optimizer import AbstractOptimizer, abstract_state, with_room
from .._protocol.walk import Child
from .._protocol.windows import any_open, windows
from .._typing import OptState, PyTree, checked
from .carry import Carry
from .step import read_paths

Model = TypeVar("Model")
State = TypeVar("State")


@eqx.filter_jit
def _flushed(
    opt: AbstractOptimizer[Any], model: PyTree, state: OptState, extra: dict[str, Any]
) -> tuple[PyTree, OptState] | None:
    """The weights that can move and the state, unless `opt` keeps no window."""
    check_state(state, abstract_state(opt, model))
    if not (found := windows(Child(opt, state, trainable(model)), model)):
        return None
    read = read_paths(opt, state, model)
    pooled = {path for _, params in found for path in leaves(params)}
    zeros = jax.tree.map(jnp.zeros_like, only(model, pooled & read))
    state = with_room(opt, state, model, leaves(model).keys() - leaves(zeros).keys())
    value = found[0][0].value
    given = dict(value=value, grad=zeros, value_fn=lambda _: value) | extra

    def end() -> tuple[PyTree, OptState]:
        new, after = opt.step(
            zeros,
            model,
            state,
            **given,
            weight=0.0,
            flush=True,
            has_batch=False,
            conjugate=False,
        )
        return only(new, read), after

    return lax.cond(any_open(found), end, lambda: (only(model, read), state))


def flushed(opt: AbstractOptimizer[Any], carry: Carry, extra: dict[str, Any]) -> Carry:
    if (new := _flushed(opt, carry.model, carry.state, extra)) is None:
        return carry
    return Carry(eqx.combine(new[0], carry.model), carry.layers, new[1])


@checked
def flush(
    opt: OptimizerLike, model: Model, state: State, **extra: Any
) -> tuple[Model, State]:
    """Finish a gradient accumulation early, and step with the gradients so far.

    If no `MultiSteps` holds gradients, nothing changes. The stages outside `MultiSteps`
    see one more call, with gradients of zero and the accumulated loss. So if one of
    those stages, such as a `ConditionallyMask`, skips that call, the gradients stay
    accumulated. It works in `jit`.

    Args:
        opt: An optimizer with a `MultiSteps` at any depth.
        model: The model, or a pair `(model, eqx.nn.State)`. It is not donated.
        state: The optimizer's state. It is not donated either.
        **extra: Extra arguments, for stages that need more than the loss.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.MultiSteps(eqopt.SGD(1.0), every_k_schedule=4)
        >>> w = jnp.zeros(())
        >>> w, state = opt.step(jnp.array(3.0), w, opt.init(w))
        >>> print(w, eqopt.flush(opt, w, state)[0])
        0.0 -3.0
    """
    new = flushed(as_optimizer(opt), Carry.of(model, state), extra)
    return new.joined, new.state
