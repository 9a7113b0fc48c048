"""One optimizer for any model, which needs no tuning.

A learning rate usually has to be tuned because it has units. Here the units cancel.
SOAP's direction does not depend on the scale of the loss, `ZClip` compares a gradient
only with the recent ones, and `RelativeSteps` measures each step in its parameter's own
size. What is left is the length of the run. Noisy steps add up as a random walk does,
so the rate falls with the square root of their number.

The constants were chosen with examples/benchmarks/race.py.
"""

import math
from typing import Any

import numpy as np

from .._combinators.chain import Chain
from .._fields.checked import NON_NEGATIVE, SOME_STEPS, Number
from .._optimizers.adam import Adam
from .._optimizers.matrix.soap import SOAP
from .._transforms.zclip import ZClip
from .._typing import checked
from .._wrappers.apply_if_finite import ApplyIfFinite
from .._wrappers.cautious import CautiousWeightDecay
from .._wrappers.relative_steps import RelativeSteps
from .._wrappers.schedule_free import ScheduleFree
from ..extend import AbstractOptimizer
from ..schedules import WarmupInverseSqrt, WarmupStableDecay

# A run that is much shorter than this gains nothing from a still higher rate.
_SHORT_RUN = 200
# Far below any gradient, and far above those whose squares underflow in float32. So
# small an epsilon lets SOAP's direction spike, and `RelativeSteps` clips the spikes.
_EPS = 1e-15


def _schedule(
    steps: int | None, peak: Number | None
) -> WarmupInverseSqrt | WarmupStableDecay:
    if peak is None:
        peak = float(f"{2.5 / math.sqrt((steps or 0) + _SHORT_RUN):.3g}")
    if steps is None:
        return WarmupInverseSqrt(peak, warmup_steps=10, timescale=_SHORT_RUN)
    return WarmupStableDecay(peak, steps // 50, steps, round(0.8 * steps))


@checked
def default_recipe(
    steps: int | float | np.integer | None = None,
    *,
    learning_rate: Number | None = None,
    weight_decay: Number = 0.05,
) -> AbstractOptimizer[Any]:
    """An optimizer for any model and any scale of loss, which needs no tuning.

    It is `SOAP` for matrices and `Adam` for other parameters, with steps in proportion
    to each parameter's size, a warm-up and a cooldown. It clips a gradient that is an
    outlier, and skips one that is not finite. A pretrained model is recognized by its
    weights, and gets 0.15 of the rate. Print the recipe to see the call that builds it.

    A matrix starts to move on the second step. If the layout of a parameter cannot be
    told from the model, `init` asks for `trace_layout`.

    Args:
        steps: The number of optimizer steps in the run, after which the rate is 0.
            Without it the recipe is `ScheduleFree`: stop at any time, and evaluate the
            weights that `eval_params` gives.
        learning_rate: The peak rate, as a fraction of each parameter's size, so it is
            not comparable to Adam's. By default it is `2.5 / sqrt(steps + 200)`.
        weight_decay: Weight decay for matrices. It is cautious: it applies only to
            the entries that the step already moves towards zero.

    Examples:
        >>> import jax.numpy as jnp, eqopt
        >>> def loss(w):
        ...     return jnp.sum((w - 1000) ** 2)
        >>> opt = eqopt.default_recipe(500)
        >>> w, _, _ = eqopt.run(loss, jnp.zeros(2), opt, steps=500)
        >>> print(w.round(-1))
        [1000. 1000.]
    """
    if steps is not None and steps not in SOME_STEPS:
        raise ValueError(
            f"default_recipe: `steps` must be {SOME_STEPS}, but got {steps}. Leave it "
            "out if the length of the run is not known."
        )
    if isinstance(learning_rate, int | float) and learning_rate not in NON_NEGATIVE:
        raise ValueError(
            f"default_recipe: `learning_rate` must be {NON_NEGATIVE}, but got "
            f"{learning_rate}."
        )
    rate = _schedule(None if steps is None else int(steps), learning_rate)
    b1 = 0.0 if steps is None else 0.6  # ScheduleFree takes the place of momentum
    # Adam decays nothing. It has the value so that `replace` finds only one.
    shared: dict[str, Any] = dict(b1=b1, b2=0.97, eps=_EPS, weight_decay=weight_decay)
    soap = SOAP(
        rate,
        **shared,
        precondition_every=4,
        max_precond_dim=1024,
        fallback=Adam(rate, **shared, mask=False),
    )
    relative = RelativeSteps(soap, scale_rate=0.5, pretrained_factor=0.15)
    opt = CautiousWeightDecay(relative)
    if steps is None:
        opt = ScheduleFree(opt)
    return ApplyIfFinite(Chain(ZClip(max_norm=None), opt))
