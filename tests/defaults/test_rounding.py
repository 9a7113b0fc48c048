"""16-bit weights train with no wrapper, and complex ones descend."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import SGD, AdamW, Chain
from tests.helpers import assert_close, run


def loss(w):
    return jnp.sum(w.astype("float32") ** 2)


def mean(w):
    return np.asarray(w).astype(float).mean()


def trained(opt, dtype):
    return eqopt.run(loss, jnp.ones(1000, dtype), opt, steps=200)[0]


BOX = eqopt.Project(optax.projections.projection_non_negative)


@pytest.mark.parametrize(
    ("opt", "dtype"),
    [
        (AdamW(1e-3), "bfloat16"),
        (SGD(5e-5), "float16"),
        (optax.sgd(5e-4), "bfloat16"),
        (optax.adam(1e-3), "bfloat16"),
        (Chain(SGD(5e-4), BOX), "bfloat16"),
        (
            eqopt.ApplyIfFinite(eqopt.MultiSteps(eqopt.Flatten(SGD(5e-4)), 2)),
            "bfloat16",
        ),
        (eqopt.Lookahead(SGD(5e-4), 2, 0.5, reset_state=True), "bfloat16"),
    ],
)
def test_they_go_as_far_as_float32_weights(opt, dtype):
    expected = 1 - mean(trained(opt, "float32"))
    assert 1 - mean(trained(opt, dtype)) == pytest.approx(expected, rel=0.04)


def test_round_to_nearest_gives_the_numbers_of_optax():
    w = jnp.linspace(0, 2, 64).astype("bfloat16")
    expected = optax.apply_updates(w, jnp.full(64, -0.003).astype("bfloat16"))
    opt = eqopt.RoundToNearest(SGD(float(jnp.bfloat16(0.003))))
    assert_close(run(opt, w, [jnp.ones_like(w)])[0], expected, 0)
    assert mean(trained(eqopt.RoundToNearest(AdamW(1e-3)), "bfloat16")) == 1


@pytest.mark.parametrize("apply", [optax.apply_updates, eqx.apply_updates])
def test_update_and_apply_go_where_step_does(apply):
    opt, w = AdamW(1e-3), jnp.ones(1000, "bfloat16")
    state = opt.init(w)
    for _ in range(3):
        updates, _ = opt.update(w, state, w)
        new, state = opt.step(w, w, state)
        assert (apply(w, updates) == new).all() and (new != w).any()
        w = new


def test_the_result_of_a_transform_is_not_rounded_to_the_weights():
    opt, w = eqopt.Clip(1e-4), jnp.ones(8, "bfloat16")
    assert (opt.update(w, opt.init(w), w)[0] == jnp.bfloat16(1e-4)).all()


def test_a_skipped_step_changes_no_later_rounding():
    opt, w = eqopt.SkipSpikes(SGD(1e-3)), jnp.ones(1000, "bfloat16")
    assert_close(run(opt, w, [w, w * jnp.nan, w])[0], run(opt, w, [w, w])[0], 0)


def test_eight_bit_weights_are_refused():
    w = jnp.ones(2, "float8_e4m3fn")
    with pytest.raises(ValueError, match="RoundToNearest"):
        run(SGD(1e-3), w, [w])


@pytest.mark.parametrize("opt", [SGD(0.25), eqopt.SAM(SGD(0.25), opaque_mode=True)])
def test_a_complex_gradient_needs_its_convention(opt):
    def size(w):
        return jnp.abs(w["z"]) ** 2

    w = {"z": jnp.array(3 + 4j)}
    grads, state = jax.grad(size)(w), opt.init(w)
    with pytest.raises(ValueError, match="`z` is complex. Pass `conjugate=True`"):
        opt.step(grads, w, state)
    raw = opt.step(
        grads, w, state, conjugate=True, grad_fn=lambda w, _: jax.grad(size)(w)
    )
    given = opt.step(
        jax.tree.map(jnp.conj, grads), w, state, conjugate=False, value_fn=size
    )
    for new, _ in raw, given:
        assert_close(new["z"], 1.5 + 2j, 0.02)
