import jax.numpy as jnp

import eqopt
from eqopt import extend


class ThreeLosses(extend.AbstractTransform):
    """The gradients of three losses that add up to the one, and that conflict."""

    def transform(self, grads, state, context):
        def apart(grad):
            grad = extend.widen(grad)
            rising = jnp.where(grad.real > 0, grad, 0)
            return jnp.stack([rising, grad - 1.5 * rising, 0.5 * rising])

        return extend.each(apart, grads), state


COMBINERS = [
    eqopt.Chain(ThreeLosses(), cls())
    for cls in (eqopt.PCGrad, eqopt.ConFIG, eqopt.UPGrad)
]


def shrunk(weights, rate):
    return extend.each(lambda w: w / (1 + rate / 10), weights)


OPTIMIZERS = {
    "SSBroyden": eqopt.SSBroyden(),
    "GaussNewton": eqopt.GaussNewton(),
    "SGLD": eqopt.SGLD(0.1, 1e-4),
    "IVON": eqopt.IVON(0.1, 1e4, b2=0.999),
    "several-losses": eqopt.Chain(*COMBINERS, eqopt.SGD(0.1)),
    "Maximize": eqopt.Maximize(eqopt.Chain(eqopt.Scale(-1.0), eqopt.SGD(0.1))),
    "Proximal": eqopt.Proximal(eqopt.SGD(0.1), shrunk),
}
