import eqopt

MOMENTUM = eqopt.SGD(0.1, 0.9)

OPTIMIZERS = {
    "StochasticRounding": eqopt.StochasticRounding(
        eqopt.CompressState(eqopt.MultiSteps(MOMENTUM, 2), "bfloat16", min_size=1)
    ),
    "Kahan": eqopt.ApplyIfFinite(eqopt.Kahan(MOMENTUM)),
    "MasterWeights": eqopt.Route(
        (eqopt.select.matrices, eqopt.MasterWeights(eqopt.ApplyIfFinite(MOMENTUM))),
        default=eqopt.Kahan(eqopt.MultiSteps(MOMENTUM, 2)),
    ),
    "RoundToNearest": eqopt.PerShard(eqopt.RoundToNearest(MOMENTUM)),
    "CompressState": eqopt.CompressState(eqopt.Adam(0.01), "int8", 2, min_size=1),
    "CompressState-int4": eqopt.CompressState(MOMENTUM, "int4", 2, min_size=1),
    "Offload": eqopt.ApplyIfFinite(eqopt.Offload(eqopt.EMA(MOMENTUM, 0.5))),
    # The contract's loss is not scaled.
    "LossScale": eqopt.MultiSteps(eqopt.LossScale(MOMENTUM, 1.0, 8), 2),
}
