import eqopt

OPTIMIZERS = {
    "RelativeSteps": eqopt.RelativeSteps(
        eqopt.SGD(0.02, 0.5, weight_decay=0.1), scale_rate=0.5, pretrained_factor=0.5
    )
}
