import jax
import jax.numpy as jnp

import eqopt
from eqopt import select

SGD = eqopt.SGD(0.1)
MOMENTUM = eqopt.SGD(0.1, 0.5, weight_decay=0.1)


def into_box(weights):
    return jax.tree.map(lambda w: w / jnp.maximum(1, jnp.abs(w) / 2), weights)


OPTIMIZERS = {
    "ScheduleFree": eqopt.ScheduleFree(
        eqopt.Route((select.matrices, eqopt.AdamW(0.02, b1=0.0)), default=SGD)
    ),
    "EMA-Average": eqopt.EMA(eqopt.Average(SGD, 2), 0.9),
    "Lookahead": eqopt.Lookahead(MOMENTUM, 2, 0.5, reset_state=True),
    "Cautious": eqopt.Cautious(eqopt.CautiousWeightDecay(MOMENTUM)),
    "SAM": eqopt.SAM(MOMENTUM),
    "SAM-opaque": eqopt.SAM(SGD, opaque_mode=True),
    "LBFGS": eqopt.LBFGS(1.0, memory_size=3),
    "PolyakSGD": eqopt.PolyakSGD(0.1, weight_decay=0.1),
    "DoG": eqopt.DoG(init_step=("learning_rate", 0.1), weight_decay=0.01),
    "DoWG": eqopt.DoWG(),
    "Momo": eqopt.Momo(0.1, adapt_lower_bound=True),
    "MomoAdam": eqopt.MomoAdam(weight_decay=0.1),
    "DAdaptAdamW": eqopt.DAdaptAdamW(estim_lr0=0.01, weight_decay=0.1),
    "Prodigy": eqopt.Prodigy(estim_lr0=0.01, weight_decay=0.1),
    "Sophia": eqopt.Sophia(0.01, update_interval=2),
    "NoisySGD": eqopt.NoisySGD(0.1),
    "elementwise-transforms": eqopt.Chain(
        eqopt.ZeroNaNs(),
        eqopt.Clip(0.5),
        eqopt.AddNoise(0.01, 0.55),
        eqopt.ScaleByEMA(0.5),
        SGD,
        eqopt.ReduceOnPlateau(0.5, patience=2),
    ),
    "unitwise-transforms": eqopt.Chain(
        eqopt.Centralize(),
        eqopt.AdaptiveGradClip(0.5),
        eqopt.Normalize(),
        SGD,
        eqopt.Project(into_box),
    ),
}
