import eqopt

MOMENTUM = eqopt.SGD(0.02, 0.5, weight_decay=0.1)

OPTIMIZERS = {
    "RadialBrake": eqopt.RadialBrake(MOMENTUM),
    "EMANesterov": eqopt.EMANesterov(MOMENTUM, 0.5, 0.8, start=1, stop=30),
    "DiLoCo": eqopt.DiLoCo(MOMENTUM, 2, 0.7, 0.5),
    "EMA-tail": eqopt.EMA(MOMENTUM, 0.8, False, start_step=2, blend=0.6),
}
