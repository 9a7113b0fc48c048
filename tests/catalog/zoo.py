import eqopt
from eqopt import select


def stages(*stages, rate=0.01):
    return eqopt.Chain(*stages, eqopt.ScaleByLearningRate(rate))


OPTIMIZERS = {
    "ACProp": eqopt.ACProp(0.01),
    "ADOPT": eqopt.ADOPT(0.01),
    "AMSGrad": eqopt.AMSGrad(0.01),
    "AdEMAMix": eqopt.AdEMAMix(0.01, warmup_steps=10.0),
    "AdaBelief": eqopt.AdaBelief(0.01),
    "Adadelta": eqopt.Adadelta(1.0),
    "Adafactor": eqopt.Adafactor(0.01, 2, momentum=0.5, weight_decay_rate=1e-3),
    "Adagrad": eqopt.Adagrad(0.1),
    "AdamAtan2": eqopt.AdamAtan2(0.01),
    "Adamax": eqopt.Route(
        (select.matrices, eqopt.AdamaxW(0.01)), default=eqopt.Adamax(0.01)
    ),
    "Adan": eqopt.Adan(0.01),
    "COCOB": eqopt.COCOB(),
    "Fromage": eqopt.Fromage(0.01),
    "LAMB": eqopt.LAMB(0.01, weight_decay=0.01),
    "LARS": eqopt.LARS(1.0, 0.01),
    "Lion": eqopt.Lion(0.01),
    "MADGRAD": eqopt.MADGRAD(0.01),
    "MARS": eqopt.MARS(0.01),
    "NAdam": eqopt.Route(
        (select.matrices, eqopt.NAdamW(0.01)), default=eqopt.NAdam(0.01)
    ),
    "NovoGrad": eqopt.NovoGrad(0.01),
    "OptimisticAdam": eqopt.OptimisticAdam(0.01),
    "OptimisticGradientDescent": eqopt.OptimisticGradientDescent(0.1),
    "RAdam": eqopt.RAdam(0.05),
    "RMSProp": eqopt.RMSProp(0.01, centered=True, momentum=0.5),
    "Rprop": eqopt.Rprop(0.01),
    "SM3": eqopt.SM3(0.1),
    "SignSGD": eqopt.SignSGD(0.01),
    "Signum": eqopt.Signum(0.01),
    "SimplifiedAdEMAMix": eqopt.SimplifiedAdEMAMix(1e-3),
    "StableAdamW": eqopt.StableAdamW(0.01),
    "Yogi": eqopt.Yogi(0.01),
    "ScaleByAdamax-Amsgrad-Belief-Radam-Yogi": stages(
        eqopt.ScaleByAdamax(0.5),
        eqopt.ScaleByAmsgrad(0.5),
        eqopt.ScaleByBelief(0.5),
        eqopt.ScaleByRadam(0.5),
        eqopt.ScaleByYogi(0.5),
    ),
    "ScaleByAdadelta-Adan-Rms-Rss-Stddev": stages(
        eqopt.ScaleByAdadelta(),
        eqopt.ScaleByAdan(),
        eqopt.ScaleByRms(),
        eqopt.ScaleByRss(),
        eqopt.ScaleByStddev(),
    ),
    "ScaleByOptimisticGradient-Lion-Rprop-Sign": stages(
        eqopt.ScaleByOptimisticGradient(),
        eqopt.ScaleByLion(),
        eqopt.ScaleByRprop(1.0),
        eqopt.ScaleBySign(),
    ),
    "ScaleByFactoredRms-SM3-Novograd": stages(
        eqopt.ScaleByFactoredRms(min_dim_size_to_factor=2),
        eqopt.ScaleBySM3(0.5),
        eqopt.ScaleByNovograd(0.5),
    ),
    "ClipByBlockRms-ParamBlock-TrustRatio": stages(
        eqopt.ClipByBlockRms(0.5),
        eqopt.ScaleByParamBlockNorm(),
        eqopt.ScaleByParamBlockRms(),
        eqopt.ScaleByTrustRatio(),
    ),
}
