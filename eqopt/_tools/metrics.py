from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._core.bridge import OptaxLike, as_optimizer
from .._core.checks import check_kind
from .._core.fields import hyperparameters, resolve_schedules
from .._core.optimizer import AbstractOptimizer
from .._core.state import AbstractCountedState
from .._core.walk import Part, walk
from .._transforms.global_norm import ClipByGlobalNormState
from .._transforms.reduce_on_plateau import ReduceOnPlateauState
from .._transforms.scale import ScaleBySchedule
from .._typing import PyTree, checked
from .._wrappers.apply_if_finite import ApplyIfFiniteState
from .._wrappers.loss_scale import LossScaleState
from .._wrappers.multi_steps import MultiStepsState


def _readings(stage: AbstractOptimizer[Any], state: Any) -> Iterator[tuple[str, Any]]:
    """What one stage reports, under names that its group and position may extend."""
    if isinstance(state, AbstractCountedState):
        last = hyperparameters(
            resolve_schedules(stage, jnp.maximum(state.count - 1, 0))
        )
        if last.get("learning_rate") is not None:
            yield "learning_rate", last["learning_rate"]
        if isinstance(stage, ScaleBySchedule):
            yield "step_size", last["step_size_fn"]
    if isinstance(state, ReduceOnPlateauState):
        yield "plateau_scale", state.scale
    if isinstance(state, ClipByGlobalNormState):
        yield "grad_norm", state.grad_norm
    if isinstance(state, LossScaleState):
        yield "loss_scale", state.scale


@checked
def metrics(opt: AbstractOptimizer[Any] | OptaxLike, state: PyTree) -> dict[str, Array]:
    """Scalars for a logger, read from `state` through any wrappers. It works in `jit`.

    | key | value | present with |
    |---|---|---|
    | `learning_rate` | the rate that the last step used | any optimizer |
    | `steps` | how many steps the optimizer has taken | any optimizer |
    | `grad_norm` | the last gradient's norm before clipping | `ClipByGlobalNorm` |
    | `skipped` | steps skipped as not finite | `ApplyIfFinite`, `LossScale` |
    | `skipped_in_a_row` | how many of the latest steps were | the same |
    | `loss_scale` | the scale for the next step | `LossScale` |
    | `plateau_scale` | the factor on the updates | `ReduceOnPlateau` |
    | `step_size` | the factor that the last step used | `ScaleBySchedule` |

    Inside a branch a key gets the branch's name, as in `learning_rate/0`,
    `learning_rate/default` or `learning_rate/fallback`. A key that would repeat gets a
    number, as in `grad_norm_2`.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> opt = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.SGD(0.5))
        >>> w = jnp.array([3.0, 4.0])
        >>> w, state = opt.step(w, w, opt.init(w))
        >>> {name: x.item() for name, x in eqopt.metrics(opt, state).items()}
        {'grad_norm': 5.0, 'learning_rate': 0.5, 'steps': 1}
    """
    optimizer = as_optimizer(opt)
    check_kind(state, eqx.filter_eval_shape(optimizer._init, None, None, None))
    found, counts, skipped, in_a_row = {}, [], [], []
    visits = list(walk(Part(optimizer, state, None), None))
    # A wrapper with nothing to keep has its inner one's state, which counts once.
    for stage, own, _, groups, _ in {id(v.state): v for v in visits}.values():
        for name, value in () if stage is None else _readings(stage, own):
            key = first = "/".join((name, *groups))
            for n in range(2, len(found) + 2):
                key = f"{first}_{n}" if key in found else key
            # A copy, so that it outlives a state that the next step donates.
            found[key] = jnp.array(value, copy=True)
        match own:
            case AbstractCountedState(count=count):
                counts.append((stage is not None and stage._descends is True, count))
            case MultiStepsState(gradient_step=count):
                counts.append((False, count))
            case (
                ApplyIfFiniteState(total_notfinite=n) | LossScaleState(total_skipped=n)
            ):
                skipped.append(n)
                in_a_row.append(own.notfinite_count)
    if counts:
        # Those of the optimizers, or failing any, of whatever counts last.
        steps = [count for descends, count in counts if descends] or [counts[-1][1]]
        found["steps"] = jnp.stack(steps).max()
    if skipped:
        found["skipped"] = jnp.stack(skipped).sum()
        found["skipped_in_a_row"] = jnp.stack(in_a_row).max()
    return found
