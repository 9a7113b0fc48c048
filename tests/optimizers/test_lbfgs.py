import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import select
from tests.helpers import assert_close, f32, mlp, run

X = np.random.default_rng(0).normal(size=(16, 2)).astype(np.float32)


def loss(model):
    return jnp.mean((jax.vmap(model)(X)[:, 0] - X[:, 0] + 2) ** 2)


def train(loss, opt, model, steps):
    step, state = eqopt.make_step(loss, opt), opt.init(model)
    for _ in range(steps):
        model, state, _ = step(model, state)
    return model


def test_value_fn_gets_the_whole_model():
    opt, model = eqopt.LBFGS(), mlp()
    value, g = eqx.filter_value_and_grad(loss)(model)
    new, _ = opt.step(g, model, opt.init(model), value=value, grad=g, value_fn=loss)
    assert loss(new) < value


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.Freeze(eqopt.LBFGS(), select.path("layers.0")),
        eqopt.Route(
            (select.path("layers.1"), eqopt.Flatten(eqopt.LBFGS())), default=None
        ),
    ],
)
def test_on_the_last_layer_it_finds_least_squares(opt):
    first = mlp().layers[0]
    features = np.c_[jax.nn.relu(jax.vmap(first)(X)), np.ones(16)]
    fitted = features @ np.linalg.lstsq(features, X[:, 0] - 2, rcond=None)[0]
    model = train(loss, opt, mlp(), 30)
    assert_close(model.layers[0], first, 0)
    assert_close(loss(model), np.mean((fitted - X[:, 0] + 2) ** 2), 1e-4)


def test_complex():
    z = train(lambda z: abs(z - (1 + 2j)) ** 2, eqopt.LBFGS(), jnp.complex64(0), 4)
    assert_close(z, 1 + 2j, 1e-5)


def test_float16_without_a_search():
    opt, w = eqopt.LBFGS(linesearch=None), jnp.float16(0.002)
    _, state = opt.update(w, opt.init(w), w)
    update, _ = opt.update(w / 2, state, w / 2)
    assert update.dtype == jnp.float16
    assert_close(update, -0.001)


def test_the_last_evaluation_is_reused_and_keywords_reach_the_loss():
    def distance(w, target):
        return jnp.sum(f32([1, 10]) * (w - target) ** 2)

    opt, w, target = eqopt.LBFGS(), jnp.zeros(2), f32([1, 2])
    state = opt.init(w)
    evaluate = jax.jit(optax.value_and_grad_from_state(distance))
    for _ in range(8):
        value, g = evaluate(w, target, state=state)
        extra = dict(value=value, grad=g, value_fn=distance, target=target, unused=1)
        w, state = opt.step(g, w, state, **extra)
    assert_close(w, target, 1e-4)
    assert evaluate(w + 5, target, state=state)[0] < 1e-6


def test_it_goes_on_after_a_step_of_zero():
    opt, w = eqopt.LBFGS(linesearch=None), jnp.zeros(())
    assert run(opt, w, [w, w + 1])[0] == -1
