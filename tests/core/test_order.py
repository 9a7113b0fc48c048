"""Order rules and traits. `python -m tests.core.test_order` prints the table."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import SGD, Chain, extend, select
from eqopt._protocol.order import RULES, WORDS
from tests.helpers import assert_close

W = jnp.array([0.5, 0.75])


def table():
    lines = ["| this | cannot go | this | because |", "|---|---|---|---|"]
    for rule in RULES:
        why = rule.why.format(outer="the first", inner="the second")
        where = WORDS.get(rule.where, "around")
        lines.append(f"| {rule.outer.words} | {where} | {rule.inner.words} | {why} |")
    return "\n".join(lines)


def test_the_manual_shows_the_table():
    assert table() in (Path(__file__).parents[2] / "docs/wrappers.md").read_text()


class Box(extend.AbstractWrapper):
    def wrap(self, grads, state, context):
        outcome = context.run(grads)
        weights = extend.each(lambda w: jnp.clip(w, 0, 1), outcome.weights)
        return outcome.with_weights(weights), state


class Probe(extend.AbstractTreeRule):
    learning_rate: extend.NonNegative = 0.1

    def init_state(self, context):
        return extend.CountState()

    def direction(self, grads, state, context):
        return context.objective.gradient(context.weights), state


class Guard(extend.AbstractWrapper):
    reads_gradients = False

    def wrap(self, grads, state, context):
        return context.run_if_finite()[0], state


class Halve(extend.AbstractWrapper):
    def wrap(self, grads, state, context):
        return context.run(extend.each(lambda g: g / 2, grads)), state


class Gated(extend.AbstractWrapper):
    """`init` cannot trace this one, which needs an extra argument."""

    def wrap(self, grads, state, context):
        floor, outcome = context.extra["floor"], context.run(grads)
        return outcome.with_weights(jnp.maximum(outcome.weights, floor)), state


def bridged(opt):
    return optax.chain(optax.identity(), eqopt.to_optax(opt))


def shrink(w, rate):
    return w


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Chain(Box(SGD(1.0)), eqopt.Scale(2.0)), "Box cannot go before Scale"),
        (lambda: eqopt.Graft(Box(SGD(1.0)), SGD(1.0)), "Graft cannot go around Box"),
        (lambda: eqopt.MultiSteps(Probe(), 2), "MultiSteps cannot go around Probe"),
        (lambda: Guard(eqopt.LossScale(SGD(1.0))), "hide overflows"),
        (lambda: Halve(eqopt.LossScale(SGD(1.0))), "Halve would meet scaled"),
        (lambda: Halve(eqopt.GaussNewton()), "Halve cannot go around GaussNewton"),
        (lambda: eqopt.ApplyIfFinite(eqopt.LossScale(SGD(1.0))), "hide overflows"),
        (lambda: Chain(eqopt.Clip(1.0), eqopt.GaussNewton()), "reads the residuals"),
        (lambda: eqopt.MultiSteps(Chain(eqopt.UPGrad(), SGD(1.0)), 2), "Put UPGrad"),
        (lambda: Chain(eqopt.Trace(0.9), eqopt.ConFIG(), SGD(1.0)), "Put ConFIG"),
        (lambda: eqopt.MultiSteps(bridged(eqopt.LBFGS()), 2), "around LBFGS"),
        (
            lambda: eqopt.Proximal(eqopt.Multiply(SGD(1.0), np.ones(2)), shrink),
            "Proximal needs one rate",
        ),
        (lambda: Chain(eqopt.ScaleByRms(), eqopt.SGLD(0.1)), "posterior"),
        (lambda: Chain(eqopt.SGLD(0.2), eqopt.ScaleBySchedule(0.1)), "posterior"),
        (lambda: eqopt.Cautious(eqopt.SGLD(0.2)), "posterior"),
        (lambda: eqopt.SAM(eqopt.Maximize(SGD(1.0))), "objective for a loss"),
        (lambda: eqopt.SkipSpikes(eqopt.Maximize(SGD(1.0))), "objective for a loss"),
    ],
)
def test_it_is_refused_by_init(build, message):
    with pytest.raises(ValueError, match=message):
        build().init(W)


@pytest.mark.parametrize(
    "opt", [Box(SGD(1.0)), Chain(eqopt.Scale(2.0), Box(SGD(1.0))), Halve(Box(SGD(2.0)))]
)
def test_an_inferred_trait_refuses_no_correct_order(opt):
    assert_close(opt.step(jnp.ones(2), W, opt.init(W))[0], [0, 0])


def test_a_wrapper_that_reads_no_weights_may_come_first():
    opt = Chain(Halve(SGD(1.0)), eqopt.Scale(0.5))
    assert_close(opt.step(jnp.ones(2), W, opt.init(W))[0], [0.25, 0.5])


def test_what_init_cannot_trace_is_refused_before_the_first_step():
    opt = Chain(Gated(SGD(1.0)), eqopt.Scale(2.0))
    with pytest.raises(ValueError, match="Gated cannot go before Scale"):
        opt.step(W, W, opt.init(W), floor=0.0)


def test_a_gradient_cannot_go_past_a_stage_of_optax():
    opt = optax.chain(optax.clip(1.0), eqopt.to_optax(eqopt.IVON(0.1, 10)))
    with pytest.raises(ValueError, match="IVON evaluates the loss itself"):
        eqopt.run(jnp.sum, W, opt, steps=1)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("owns_weight", True, "Did you mean `owns_weights`"),
        ("flatenable", True, "Did you mean `flattenable`"),
        ("need_step", property(lambda self: True), "Did you mean `needs_step`"),
        ("scales_like", "Adam", 'must be "adam"'),
    ],
)
def test_a_misspelt_trait_is_an_error(name, value, message):
    with pytest.raises(TypeError, match=message):
        type(Box)("Misspelt", (extend.AbstractWrapper,), {name: value})


def test_a_sampler_takes_a_clip_a_prior_and_a_box():
    box = eqopt.Project(optax.projections.projection_non_negative)
    parts = eqopt.Clip(9.0), eqopt.AddDecayedWeights(1.0), eqopt.SGLD(0.5, 0.0), box
    opt = Chain(*parts)
    assert_close(opt.step(jnp.array([1.0, 0.0]), W, opt.init(W))[0], [0, 0.375])


RATE = eqopt.schedules.WarmupCosine(0.1, 2, 10)


@pytest.mark.parametrize(
    "opt",
    [
        Chain(eqopt.Adam(0.1), eqopt.ScaleByLearningRate(RATE)),
        eqopt.ScaleByAdam(),
        Chain(eqopt.ScaleByAdam(), eqopt.ScaleBySchedule(RATE)),
        eqopt.EMA(Chain(eqopt.Muon(0.1), eqopt.Scale(-1.0))),
    ],
)
def test_a_recipe_that_climbs_is_refused(opt):
    for train in (
        lambda: eqopt.make_step(jnp.sum, opt)(W + 0, opt.init(W)),
        lambda: eqopt.run(jnp.sum, W, opt, steps=1),
        lambda: eqopt.fit(jnp.sum, W, opt, steps=1, progress=False),
    ):
        with pytest.raises(ValueError, match="uphill.*Maximize"):
            train()


class Descend(extend.AbstractTransform):
    def transform(self, grads, state, context):
        return extend.each(jnp.negative, grads), state


@pytest.mark.parametrize(
    "opt",
    [
        Chain(eqopt.ScaleBySign(), eqopt.Scale(-1.0)),
        Chain(SGD(2.0), eqopt.ScaleBySchedule(lambda count: 0.5)),
        Chain(eqopt.Masked(eqopt.Clip(1.0), select.matrices), Descend()),
        eqopt.Muon(0.1, fallback=SGD(1.0)),
        eqopt.SAM(SGD(1.0), opaque_mode=True),
    ],
)
def test_a_recipe_that_descends_is_not(opt):
    assert_close(eqopt.make_step(jnp.sum, opt)(W + 0, opt.init(W))[0], W - 1)


if __name__ == "__main__":
    print(table())
