import equinox as eqx
import jax
import jax.numpy as jnp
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
