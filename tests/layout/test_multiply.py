import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import SGD, AdamW, Multiply, MuP, select
from tests.helpers import assert_close, f32, random_like, run
from tests.layout.models import GRADS, KEY, MODEL, STACK, STACKED_GRADS, stacked

BLOCKS, HEAD = select.path("blocks"), select.path("head")
RATES = np.array([0.25, 0.5, 1.0], "float32")

BUILDS = {
    "LAMB": lambda a, b: eqopt.LAMB(0.1 * a, weight_decay=0.1 * b),
    "LARS": lambda a, b: eqopt.LARS(a, 0.1 * b, trust_coefficient=0.1),
    "Muon": lambda a, b: eqopt.Muon(0.1 * a, weight_decay=0.1 * b),
    "Hyperball": lambda a, b: eqopt.Hyperball(AdamW(0.1 * a, weight_decay=0.1 * b)),
    "ScheduleFree": lambda a, b: eqopt.ScheduleFree(SGD(0.1 * a, weight_decay=0.1 * b)),
    "Lookahead": lambda a, b: eqopt.Lookahead(
        eqopt.MultiSteps(SGD(0.1 * a), 2), 2, 0.5
    ),
    "Chain": lambda a, b: eqopt.Chain(
        optax.clip(0.5),
        eqopt.ScaleByAdam(),
        eqopt.AddDecayedWeights(0.1 * b),
        eqopt.ScaleByLearningRate(0.1 * a),
        eqopt.Scale(0.5),
    ),
    "Flatten": lambda a, b: eqopt.Flatten(AdamW(0.1 * a, weight_decay=0.1 * b)),
}


@pytest.mark.parametrize("name", BUILDS)
def test_it_equals_an_optimizer_for_each_group(name):
    build = BUILDS[name]
    routes = [
        (select.path(f"blocks.{i}"), build(2 * float(x), 3))
        for i, x in enumerate(RATES)
    ]
    expected, _ = run(
        eqopt.Route(*routes, (HEAD, build(2, 1)), default=build(1, 1)), MODEL, GRADS
    )
    opt = Multiply(
        build(1, 1), {BLOCKS: RATES, BLOCKS | HEAD: 2.0}, weight_decay={BLOCKS: 3}
    )
    assert_close(run(opt, STACK, STACKED_GRADS)[0], stacked(expected), 2e-5)


def test_an_array_counts_the_layers_of_a_list_too():
    opt = Multiply(optax.sgd(0.1, 0.5), {BLOCKS: RATES, BLOCKS[1]: 3.0})
    found = stacked(run(opt, MODEL, GRADS[:1])[0])
    assert_close(run(opt, STACK, STACKED_GRADS[:1])[0], found)
    moved = STACK["blocks"].gain.scale - found["blocks"].gain.scale
    assert_close(
        moved / STACKED_GRADS[0]["blocks"].gain.scale,
        np.outer([0.025, 0.15, 0.1], np.ones(4)),
        1e-4,
    )


def test_a_schedule_and_nested_factors():
    opt = Multiply(Multiply(SGD(1.0), lambda t: t + 1.0), 0.5)
    assert run(opt, f32(0), [f32(1)] * 3)[0] == -3


def test_a_helper_keeps_its_own_rate():
    w, _ = run(Multiply(eqopt.SAM(SGD(1.0)), 2.0), f32(0), [f32(1)])
    assert_close(w, 0.05)


def test_a_careful_write_inside_rounds_the_multiplied_step():
    one = jnp.ones(1, jnp.bfloat16)
    _, state = run(Multiply(eqopt.MasterWeights(SGD(1e-3)), 0.5), one, [one] * 4)
    assert_close(state.master, [0.998])


def test_a_tree_of_rates_can_be_learnt_and_swept():
    w = {"w": f32([1, 2])}

    def after_a_step(rates):
        return jnp.sum(run(Multiply(SGD(1.0), rates), w, [w])[0]["w"] ** 2) / 2

    assert_close(
        jax.grad(after_a_step)({"w": f32([0.5, 0.25])}), {"w": f32([-0.5, -3])}
    )
    assert_close(jax.vmap(after_a_step)({"w": f32([0, 1])}), [2.5, 0])


def test_it_adds_no_pass_over_memory():
    def temporary_and_results(opt):
        w = {"blocks": jnp.ones((3, 64, 64))}
        step = jax.jit(lambda g, w, state: opt.step(g, w, state))
        text = step.lower(w, w, opt.init(w)).compile().as_text()
        entry = text[text.index("ENTRY") :].splitlines()
        return sum("= f32[3,64,64]" in line and "fusion(" in line for line in entry)

    opt = Multiply(AdamW(0.1), {BLOCKS: RATES}, weight_decay=2.0)
    assert 0 < temporary_and_results(opt) == temporary_and_results(AdamW(0.1))


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: AdamW(RATES), "`Multiply`"),
        (lambda: AdamW({BLOCKS: 0.1}), "`Multiply`"),
        (lambda: AdamW(0.1, weight_decay=STACK), "`Multiply`"),
        (lambda: AdamW(lambda t: t * RATES), "`Multiply`"),
        (lambda: AdamW(lambda t: {"head": t}), "`Multiply`"),
        (lambda: AdamW(RATES * eqopt.schedules.Constant(0.1)), "`Multiply`"),
        (lambda: Multiply(SGD(0.1), {HEAD: RATES}), r"axes of `head.weight`, \(2, 4\)"),
        (lambda: Multiply(SGD(0.1), {HEAD: -1.0}), "at least 0"),
        (lambda: Multiply(SGD(0.1), {HEAD: "2"}), "a number, an array or a schedule"),
        (lambda: Multiply(SGD(0.1), {"heda": 2.0}), "factor at `heda`"),
        (lambda: Multiply(eqopt.Clip(0.1), 2.0), "around the optimizer"),
        (lambda: Multiply(optax.adamw(0.1), 1.0, weight_decay=2.0), "inside Optax"),
        (lambda: MuP(eqopt.LAMB(0.1), STACK), "steps of LAMB"),
        (lambda: MuP(SGD(0.1), {"head": STACK["head"]}), "no counterpart"),
    ],
)
def test_mistakes(build, words):
    with pytest.raises((ValueError, TypeError), match=words):
        build().init(STACK)


def network(width, depth=2, is_stacked=False):
    model = {
        "embed": eqx.nn.Embedding(5, width, key=KEY),
        "blocks": [eqx.nn.Linear(width, width, key=KEY)] * depth,
        "head": eqx.nn.Linear(width, 3, use_bias=False, key=KEY),
    }
    return stacked(model) if is_stacked else model


def factors(inner, base, model, **options):
    """How many times as far MuP moves the embedding, a matrix, a bias and the head."""
    w, g = jax.tree.map(jnp.zeros_like, model), random_like(model, 0)
    found = (run(opt, w, [g])[0] for opt in (MuP(inner, base, **options), inner))
    ratios = jax.tree.map(lambda x, y: float(jnp.median(x / y)), *found)
    block = ratios["blocks"][-1] if type(ratios["blocks"]) is list else ratios["blocks"]
    return f32(
        [ratios["embed"].weight, block.weight, block.bias, ratios["head"].weight]
    )


@pytest.mark.parametrize(
    ("inner", "expected"),
    [
        (eqopt.EMA(eqopt.Chain(eqopt.Clip(9.0), AdamW(0.1))), [1, 1 / 4, 1, 1]),
        (SGD(0.1), [4, 1, 4, 4]),
        (eqopt.Muon(0.1, scale="spectral", views={HEAD: None}), [1, 1, 1, 1]),
        (eqopt.Muon(0.1, scale="match_adamw", views={HEAD: None}), [1, 1 / 2, 1, 1]),
    ],
)
def test_the_factors_for_four_times_the_width(inner, expected):
    base = eqx.filter_eval_shape(network, 4)
    assert_close(factors(inner, base, network(16)), expected, 1e-5)


@pytest.mark.parametrize("is_stacked", [False, True])
def test_the_factors_for_depth(is_stacked):
    base, model = network(4, 2, is_stacked), network(8, 8, is_stacked)
    found = factors(AdamW(0.1), base, model, depth_alpha=0.5)
    assert_close(found, [1, 1 / 4, 1 / 2, 1], 1e-5)


def test_the_decay_of_a_step_stays_and_eps_shrinks():
    w, opt = jnp.ones((8, 8)), AdamW(0.5, eps=1.0, weight_decay=0.5)
    assert_close(run(MuP(opt, jnp.ones((2, 2))), w, [0 * w])[0], 0.75 * w)
    new, _ = run(MuP(opt, jnp.ones((2, 2)), depth_alpha=1), 0 * w, [w])
    assert_close(new, -0.5 / 4 / 1.25 * w)


def test_mup_keeps_the_contract():
    opt = MuP(AdamW(0.05), {"matrix": jnp.ones((2, 2)), "vector": jnp.ones(2)})
    refused = eqopt.testing.check_optimizer(opt)
    assert refused == ["odd leaves", "a bare array"]
