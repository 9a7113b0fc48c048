import jax
import jax.numpy as jnp
import optax
import pytest
from optax import contrib

import eqopt
from eqopt import select
from tests.helpers import assert_close, f32, run
from tests.objectives import follow, follow_optax

SGD = eqopt.SGD(0.25)


@pytest.mark.parametrize("opaque_mode", [False, True])
@pytest.mark.parametrize("options", [{}, dict(sync_period=3, reset_state=False)])
def test_matches_optax(opaque_mode, options, x64):
    options = dict(options, opaque_mode=opaque_mode)
    ascent = optax.chain(contrib.normalize(), optax.sgd(0.1, 0.5))
    tx = contrib.sam(optax.adamw(0.1, weight_decay=0.1), ascent, **options)
    ascent = eqopt.Chain(eqopt.Normalize(), eqopt.SGD(0.1, 0.5))
    opt = eqopt.SAM(eqopt.AdamW(0.1, weight_decay=0.1), ascent, **options)
    expected, _ = follow_optax(tx, ["grad_fn"])
    assert_close(follow(opt, ["grad_fn"])[0], expected, 1e-9)


@pytest.mark.parametrize("opaque_mode", [False, True])
@pytest.mark.parametrize("is_outside", [False, True])
def test_with_make_step_and_a_frozen_leaf(opaque_mode, is_outside):
    b = select.path("b")
    opt = eqopt.SAM(
        SGD if is_outside else eqopt.Freeze(SGD, b), opaque_mode=opaque_mode
    )
    opt = eqopt.Freeze(opt, b) if is_outside else opt
    step = eqopt.make_step(lambda w: (w["a"] * w["b"]) ** 2 / 2, opt)
    w = {"a": f32(1), "b": f32(1)}
    state = opt.init(w)
    for _ in range(1 if opaque_mode else 2):
        w, state, _ = step(w, state)
        assert w["b"] == 1
    assert_close(w["a"], 1 - 0.25 * 1.05)


def test_grad_fn_gets_the_whole_model_through_flatten():
    opt = eqopt.Flatten(eqopt.SAM(SGD, opaque_mode=True))
    opt, w = eqopt.Freeze(opt, select.path("b")), {"a": f32(1), "b": f32(2)}
    new, _ = run(opt, w, [w], grad_fn=lambda w, i: {"a": w["a"] * w["b"], "b": w["a"]})
    assert_close(new, {"a": 1 - 0.25 * 2.1, "b": 2.0})


def test_gradients_are_averaged_over_a_mapped_axis():
    opt, w = eqopt.SAM(SGD, opaque_mode=True, batch_axis_name="i"), f32(1)

    def step(x):
        return run(opt, w, [w], value_fn=lambda w: x * w)[0]

    assert_close(jax.vmap(step, axis_name="i")(f32([1, 3])), [0.5, 0.5])


def test_eval_params_undoes_the_ascent():
    opt = eqopt.SAM(SGD)
    w, state = run(opt, f32(1), [f32(3)])
    assert_close((w, eqopt.eval_params(opt, state, w)), (1.05, 1.0))
    w, state = run(opt, w, [f32(2)], state)
    assert_close((w, eqopt.eval_params(opt, state, w)), (0.5, 0.5))


def test_a_zero_gradient_gives_no_ascent():
    assert_close(run(eqopt.SAM(SGD), jnp.ones(2), [jnp.zeros(2)])[0], [1, 1], 0)


def test_a_period_of_one_is_the_inner_optimizer():
    assert run(eqopt.SAM(SGD, sync_period=1), f32(1), [f32(1)] * 3)[0] == 0.25
