"""The per-leaf optimizers and their stages, beside their twins in Optax."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import optax
import pytest
from optax import contrib

import eqopt
from tests.helpers import lenient

from ..helpers import assert_close, problem

pytestmark = pytest.mark.usefixtures("x64")

RATE = 0.05
MASK = {"w": True, "b": False}
BETAS = dict(b1=0.8, b2=0.9)
EPS = dict(eps=1e-3, eps_root=1e-4)
ADAM = BETAS | EPS
NESTEROV = ADAM | dict(nesterov=True)
DECAY = dict(weight_decay=0.1, mask=MASK)
NAMED_DECAY = dict(weight_decay=0.1, weight_decay_mask=MASK)
AMSGRAD = ADAM | dict(bias_correction_mu=False, bias_correction_nu=False)
RMS = dict(
    decay=0.8, eps=1e-3, initial_scale=0.5, eps_in_sqrt=False, bias_correction=True
)
RSS = dict(initial_accumulator_value=0.5, eps=1e-3)
RPROP = dict(eta_minus=0.4, eta_plus=1.5, min_step_size=0.01, max_step_size=0.1)
OPTIMISM = dict(alpha=0.7, beta=0.4)
FACTORED = dict(min_dim_size_to_factor=3, decay_rate=0.6)


def on_time(rprop, sign):
    """Optax's Rprop returns the previous step, and keeps the right one in its state."""

    @functools.wraps(rprop)
    def build(**kwargs):
        tx = rprop(**kwargs)

        def update(grads, state, params):
            _, state = tx.update(grads, state, params)
            steps = optax.tree.get(state, "prev_updates")
            return optax.tree.scale(sign, steps), state

        return optax.GradientTransformation(tx.init, update)

    return build


# The twin, and then sets of hyperparameters other than the defaults.
TWINS = {
    "ACProp": (contrib.acprop, ADAM | DECAY),
    "ADOPT": (
        contrib.adopt,
        BETAS | dict(eps=0.5, nesterov=True, clip_value_fn=lambda step: 0.1 * step),
        dict(use_clipping=False),
    ),
    "AMSGrad": (optax.amsgrad, AMSGRAD),
    "AdEMAMix": (
        contrib.ademamix,
        ADAM | DECAY | dict(b3=0.99, alpha=lambda count: 0.1 * count),
    ),
    "AdaBelief": (optax.adabelief, NESTEROV | NAMED_DECAY),
    "Adadelta": (optax.adadelta, NAMED_DECAY | dict(rho=0.8, eps=1e-3)),
    "Adafactor": (
        optax.adafactor,
        FACTORED
        | dict(decay_offset=-2, clipping_threshold=0.5, momentum=0.7, eps=1e-3)
        | dict(weight_decay_rate=0.01, weight_decay_mask=MASK),
        FACTORED
        | dict(factored=False, multiply_by_parameter_scale=False)
        | dict(clipping_threshold=None),
    ),
    "Adagrad": (optax.adagrad, RSS),
    "Adamax": (optax.adamax, BETAS | dict(eps=1e-3)),
    "AdamaxW": (optax.adamaxw, BETAS | DECAY | dict(eps=1e-3)),
    "Adan": (optax.adan, ADAM | DECAY | dict(b3=0.7)),
    "COCOB": (contrib.cocob, DECAY | dict(alpha=3.0, eps=1e-2)),
    "Fromage": (optax.fromage, dict(min_norm=2.0)),
    "LAMB": (optax.lamb, ADAM | DECAY),
    "LARS": (
        optax.lars,
        NAMED_DECAY
        | dict(trust_coefficient=0.1, eps=1e-2, momentum=0.7, nesterov=True)
        | dict(trust_ratio_mask=MASK),
    ),
    "Lion": (optax.lion, BETAS | DECAY),
    "MADGRAD": (contrib.madgrad, dict(momentum=0.5, weight_decay=0.1, eps=1e-3)),
    "NAdam": (optax.nadam, ADAM),
    "NAdamW": (optax.nadamw, ADAM | DECAY),
    "NovoGrad": (optax.novograd, ADAM | dict(weight_decay=0.1)),
    "OptimisticAdam": (
        optax.optimistic_adam_v2,
        ADAM | OPTIMISM | dict(nesterov=False),
    ),
    "OptimisticGradientDescent": (optax.optimistic_gradient_descent, OPTIMISM),
    "RAdam": (optax.radam, NESTEROV | dict(threshold=7.0)),
    "RMSProp": (
        optax.rmsprop,
        RMS | dict(centered=True, momentum=0.7, nesterov=True),
        dict(momentum=0.9),
    ),
    "Rprop": (on_time(optax.rprop, -1), RPROP | dict(learning_rate=RATE)),
    "SM3": (optax.sm3, dict(momentum=0.5, eps=1e-3, learning_rate=RATE)),
    "SignSGD": (optax.sign_sgd, {}),
    "Signum": (optax.signum, dict(beta=0.5)),
    "SimplifiedAdEMAMix": (contrib.simplified_ademamix, ADAM | DECAY | dict(alpha=2.0)),
    "Yogi": (optax.yogi, BETAS | dict(eps=1e-2)),
    "ClipByBlockRms": (optax.clip_by_block_rms, dict(threshold=1.0)),
    "ScaleByAdadelta": (optax.scale_by_adadelta, dict(rho=0.8, eps=1e-3)),
    "ScaleByAdamax": (optax.scale_by_adamax, BETAS | dict(eps=1e-3)),
    "ScaleByAdan": (optax.scale_by_adan, ADAM | dict(b3=0.7)),
    "ScaleByAmsgrad": (optax.scale_by_amsgrad, AMSGRAD),
    "ScaleByBelief": (optax.scale_by_belief, NESTEROV),
    "ScaleByFactoredRms": (
        optax.scale_by_factored_rms,
        FACTORED
        | dict(step_offset=-2, epsilon=1e-3)
        | dict(decay_rate_fn=lambda step, rate: 1 - rate / (step + 1.0)),
    ),
    "ScaleByLion": (
        optax.scale_by_lion,
        BETAS | dict(mode="smooth", smooth_beta=2.0),
        dict(b1=0.1, mode="refined"),
    ),
    "ScaleByNovograd": (optax.scale_by_novograd, ADAM | dict(weight_decay=0.1)),
    "ScaleByOptimisticGradient": (optax.scale_by_optimistic_gradient, OPTIMISM),
    "ScaleByParamBlockNorm": (optax.scale_by_param_block_norm, dict(min_scale=2.0)),
    "ScaleByParamBlockRms": (optax.scale_by_param_block_rms, dict(min_scale=2.0)),
    "ScaleByRadam": (optax.scale_by_radam, NESTEROV | dict(threshold=7.0)),
    "ScaleByRms": (optax.scale_by_rms, RMS),
    "ScaleByRprop": (on_time(optax.scale_by_rprop, 1), RPROP | dict(learning_rate=0.1)),
    "ScaleByRss": (optax.scale_by_rss, RSS),
    "ScaleBySM3": (optax.scale_by_sm3, BETAS | dict(eps=1e-3)),
    "ScaleBySign": (optax.scale_by_sign,),
    "ScaleByStddev": (optax.scale_by_stddev, RMS),
    "ScaleByTrustRatio": (
        optax.scale_by_trust_ratio,
        dict(min_norm=2.0, trust_coefficient=0.1, eps=1e-2),
    ),
    "ScaleByYogi": (optax.scale_by_yogi, ADAM | dict(initial_accumulator_value=0.5)),
}
STORAGE = {"mu_dtype", "accumulator_dtype", "dtype_momentum"}


def keywords(fn):
    return dict(inspect.signature(fn).parameters)


def required(name):
    given = keywords(TWINS[name][0]).values()
    return {p.name: RATE for p in given if p.default is p.empty}


def schedule(count):
    """It reaches zero, where momentum and Adafactor's decay still move the weights."""
    return RATE * jnp.maximum(1 - count.astype(float) / 15, 0)


def data(**options):
    params, grads = problem(**options)
    return params, jax.tree.map(lambda *xs: jnp.stack(xs), *grads)


def train(opt, params, grads, state=None):
    def step(carry, grad):
        if isinstance(opt, eqopt.AbstractOptimizer):
            return opt.step(grad, *carry), None
        updates, state = lenient(opt.update)(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    state = opt.init(params) if state is None else state
    return jax.lax.scan(step, (params, state), grads)[0][0]


def assert_same_run(opt, tx, **options):
    both = jax.jit(lambda *args: (train(opt, *args), train(tx, *args)))
    assert_close(*both(*data(**options)), tol=1e-9)


@functools.cache
def default_runs(name):
    """With default hyperparameters: the twin's run, ours, ours late, and ours flat."""
    opt = getattr(eqopt, name)(**required(name))
    tx = TWINS[name][0](**required(name))

    @jax.jit
    def runs(params, grads, count):
        start = dict.fromkeys(params, count)
        state = dataclasses.replace(opt.init(params), count=count, start=start)
        flat = train(eqopt.Flatten(opt), params, grads) if opt.flattenable else None
        return train(tx, params, grads), train(opt, params, grads, state), flat

    twin, ours, flat = runs(*data(), jnp.int32(0))
    return dict(twin=twin, ours=ours, flat=flat, late=runs(*data(), jnp.int32(5000))[1])


@pytest.mark.parametrize("name", TWINS)
def test_defaults_match(name):
    assert_close(default_runs(name)["ours"], default_runs(name)["twin"], tol=1e-9)


@pytest.mark.parametrize("name", TWINS)
def test_leaves_that_join_late_start_afresh(name):
    assert_close(default_runs(name)["late"], default_runs(name)["twin"], tol=1e-9)


@pytest.mark.parametrize("name", [n for n in TWINS if getattr(eqopt, n).flattenable])
def test_flatten_changes_nothing(name):
    assert_close(default_runs(name)["flat"], default_runs(name)["ours"], tol=1e-9)


@pytest.mark.parametrize(
    ("name", "changes"),
    [(name, changes) for name, (_, *cases) in TWINS.items() for changes in cases],
)
def test_other_hyperparameters_match(name, changes):
    cls, twin = getattr(eqopt, name), TWINS[name][0]
    if "learning_rate" in keywords(twin):
        changes = {"learning_rate": schedule} | changes
    # Optax rounds Adafactor's momentum to float32 unless it is told otherwise.
    wide = {"dtype_momentum": float} if name == "Adafactor" else {}
    tx = twin(**changes, **wide)
    if "weight_decay" in keywords(cls).keys() - keywords(twin):
        rate = changes["learning_rate"]
        decay = (lambda count: -0.1 * rate(count)) if callable(rate) else -0.1 * rate
        tx = optax.chain(tx, optax.add_decayed_weights(decay, MASK))
        changes = changes | DECAY
    assert_same_run(cls(**changes), tx)


@pytest.mark.parametrize("name", TWINS)
def test_signature_is_the_twins(name):
    ours, theirs = keywords(getattr(eqopt, name)), keywords(TWINS[name][0])
    positional = []
    for key, p in theirs.items():
        if key in STORAGE or p.kind is p.KEYWORD_ONLY:
            break
        positional.append(key)
    assert [k for k, p in ours.items() if p.kind is not p.KEYWORD_ONLY] == positional
    for key in theirs.keys() - STORAGE:
        default = theirs[key].default
        if inspect.isfunction(default):  # compared by the runs
            assert inspect.isfunction(ours[key].default)
        else:
            assert ours[key].default == default, key
    if "weight_decay" in ours.keys() - theirs:
        assert (ours["weight_decay"].default, ours["mask"].default) == (0, None)


@pytest.mark.parametrize(
    ("name", "changes"), [("Adafactor", FACTORED), ("SM3", {})], ids=str
)
def test_factors_of_higher_ranks_match(name, changes):
    shapes = {"tall": (5, 2, 3), "wide": (3, 2, 5, 1), "tied": (3, 4, 3)}
    opt, tx = getattr(eqopt, name)(RATE, **changes), TWINS[name][0](RATE, **changes)
    assert_same_run(opt, tx, shapes=shapes)


@pytest.mark.parametrize("name", ["LAMB", "LARS", "Fromage"])
def test_trust_ratio_is_one_for_zero_weights(name):
    params, grads = data()
    zeros = optax.tree.zeros_like(params)
    opts = getattr(eqopt, name)(RATE), TWINS[name][0](RATE)
    assert_close(*jax.jit(lambda: [train(o, zeros, grads) for o in opts])(), tol=1e-9)
