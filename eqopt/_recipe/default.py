"""One optimizer for any model, which needs no tuning."""

from typing import Any

from .._combinators.chain import Chain
from .._optimizers.adam import Adam
from .._optimizers.matrix.soap import SOAP
from .._transforms.zclip import ZClip
from .._typing import checked
from .._wrappers.apply_if_finite import ApplyIfFinite
from .._wrappers.average import EMA
from ..extend import AbstractOptimizer
from ..schedules import WarmupConstant, WarmupStableDecay


@checked
def default_recipe(
    steps: int | None = None, *, learning_rate: Any = 0.01, weight_decay: Any = 0.01
) -> AbstractOptimizer[Any]:
    """An optimizer for any model, which needs no tuning.

    Args:
        steps: The length of the run. Without it, evaluate the model's `eval_params`.
        learning_rate: The peak of the schedule.
        weight_decay: Of the matrices.
    """
    if steps is None:
        rate = WarmupConstant(0.0, learning_rate, 20)
    else:
        rate = WarmupStableDecay(learning_rate, steps // 20, steps, round(0.6 * steps))
    soap = SOAP(
        rate,
        b1=0.9,
        weight_decay=weight_decay,
        precondition_every=4,
        max_precond_dim=2048,
        fallback=Adam(rate, b2=0.95),
    )
    opt = Chain(ZClip(max_norm=None), soap)
    return ApplyIfFinite(EMA(opt, 0.98) if steps is None else opt)
