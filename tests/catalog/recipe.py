import eqopt

OPTIMIZERS = {
    "RelativeSteps": eqopt.RelativeSteps(eqopt.SGD(0.02, 0.5, weight_decay=0.1))
}
