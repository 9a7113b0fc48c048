import jax.numpy as jnp
import optax
import pytest

import eqopt
from eqopt import SGD, select
from tests.helpers import assert_close, f32, run

W = {"a": f32(1), "b": f32(1)}
A, B = select.path("a"), select.path("b")


@pytest.mark.parametrize(
    ("inner", "grads", "a"),
    [
        (SGD(0.5), (2, 2), 0),
        (eqopt.AdamW(0.1, weight_decay=0.5), (2, 2), 0.85),
        (eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), SGD(1.0)), (0.5, 100), 0.5),
        (eqopt.ApplyIfFinite(SGD(1.0)), (0.5, jnp.nan), 0.5),
        (optax.adamw(0.1, weight_decay=0.5), (2, 2), 0.85),
    ],
)
def test_frozen_leaves_are_invisible(inner, grads, a):
    opt, g = eqopt.Freeze(inner, B), dict(zip("ab", f32(grads), strict=True))
    new, _ = run(opt, W, [g])
    assert_close(new["a"], a)
    assert new["b"] is W["b"]
    assert opt.update(g, opt.init(W), W)[0]["b"] == 0


def test_a_zero_gradient_does_not_freeze():
    opt, grads = eqopt.AdamW(0.1, weight_decay=0.5), [{"a": f32(2), "b": f32(0)}] * 10
    assert_close(run(opt, W, grads)[0]["b"], 0.95**10)
    new, state = run(eqopt.Freeze(opt, B), W, grads)
    assert new["b"] == 1 and state.mu["b"] is None


def test_a_clip_outside_counts_frozen_leaves():
    opt = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.Freeze(SGD(1.0), B))
    new, _ = run(opt, W, [{"a": f32(0.5), "b": f32(100)}])
    assert_close(new, {"a": 0.995, "b": 1})


@pytest.mark.parametrize(
    "wrap",
    [
        eqopt.ApplyIfFinite,
        lambda opt: eqopt.MultiSteps(opt, 2),
        lambda opt: eqopt.Chain(
            eqopt.ConditionallyTransform(opt, lambda step: step > 0), SGD(1.0)
        ),
        lambda opt: eqopt.Chain(opt, eqopt.AddDecayedWeights(0.5), optax.scale(1.0)),
    ],
)
def test_frozen_stays_frozen_inside_other_wrappers(wrap):
    new, _ = run(wrap(eqopt.Freeze(SGD(0.1), B)), W, [W] * 2)
    assert new["b"] is W["b"] and new["a"] != 1


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.Masked(SGD(0.5), A),
        eqopt.Masked(optax.sgd(0.5), A),
        eqopt.Masked(eqopt.Scale(-0.5), A),
        eqopt.Chain(optax.clip(9.0), eqopt.Masked(SGD(0.5), A)),
        eqopt.Route((A, SGD(0.5)), default=eqopt.ClipByGlobalNorm(9.0)),
    ],
)
def test_update_passes_a_raw_gradient_that_step_refuses(opt):
    assert_close(opt.update(W, opt.init(W))[0], {"a": -0.5, "b": 1})
    with pytest.raises(ValueError, match="`b`.*Freeze"):
        run(opt, W, [W])


def test_masks_that_cover_everything_are_accepted():
    opt = eqopt.Chain(eqopt.Masked(SGD(0.5), A), eqopt.Masked(optax.sgd(0.25), ~A))
    assert_close(run(opt, W, [W])[0], {"a": 0.5, "b": 0.75})
