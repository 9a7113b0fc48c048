import eqopt

SGD = eqopt.SGD(0.1, 0.9)

OPTIMIZERS = {
    "Monitor": eqopt.Monitor(SGD, 2),
    "NoiseScale": eqopt.Chain(eqopt.NoiseScale(), SGD),
    "SkipSpikes": eqopt.SkipSpikes(SGD),
    "ZClip": eqopt.Chain(eqopt.ZClip(warmup_steps=2), SGD),
}
