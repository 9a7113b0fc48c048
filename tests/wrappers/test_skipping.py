import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import eqopt
from eqopt import SGD, ApplyIfFinite, MultiSteps
from tests.helpers import assert_close, f32, needs, run, run_optax

NAN = float("nan")


def test_a_nan_costs_one_window():
    opt = MultiSteps(ApplyIfFinite(SGD(1.0)), 2)
    assert run(opt, f32(0), f32([1, NAN, 1, 1, 1, 1]))[0] == -2


def test_apply_if_finite_never_gives_up():
    w, state = run(ApplyIfFinite(SGD(1.0)), f32(0), f32([NAN] * 4 + [1]))
    assert (w, state.total_notfinite, state.notfinite_count) == (-1, 4, 0)
    assert state.last_finite and state.inner_state.count == 1


def test_apply_if_finite_gives_up_at_its_limit():
    opt = ApplyIfFinite(SGD(1.0), 2)
    assert run(opt, f32(0), f32([NAN] * 2))[0] == 0
    assert jnp.isnan(run(opt, f32(0), f32([NAN] * 3))[0])


@pytest.mark.parametrize(
    "dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.complex64]
)
def test_what_counts_as_finite(dtype):
    opt, w = ApplyIfFinite(SGD(0.0)), jnp.zeros((64, 1024), dtype)
    largest = jnp.full_like(w, jnp.finfo(dtype).max)
    grads = [
        w,
        largest,
        *(x.at[5, 7].set(y) for x in (w, largest) for y in (NAN, -jnp.inf)),
    ]
    finite = [bool(run(opt, w, [g])[1].last_finite) for g in grads]
    assert finite == [True, True, False, False, False, False]


def counting(calls):
    def update(grads, state, params=None):
        jax.debug.callback(lambda: calls.append(None))
        return grads, state

    return optax.GradientTransformation(lambda _: (), update)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda opt: MultiSteps(opt, 4),
        lambda opt: eqopt.ConditionallyMask(opt, lambda step: step % 4 == 0),
        lambda opt: eqopt.Chain(
            eqopt.ConditionallyTransform(opt, lambda step: step % 4 == 0), SGD(1.0)
        ),
    ],
)
def test_a_skipped_step_runs_no_inner_work(wrap):
    calls = []
    run(wrap(eqopt.Chain(counting(calls), SGD(1.0))), f32(0), f32([1] * 8))
    jax.effects_barrier()
    assert len(calls) == 2


@needs(jax, "0.10", "a CPU stores the squares that it sums")
@pytest.mark.parametrize("k", [1, 4])
def test_no_model_sized_temporary(k):
    inner = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.Adam(0.1))
    opt, w = ApplyIfFinite(MultiSteps(inner, k)), [jnp.ones((512, 512))] * 2
    step = jax.jit(lambda g, w, state: opt.step(g, w, state), donate_argnums=(1, 2))
    memory = step.lower(w, w, opt.init(w)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.5 * 2 * 512**2


def test_a_skipped_step_keeps_the_weights_bits():
    w, _ = run(MultiSteps(SGD(1.0), 2), f32(-0.0), [f32(1)])
    assert jnp.signbit(w)


def test_has_updated_with_a_scheduled_k():
    opt, w, seen = MultiSteps(SGD(1.0), lambda n: n + 1, False), f32(0), []
    state = opt.init(w)
    for _ in range(6):
        w, state = opt.step(f32(1), w, state)
        seen.append((int(w), bool(opt.has_updated(state))))
    assert seen == [(-1, 1), (-1, 0), (-3, 1), (-3, 0), (-3, 0), (-6, 1)]


def test_16_bit_gradients_accumulate_in_float32():
    w = jnp.zeros((), jnp.bfloat16)
    grads = [jnp.bfloat16(x) for x in (256, 1, 1, -256)]
    assert run(MultiSteps(SGD(1.0), 4, False), w, grads)[0] == -2


@pytest.mark.parametrize("name", ["skip_not_finite", "skip_large_updates"])
def test_skip_functions_match_optax(name):
    limit = {"max_squared_norm": 50.0} if "large" in name else {}
    ours, theirs = (
        functools.partial(getattr(m, name), **limit) for m in (eqopt, optax)
    )
    grads = f32([[1, 2], [NAN, jnp.inf], [3, 4], [1, 1], [1, 0], [NAN, 1], [30, 40]])
    for n in 2, 7:
        w, state = run(MultiSteps(SGD(1.0), 2, True, ours), f32([0, 0]), grads[:n])
        tx = optax.MultiSteps(optax.sgd(1.0), 2, True, theirs)
        expected, their_state = run_optax(tx, f32([0, 0]), grads[:n])
        assert_close(w, expected)
        assert state.mini_step == their_state.mini_step
        assert_close(
            *(jax.tree.map(jnp.nan_to_num, s.skip_state) for s in (state, their_state))
        )


def test_extras_reach_the_innermost_stage():
    def update(grads, state, params=None, *, factor, **_):
        return jax.tree.map(lambda g: -factor * g, grads), state

    opt = optax.GradientTransformationExtraArgs(lambda _: (), update)
    opt = eqopt.ConditionallyMask(eqopt.Flatten(opt), lambda step: True)
    opt = eqopt.Masked(ApplyIfFinite(MultiSteps(eqopt.Chain(opt), 1)), True)
    assert run(eqopt.Freeze(opt, False), f32(0), [f32(1)], factor=3.0)[0] == -3
