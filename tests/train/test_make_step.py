import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import SGD, make_step, select
from tests.helpers import arrays, assert_close, f32, mlp, run_optax


def test_it_trains_a_module_as_optax_does_and_compiles_once():
    traces, x = [], f32([1, 2])

    def loss(model, x, *, target):
        traces.append(None)
        return jnp.sum((model(x) - target) ** 2), {"x": x}

    model, opt = mlp(), eqopt.Adam(0.1)
    grads, _ = eqx.filter_grad(loss, has_aux=True)(model, x, target=x[0])
    expected, _ = run_optax(optax.adam(0.1), arrays(model), [grads])
    step, state = make_step(loss, opt, has_aux=True), opt.init(model)
    new, new_state, (first, aux) = step(model, state, x, target=x[0])
    assert_close(arrays(new), expected, 1e-5)
    assert model.layers[0].weight.is_deleted() and state.mu.layers[0].bias.is_deleted()
    assert not x.is_deleted() and aux["x"].tolist() == [1, 2]
    assert step(new, new_state, x, target=x[0])[2][0] < first
    assert len(traces) == 2


@jax.custom_jvp
def opaque(x):
    return x


@opaque.defjvp
def _(primals, tangents):
    raise AssertionError("a frozen leaf was differentiated")


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.Freeze(SGD(0.5), select.path("b")),
        eqopt.ApplyIfFinite(eqopt.Route((select.path("a"), SGD(0.5)), default=None)),
    ],
)
def test_frozen_leaves_are_not_differentiated(opt):
    w = {"a": f32(1), "b": f32(2)}
    w, _, _ = make_step(lambda w: w["a"] * opaque(w["b"]), opt)(w, opt.init(w))
    assert_close(w, {"a": 0, "b": 2})


def test_complex_gradients_are_conjugated():
    opt, z = SGD(0.5), jnp.zeros((), jnp.complex64)
    z, _, _ = make_step(lambda z: abs(z - (1 + 2j)) ** 2, opt)(z, opt.init(z))
    assert_close(z, 1 + 2j)


def square(w, target):
    return jnp.sum((w - target) ** 2)


def test_without_donation_the_arguments_stay_and_frozen_leaves_are_not_copied():
    opt, w = eqopt.Freeze(SGD(0.5), select.path("b")), {"a": f32(1), "b": f32(2)}
    step = make_step(lambda w: w["a"] * w["b"], opt, donate=False)
    new, _, _ = step(w, opt.init(w))
    assert (w["a"], new["a"]) == (1, 0) and new["b"] is w["b"]


@pytest.mark.parametrize("donate", [True, False])
def test_a_derivative_through_a_step_leaves_the_weights(donate):
    opt, w = SGD(0.25), f32(3)
    step = make_step(square, opt, donate=donate)
    assert jax.grad(lambda w: step(w, opt.init(w), f32(0))[0])(w) == 0.5
    assert jax.grad(lambda y: step(w, opt.init(w), y)[0])(f32(0)) == 0.5
    assert w == 3


def test_one_array_may_be_in_two_leaves_and_in_the_batch():
    opt, x = SGD(0.5), f32(2)
    step = make_step(lambda w, x: w["a"] * x + w["b"], opt)
    w = {"a": x, "b": x}
    assert_close(step(w, opt.init(w), x)[0], {"a": 1, "b": 1.5})
    assert x == 2


def test_a_stage_gets_extra_arguments_without_another_compilation():
    def loss(w, *, target):
        traces.append(None)
        return square(w, target)

    opt = eqopt.Chain(SGD(0.1), eqopt.ReduceOnPlateau(0.5, patience=1))
    step, w, traces = make_step(loss, opt, extra=["value"]), f32(0), []
    state = opt.init(w)
    for held_out in 1.0, 2.0, 3.0:
        w, state, _ = step(w, state, target=f32(1), value=held_out)
    assert eqopt.metrics(opt, state)["plateau_scale"] == 0.25 and len(traces) == 1
    with pytest.raises(TypeError, match="`extra` names `value`"):
        step(w, state, target=f32(1))


def test_aux_reaches_the_stages():
    def update(grads, state, params, *, aux, **_):
        return aux["update"], state

    tx = optax.GradientTransformationExtraArgs(lambda _: (), update)
    step = make_step(lambda w: (w, {"update": 3 * w}), tx, has_aux=True)
    assert step(f32(1), ())[0] == 4


def spectral():
    layer = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    make = eqx.nn.make_with_state(eqx.nn.SpectralNorm)
    return make(layer, "weight", key=jax.random.key(1))


def stateful(model, x, layers):
    y, layers = model(x, layers)
    return jnp.sum(y**2), layers


def test_the_layers_state_is_advanced_and_not_trained():
    opt, x, pair = eqopt.AdamW(0.1, weight_decay=0.5), f32([1, 2]), spectral()
    model, layers = spectral()
    grads, layers = eqx.filter_grad(stateful, has_aux=True)(model, x, layers)
    expected = opt.step(grads, model, opt.init(model))[0], layers
    state = opt.init(pair[0])
    assert_close(make_step(stateful, opt)(pair, state, x)[0], expected, 1e-5)


def test_the_pair_is_not_for_the_loss_or_for_init():
    opt, pair, x = eqopt.Adam(0.1), spectral(), f32([1, 2])
    with pytest.raises(TypeError, match="take the state as its last positional"):
        make_step(lambda model, x: model(x).sum(), opt)(pair, opt.init(pair[0]), x)
    with pytest.raises(ValueError, match="from the model alone"):
        make_step(stateful, opt)(pair, opt.init(pair), x)


@pytest.mark.filterwarnings('ignore:"seed" is deprecated')  # within Optax 0.2.6
@pytest.mark.parametrize("microbatches", [1, 3])
def test_dp_sgd_clips_each_example(microbatches):
    x = np.random.default_rng(0).normal(size=(6, 2, 2)).astype("f4")
    tx, w = optax.contrib.dpsgd(1.0, 2.0, 0.0, 0), jnp.ones((2, 2))
    options = dict(has_aux=True, per_example=True, microbatches=microbatches)
    step = make_step(lambda w, x: (jnp.sum(w * x), x[0]), tx, **options)
    new, _, (value, aux) = step(w, tx.init(w), x)
    sizes = np.linalg.norm(x, axis=(1, 2), keepdims=True)
    assert sizes.min() < 2 < sizes.max()
    assert_close(new, 1 - (x * np.minimum(1, 2 / sizes)).mean(0))
    assert_close(value, x.sum((1, 2)).mean())
    assert_close(aux, x[:, 0])


def test_per_example_needs_a_stage_that_reduces():
    step, w = make_step(square, SGD(0.1), per_example=True), jnp.ones(2)
    with pytest.raises(ValueError, match=r"shape \(3, 2\)"):
        step(w, SGD(0.1).init(w), jnp.ones((3, 2)))
