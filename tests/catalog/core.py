import jax.numpy as jnp
import optax

import eqopt
from eqopt import select

SGD = eqopt.SGD(0.1)
MOMENTUM = eqopt.SGD(0.1, 0.9)
ADAM = eqopt.Adam(0.01)


def by_rank(params):
    return eqopt.tree.nested_map(lambda x: min(x.ndim, 2), params)


OPTIMIZERS = {
    "SGD": SGD,
    "SGD-nesterov": eqopt.SGD(0.1, 0.9, nesterov=True, weight_decay=0.1),
    "Adam": ADAM,
    "AdamW": eqopt.AdamW(
        eqopt.schedules.WarmupCosine(0.01, 0, 100), mask=select.matrices, nesterov=True
    ),
    "Trace": eqopt.Chain(eqopt.Trace(0.9), eqopt.Scale(-0.1)),
    "ScaleByAdam": eqopt.Chain(
        eqopt.ScaleByAdam(),
        eqopt.AddDecayedWeights(0.1),
        eqopt.ScaleBySchedule(lambda count: 1 / (count + 1)),
        eqopt.ScaleByLearningRate(0.01),
    ),
    "ClipByGlobalNorm": eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), SGD),
    "Masked": eqopt.Chain(eqopt.Masked(eqopt.Trace(0.5), select.matrices), SGD),
    "Freeze": eqopt.Freeze(MOMENTUM, ~select.matrices),
    "MultiSteps": eqopt.MultiSteps(MOMENTUM, 2),
    "MultiSteps-skip": eqopt.MultiSteps(
        SGD, lambda step: 2, False, eqopt.skip_not_finite
    ),
    "ApplyIfFinite": eqopt.ApplyIfFinite(MOMENTUM),
    "ConditionallyMask": eqopt.ConditionallyMask(MOMENTUM, lambda step: step % 2 == 0),
    "ConditionallyTransform": eqopt.Chain(
        eqopt.ConditionallyTransform(eqopt.Trace(0.5), lambda step: step % 2 == 0), SGD
    ),
    "Flatten": eqopt.Flatten(ADAM),
    "Route": eqopt.Route((select.matrices, MOMENTUM), default=SGD),
    "Partition": eqopt.Partition({0: None, 1: SGD, 2: MOMENTUM}, by_rank),
    "streams": eqopt.Chain(
        eqopt.Reorder((0, 0)), eqopt.Parallel(SGD, MOMENTUM), eqopt.Merge(jnp.add)
    ),
    "Graft": eqopt.Graft(ADAM, SGD),
    "from_optax": eqopt.from_optax(optax.sgd(0.1, 0.9)),
}
