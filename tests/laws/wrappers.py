"""Every wrapper, as a function of its `inner`, beside its meaning in NumPy."""

import functools

import jax.numpy as jnp
import optax

import eqopt
from eqopt import extend
from tests.laws import meanings


class BaseState(extend.AbstractCountedState):
    mu: extend.Updates


class Base(extend.AbstractTreeRule[BaseState]):
    """The innermost stage, which reads the loss and shows whether a leaf is a stack."""

    learning_rate: extend.NonNegative
    weight_decay: extend.NonNegative = 0.1

    flattenable = True

    def init_state(self, context):
        return BaseState(extend.each(extend.zeros_like, context.weights))

    def direction(self, grads, state, context):
        mu = extend.each(lambda g, mu: (mu + g) / 2, grads, state.mu)
        value = context.objective.value
        rate = self.learning_rate / (1 + jnp.maximum(value, -value / 2))
        u = extend.each(lambda mu, x: mu / (1 + len(x.stack)), mu, context.layouts)
        return context.steps(u, rate, self.weight_decay), BaseState(mu)


def two_in_three(step):
    return step % 3 < 2


def shrunk(weights, rate):
    return extend.each(lambda w: w / (1 + rate), weights)


def bridged(inner):
    return eqopt.from_optax(optax.chain(optax.identity(), eqopt.to_optax(inner)))


def masked(inner):
    last = eqopt.select.path("c", required=False)
    return eqopt.Chain(eqopt.Masked(eqopt.SGD(0.01), last), eqopt.Masked(inner, ~last))


def given(wrapper, *args, **kwargs):
    return lambda inner: wrapper(inner, *args, **kwargs)


WRAPPERS = {
    "ApplyIfFinite": (eqopt.ApplyIfFinite, meanings.Guard),
    "Average": (eqopt.Average, meanings.Average),
    "bridged": (bridged, meanings.Same),
    "Cautious": (eqopt.Cautious, meanings.Cautious),
    "CautiousWeightDecay": (eqopt.CautiousWeightDecay, meanings.CautiousWeightDecay),
    "clipped": (
        functools.partial(eqopt.Chain, eqopt.ClipByGlobalNorm(100.0)),
        meanings.Clip,
    ),
    "CompressState": (given(eqopt.CompressState, jnp.bfloat16), meanings.Same),
    "ConditionallyMask": (
        given(eqopt.ConditionallyMask, two_in_three),
        meanings.ConditionallyMask,
    ),
    "ConditionallyTransform": (
        given(eqopt.ConditionallyTransform, two_in_three),
        meanings.ConditionallyTransform,
    ),
    "DiLoCo": (given(eqopt.DiLoCo, 4, 0.7, 0.5), meanings.DiLoCo),
    "EMA": (given(eqopt.EMA, 0.8), meanings.EMA),
    "EMANesterov": (given(eqopt.EMANesterov, 0.5, 0.8, 3, 99), meanings.EMANesterov),
    "Flatten": (eqopt.Flatten, meanings.Flatten),
    "Freeze": (given(eqopt.Freeze, eqopt.select.path("b")), meanings.Freeze),
    "Hyperball": (eqopt.Hyperball, meanings.Hyperball),
    "Kahan": (eqopt.Kahan, meanings.Same),
    "Offload": (eqopt.Offload, meanings.Same),
    "Lookahead": (given(eqopt.Lookahead, 4, 0.5), meanings.Lookahead),
    "LossScale": (given(eqopt.LossScale, 4.0, 3), meanings.Guard),
    "Masked": (masked, meanings.Masked),
    "MasterWeights": (eqopt.MasterWeights, meanings.Same),
    "Maximize": (eqopt.Maximize, meanings.Maximize),
    "Monitor": (given(eqopt.Monitor, 2), meanings.Same),
    "MultiSteps": (given(eqopt.MultiSteps, 2), meanings.MultiSteps),
    "Multiply": (given(eqopt.Multiply, {True: 0.5}), meanings.Halved),
    "opaque": (given(eqopt.SAM, opaque_mode=True), meanings.OpaqueSAM),
    "PerShard": (eqopt.PerShard, meanings.Same),
    "Proximal": (given(eqopt.Proximal, shrunk), meanings.Proximal),
    "RadialBrake": (eqopt.RadialBrake, meanings.RadialBrake),
    "RelativeSteps": (eqopt.RelativeSteps, meanings.RelativeSteps),
    "RoundToNearest": (eqopt.RoundToNearest, meanings.Same),
    "SAM": (eqopt.SAM, meanings.SAM),
    "ScheduleFree": (eqopt.ScheduleFree, meanings.ScheduleFree),
    "ShardState": (given(eqopt.ShardState, "data"), meanings.Same),
    "SkipSpikes": (given(eqopt.SkipSpikes, 16), meanings.SkipSpikes),
    "Stacked": (given(eqopt.Stacked, eqopt.select.path("a")), meanings.Stacked),
    "StochasticRounding": (eqopt.StochasticRounding, meanings.Same),
}
WRITES = {"Kahan", "MasterWeights", "StochasticRounding"}
REVISING = {
    "Cautious",
    "CautiousWeightDecay",
    "Hyperball",
    "RadialBrake",
    "RelativeSteps",
}
PASSING_STEPS = {
    "clipped",
    "CompressState",
    "Freeze",
    "Multiply",
    "Offload",
    "PerShard",
    "Stacked",
}
NEEDING_STEPS = REVISING | {"EMANesterov", "Proximal", "ScheduleFree"}
GIVING_STEPS = REVISING | PASSING_STEPS
