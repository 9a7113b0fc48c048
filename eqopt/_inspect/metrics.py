from collections import defaultdict
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._optax.bridge import OptaxLike, as_optimizer
from .._protocol.checks import check_kind
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.walk import Child, walk
from .._typing import OptState, PyTree, checked, promoting

_POOLED = {"skipped": jnp.sum, "skipped_in_a_row": jnp.max, "num_not_finite": jnp.sum}


def _is_unused(stage: AbstractOptimizer[Any], state: OptState) -> bool:
    """Whether it would remember something for a leaf, but has none."""
    empty, one = (
        len(jax.tree.leaves(eqx.filter_eval_shape(stage._init, w, None, None)))
        for w in (None, jnp.zeros((2, 2)))
    )
    return len(jax.tree.leaves(state)) == empty < one


@eqx.filter_jit
@promoting
def _metrics(optimizer: AbstractOptimizer[Any], state: OptState) -> dict[str, Array]:
    check_kind(state, eqx.filter_eval_shape(optimizer._init, None, None, None))
    found, steps, pooled = {}, defaultdict(list), defaultdict(list)
    for stage, own, _, groups, *_ in walk(Child(optimizer, state, None), None):
        if stage is None or (groups and stage.descends and _is_unused(stage, own)):
            continue
        for name, value in stage._report(own, None, None).metrics.items():
            # A copy, so that it outlives a state that the next step donates.
            value = jnp.array(value, copy=True)
            if name == "steps":
                steps[stage.descends is True].append(value)
            elif name in _POOLED:
                pooled[name].append(value)
            else:
                key = first = "/".join((name, *groups))
                for n in range(2, len(found) + 2):
                    key = f"{first}_{n}" if key in found else key
                found[key] = value
    if steps:  # those of the optimizers, or failing any, of whatever counts last
        found["steps"] = jnp.stack(steps[True] or steps[False][-1:]).max()
    return found | {name: _POOLED[name](jnp.stack(xs)) for name, xs in pooled.items()}


@checked
def metrics(opt: AbstractOptimizer[Any] | OptaxLike, state: PyTree) -> dict[str, Array]:
    """Return scalars to log, such as the learning rate and the gradient norm.

    They are read from `state`, through any wrappers. This works inside `jit`.

    | key | value | present with |
    |---|---|---|
    | `learning_rate` | the last step's learning rate | any optimizer |
    | `effective_learning_rate` | the estimated learning rate | `Prodigy`, `DoG`, ... |
    | `steps` | how many steps the optimizer has taken | any optimizer |
    | `grad_norm` | the last gradient's norm before clipping | `ClipByGlobalNorm` |
    | `skipped` | steps skipped in all | `ApplyIfFinite`, `LossScale`, `MultiSteps` |
    | `skipped_in_a_row` | consecutive skips, up to the last step | the same |
    | `num_not_finite` | inf and NaN elements in the last gradient | `skip_not_finite` |
    | `loss_scale` | the scale for the next step | `LossScale` |
    | `plateau_scale` | the factor on the updates | `ReduceOnPlateau` |
    | `step_size` | the factor that the last step used | `ScaleBySchedule` |

    A stage of your own adds what its `metrics` method gives.

    Inside a branch, such as a route of `Route`, a key gets the branch's name, as in
    `learning_rate/embed`, `/0`, `/default` or `/fallback`. A branch without parameters
    reports nothing, if its state shows that. A key that would repeat gets a number, as
    in `grad_norm_2`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.SGD(0.5))
        >>> w = jnp.array([3.0, 4.0])
        >>> w, state = opt.step(w, w, opt.init(w))
        >>> {name: x.item() for name, x in eqopt.metrics(opt, state).items()}
        {'grad_norm': 5.0, 'learning_rate': 0.5, 'steps': 1}
    """
    return _metrics(as_optimizer(opt), state)
