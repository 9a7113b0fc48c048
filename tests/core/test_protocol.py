"""What every optimizer gets from the core: models as they are, dtypes, buffers."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from tests.helpers import arrays, assert_close, f32, mlp, random_like, run


def test_a_module_goes_in_unfiltered():
    model, opt = mlp(), eqopt.Adam(0.1)
    state = opt.init(model)
    assert len(jax.tree.leaves(state.mu)) == 4
    assert state.mu.activation is None
    grads = random_like(model, 0)
    new, _ = opt.step(grads, model, state)
    assert new.activation is model.activation
    expected = jax.tree.map(lambda w, g: w - 0.1 * jnp.sign(g), arrays(model), grads)
    assert_close(arrays(new), expected)


def test_integers_stay():
    opt, w, g = eqopt.Adam(0.1), jnp.array([7, -7]), f32([1, -1])
    assert run(opt, w, [g] * 3)[0].tolist() == [7, -7]
    updates, _ = opt.update(g, opt.init(w), w)
    assert optax.apply_updates(w, updates).tolist() == [7, -7]


def test_integers_stay_without_params():
    opt, w = eqopt.Adam(0.1), {"n": jnp.array([7, -7]), "x": f32(1)}
    updates, _ = opt.update({"n": f32([1, -1]), "x": f32(1)}, opt.init(w))
    assert_close(updates, {"n": jnp.zeros(2), "x": -0.1})


def test_float0_gradients():
    opt, w = eqopt.Adam(0.1), {"x": f32([1, 2]), "at": jnp.array([0])}
    g = jax.grad(lambda w: w["x"][w["at"]].sum(), allow_int=True)(w)
    expected = {"x": f32([0.9, 2]), "at": jnp.array([0])}
    assert_close(run(opt, w, [g])[0], expected)
    assert_close(optax.apply_updates(w, opt.update(g, opt.init(w), w)[0]), expected)


@pytest.mark.parametrize("opt", [eqopt.Adam(0.1), eqopt.from_optax(optax.adam(0.1))])
def test_a_missing_gradient_leaves_the_leaf_and_its_moments(opt):
    w = {"a": f32(1), "b": f32(1)}
    w, before = run(opt, w, [w])
    g = {"a": f32(1), "b": None}
    new, state = opt.step(g, w, before)
    assert_close(new, {"a": 0.8, "b": 0.9}, 1e-5)
    state, old = (s[0] if isinstance(s, tuple) else s for s in (state, before))
    assert (state.mu["b"], state.nu["b"]) == (old.mu["b"], old.nu["b"])
    assert state.count == 2
    assert opt.update(g, before, w)[0]["b"] == 0
    assert opt.update({"a": f32(1), "b": None}, before, w)[0]["a"] < 0


def test_keys_and_python_numbers_come_back():
    w = {"x": f32(1), "key": jax.random.key(0), "p": 0.5, "name": "layer"}
    new, state = run(eqopt.Adam(0.1), w, [arrays(w)])
    assert all(new[name] is w[name] for name in ("key", "p", "name"))
    assert len(jax.tree.leaves(state)) == 3


@pytest.mark.parametrize(("eps", "middle"), [(1e-8, -0.01), (1e-4, -0.00952)])
def test_float16_does_not_underflow(eps, middle):
    opt, g = eqopt.Adam(0.01, eps=eps), jnp.array([0, 0.002, 1], jnp.float16)
    updates, state = opt.update(g, opt.init(g))
    assert (updates.dtype, state.nu.dtype) == (jnp.float16, jnp.float32)
    assert_close(updates, [0, middle, -0.01], 1e-5)


def scanned(opt, w, g, n):
    def body(carry, _):
        return opt.step(g, *carry), None

    return jax.lax.scan(body, (w, opt.init(w)), length=n)[0]


def test_the_second_moment_of_bfloat16_weights_keeps_growing():
    w = jnp.ones((), jnp.bfloat16)
    _, state = scanned(eqopt.Adam(0.01), w, w, 3000)
    assert_close(state.nu, 1 - 0.999**3000, 1e-4)


@pytest.mark.parametrize("wrap", [lambda opt: opt, eqopt.ApplyIfFinite])
def test_float32_gradients_for_bfloat16_weights(wrap):
    w, _ = scanned(wrap(eqopt.Adam(0.125)), jnp.ones((), jnp.bfloat16), f32(1), 4)
    assert (w.dtype, w) == (jnp.bfloat16, 0.5)


def test_a_huge_gradient_does_not_stop_adam():
    opt = eqopt.Adam(0.1)
    first, state = run(opt, f32(0), [f32(1e30)])
    second, state = run(opt, first, [f32(1)], state)
    assert_close(first, -0.1)
    assert np.isfinite(state.nu) and second < first


def test_an_infinite_gradient_is_not_hidden():
    assert np.isnan(run(eqopt.Adam(0.1), f32(0), [f32(np.inf)])[0])


def test_hypergradient_through_a_zero_gradient():
    def final(rate):
        opt, w = eqopt.Adam(rate), f32([1, 0])
        state = opt.init(w)
        for _ in range(2):
            w, state = opt.step(w, w, state)
        return jnp.sum(w**2) / 2

    assert_close(jax.grad(final)(0.1), -1.5929, 1e-4)


def test_compilations():
    traces, w = [], f32([1, 2])

    @eqx.filter_jit
    def step(opt, state):
        traces.append(None)
        return opt.step(w, w, state)[0]

    for rate in 0.1, 0.2, 0.3, 0.3:
        opt = eqopt.Adam(jnp.array(rate))
        assert_close(step(opt, opt.init(w)), w - rate)
    assert len(traces) == 1
    for _ in range(2):
        opt = eqopt.Masked(eqopt.Adam(0.1), True)
        step(opt, opt.init(w))
    assert len(traces) == 2
    assert hash(eqopt.Adam(0.1, b2=0.9)) == hash(eqopt.Adam(0.1, b2=0.9))


def test_a_new_python_float_among_the_extras_does_not_compile():
    traces = []

    def is_low(step, value):
        traces.append(None)
        return value < 1

    opt, w = eqopt.ConditionallyMask(eqopt.SGD(1.0), is_low, True), f32(0)
    moved = [opt.step(f32(1), w, opt.init(w), value=v)[0] for v in (0.5, 2.0)]
    assert (moved, len(traces)) == ([-1, 0], 1)


def test_vmap_over_a_hyperparameter_is_a_sweep():
    rates = f32([0.1, 0.2])
    new = jax.vmap(lambda rate: run(eqopt.SGD(rate), f32(1), [f32(2)])[0])(rates)
    assert_close(new, 1 - 2 * rates)


def test_any_hyperparameter_takes_a_schedule():
    opt = eqopt.SGD(optax.linear_schedule(1, 0, 2), momentum=lambda count: count / 2)
    assert_close(run(opt, f32(0), [f32(1)] * 2)[0], -1 - 0.5 * 1.5)


def test_the_count_stops_instead_of_wrapping():
    opt, w, last = eqopt.Adam(0.1), f32(1), jnp.int32(2**31 - 1)
    new, state = opt.step(w, w, eqx.tree_at(lambda s: s.count, opt.init(w), last))
    assert state.count == last and new < 1


def test_optimizers_are_immutable():
    with pytest.raises(AttributeError):
        eqopt.Adam(0.1).b1 = 0.5


def test_update_needs_params_only_for_decay():
    g = f32([1])
    free, decaying = eqopt.AdamW(0.1, weight_decay=0.0), eqopt.AdamW(0.1)
    assert_close(free.update(g, free.init(g))[0], [-0.1])
    with pytest.raises(ValueError, match="AdamW needs the weights"):
        decaying.update(g, decaying.init(g))
