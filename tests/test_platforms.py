"""A GPU or a TPU gives the CPU's result, from a program in a form of its own."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import eqopt
from tests.catalog import OPTIMIZERS
from tests.helpers import assert_close, needs, problem, run
from tests.platforms import as_on, branches, lowered, products

ADAMW = eqopt.AdamW(0.1)
CLIPPED = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), ADAMW)
MOMENTUM = eqopt.SGD(0.1, 0.9)


def step_for(platform, opt, leaves=2, dtype=jnp.float32, shape=(4, 16)):
    w = [jnp.ones(shape, dtype)] * leaves
    return lowered(opt.step, w, w, jax.eval_shape(opt.init, w), platform=platform)


@pytest.mark.parametrize(
    ("opt", "expected"),
    [
        (eqopt.ApplyIfFinite(CLIPPED), 0),
        (eqopt.LossScale(eqopt.Kahan(eqopt.CompressState(CLIPPED, "int8"))), 0),
        (eqopt.ApplyIfFinite(eqopt.MultiSteps(CLIPPED, 8)), 1),
        (eqopt.MultiSteps(ADAMW, 8, should_skip_update_fn=eqopt.skip_not_finite), 1),
        (eqopt.Chain(eqopt.AdaptiveGradClip(0.1), eqopt.LAMB(0.1)), 0),
        (eqopt.Adafactor(0.1), 0),
        (eqopt.NorMuon(0.1), 0),
        (eqopt.Shampoo(0.1), 1),
    ],
    ids=lambda x: type(x).__name__,
)
def test_an_accelerator_branches_only_around_rare_work(opt, expected):
    for platform, leaves in ("cuda", 1), ("cuda", 3), ("tpu", 3):
        text = step_for(platform, opt, leaves, jnp.bfloat16)
        assert branches(text) == expected


def test_an_accelerator_writes_a_kahan_sum_in_one_pass():
    assert "barrier" not in step_for("cuda", eqopt.Kahan(ADAMW), 2, jnp.bfloat16)


def test_a_cpu_skips_the_work_of_a_dropped_step():
    guarded = step_for("cpu", eqopt.ApplyIfFinite(ADAMW))
    assert branches(guarded) == 2  # the other is the check's second look


def test_a_guard_selects_nothing_that_a_branch_inside_it_has_held_back():
    def selects(opt):
        lines = step_for("cuda", opt, 1).splitlines()
        found = [x for x in lines if "stablehlo.select" in x and "4x16xf32" in x]
        return sum(
            len({*x.split(" : ")[0].replace(",", "").split()[-2:]}) - 1 for x in found
        )

    inner = eqopt.MultiSteps(ADAMW, 8)
    assert selects(eqopt.ApplyIfFinite(inner)) == selects(inner) + 1  # the accumulator


def test_only_an_accelerator_stacks_large_matrices():
    opt, large = eqopt.Muon(0.1), (4, 8192)
    assert "3x4x4x" in step_for("cuda", opt, 3, shape=large)
    assert "3x4x4x" not in step_for("cpu", opt, 3, shape=large)
    assert "3x4x4x" in step_for("cpu", opt, 3)  # which compiles sooner


GUARDED = {
    "clip": (eqopt.ApplyIfFinite(CLIPPED, 1), "float32"),
    "window": (eqopt.ApplyIfFinite(eqopt.MultiSteps(CLIPPED, 2)), "float32"),
    "nested": (
        eqopt.ApplyIfFinite(
            eqopt.MultiSteps(
                eqopt.MultiSteps(MOMENTUM, 2),
                2,
                should_skip_update_fn=lambda g, *_: (g["b"][1] > 0.5, ()),
            )
        ),
        "float32",
    ),
    "passing": (
        eqopt.ApplyIfFinite(
            eqopt.Chain(
                eqopt.ConditionallyTransform(eqopt.Trace(0.5), lambda t: t % 2 == 0),
                MOMENTUM,
            )
        ),
        "float32",
    ),
    "Kahan": (eqopt.LossScale(eqopt.Kahan(eqopt.SGD(2.0**-6)), 4.0), "float16"),
    "int8": (
        eqopt.CompressState(
            eqopt.ApplyIfFinite(eqopt.MultiSteps(MOMENTUM, 2)), "int8", 2, min_size=1
        ),
        "float32",
    ),
    "matrices": (
        eqopt.ApplyIfFinite(
            eqopt.Muon(0.1, orthogonalize=eqopt.NewtonSchulz(2, dtype="float32"))
        ),
        "float32",
    ),
}


def test_the_forms_agree_on_runs_with_dropped_steps():
    def ends(opt, dtype):
        w, grads = problem(12, {"v": (4, 3), "w": (4, 3), "b": (3,)}, dtype)
        for t, bad in (1, jnp.inf), (6, jnp.nan):
            grads[t]["b"] = grads[t]["b"].at[0].set(bad)
        return run(opt, w, grads)

    expected = {name: ends(*case) for name, case in GUARDED.items()}
    with as_on("cuda"):
        for name, case in GUARDED.items():
            assert_close(ends(*case), expected[name], 1e-5)


def test_the_forms_of_rules_agree_also_after_a_huge_gradient():
    def ends(name):
        w, grads = problem(4)
        grads[2]["w"] = 3e38 * jnp.sign(grads[2]["w"])
        return run(getattr(eqopt, name)(0.1), w, grads, value=2.0)

    names = "Adan", "DAdaptAdamW", "LAMB", "Momo", "MomoAdam", "Prodigy"
    expected = [*map(ends, names)]
    with as_on("cuda"):
        assert_close([*map(ends, names)], expected)


def test_a_dropped_step_has_no_derivative_and_runs_no_callback():
    def moved(rate, g):
        opt = eqopt.ApplyIfFinite(eqopt.Adam(rate))
        return opt.step(g, jnp.ones(()), opt.init(jnp.ones(())))[0]

    def noisy(count):
        jax.debug.callback(seen.append, count)
        return 0.1

    seen, grads = [], jnp.array([2.0, jnp.nan])
    plain = eqopt.ApplyIfFinite(eqopt.Adam(0.1))
    with as_on("cuda"):
        slopes = jax.vmap(jax.grad(moved, (0, 1)), (None, 0))(0.1, grads)
        assert_close(slopes, (np.array([-1, 0]), np.zeros(2)))
        opt, state = eqopt.ApplyIfFinite(eqopt.Adam(noisy)), plain.init(grads)
        jax.block_until_ready(opt.step(grads, grads, state))
    assert seen == []


@pytest.mark.parametrize(
    ("opt", "fast"),
    [
        (eqopt.SOAP(0.1), 2),
        (eqopt.KLSOAP(0.1), 2),
        (eqopt.Shampoo(0.1), 0),
        (eqopt.Kron(0.1), 6),
        (eqopt.Muon(0.1, orthogonalize=lambda x: x @ x.T @ x), 0),
        (OPTIMIZERS["Scion"], 0),
    ],
    ids=lambda x: type(x).__name__,
)
def test_float32_products_say_so_but_for_the_harmless_ones(opt, fast):
    for platform in "cuda", "tpu":
        found = products(step_for(platform, opt))
        assert found.count(("f32", False)) == fast < len(found)


def low_rank(steps, shape, rank):
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(n, rank)))[0] for n in shape)
    return u @ rng.normal(size=(steps, rank, rank)) @ v.T


def last_update(opt, grads):
    def body(state, grad):
        return opt.update(grad, state, grad)[::-1]

    grads = jnp.asarray(grads, jnp.float32)
    return np.float64(lax.scan(body, opt.init(grads[0]), grads)[1][-1])


def test_preconditioners_hold_under_an_accelerators_products():
    grads = low_rank(40, (64, 64), 16)
    opts = eqopt.SOAP(1.0), eqopt.Shampoo(1.0), eqopt.KLShampoo(1.0), eqopt.Kron(1.0)
    expected = [last_update(opt, grads) for opt in opts]
    with as_on("tpu"):  # which keeps fewer bits than a GPU
        for opt, exact in zip(opts, expected, strict=True):
            error = np.linalg.norm(last_update(opt, grads) - exact)
            assert error < 0.01 * np.linalg.norm(exact), opt


def test_shampoo_is_free_of_scale_on_gradients_of_low_rank():
    grads = low_rank(40, (16, 12), 2)

    def average(xs, decay):
        shares = decay ** np.arange(len(xs))[::-1]
        return np.tensordot(shares / shares.sum(), xs, 1)

    def root(factor):
        values, vectors = (x[..., -2:] for x in np.linalg.eigh(factor))
        return vectors * values**-0.25 @ vectors.T

    mean, turned = average(grads, 0.9), grads.swapaxes(1, 2)
    left, right = (root(average(x, 0.999)) for x in (grads @ turned, turned @ grads))
    exact = left @ mean @ right
    exact *= np.linalg.norm(mean / np.sqrt(average(grads**2, 0.999)))
    exact /= -np.linalg.norm(left @ mean @ right)
    for scale in 1e-12, 1, 100, 1e12:
        update = last_update(eqopt.Shampoo(1.0, eps=0.0), scale * grads)
        assert np.linalg.norm(update - exact) < 0.01 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.NorMuon(1.0),
        eqopt.Scion(1.0, norm="rms", constrained=False),
        eqopt.SOAP(1.0, eps=0.0),
        eqopt.Hyperball(eqopt.SGD(0.1)),
        eqopt.LAMB(1.0, eps=0.0),
    ],
    ids=lambda x: type(x).__name__,
)
def test_what_is_free_of_scale_on_paper_is_so_here(opt):
    w, grads = problem(12, {"w": (4, 4)})
    ends = [
        run(opt, w, jax.tree.map(lambda g, scale=scale: scale * g, grads))[0]
        for scale in (1, 2.0**-40, 2.0**40)
    ]
    assert_close(ends[1:], 2 * ends[:1], 1e-5)


WITHOUT_CASTS = """
import equinox as eqx, jax, jax.numpy as jnp, numpy as np, eqopt

def loss(model, x):
    return 24 * jnp.mean(jax.vmap(model)(x).astype(jnp.float32))

model = eqx.nn.LayerNorm(8, dtype=jnp.float16)
opt = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.AdamW(1e-3))
opt = eqopt.LossScale(eqopt.MasterWeights(opt))
x = jax.random.normal(jax.random.key(0), (16, 8), jnp.float16)
model, state, _ = eqopt.make_step(loss, opt)(model, opt.init(model), x)
assert state.total_skipped == 1 and (model.weight == 1).all() and not model.bias.any()

for dtype in jnp.bfloat16, jnp.float16:
    for write in eqopt.Kahan, eqopt.MasterWeights, eqopt.StochasticRounding:
        opt, w = write(eqopt.SGD(1e-4)), jnp.ones(256, dtype)
        def two(_, carry):  # so that a weight is read in the program that wrote it
            return opt.step(w, *opt.step(w, *carry))
        end, _ = jax.lax.fori_loop(0, 1000, two, (w, opt.init(w)))
        assert abs(np.float64(end).mean() - 0.8) < 0.005, (write, dtype)
"""


@needs(jax, "0.10", "XLA lacks the flag")
def test_checks_and_careful_writes_hold_when_xla_drops_casts():
    flags = {"XLA_FLAGS": "--xla_cpu_experimental_onednn_custom_call=true"}
    subprocess.run(
        [sys.executable, "-c", WITHOUT_CASTS], env=os.environ | flags, check=True
    )
