import jax
import jax.numpy as jnp
import optax
import pytest

import eqopt
from eqopt import select
from tests.helpers import arrays, assert_close, f32, mlp, problem, run, run_optax


def test_both_ways(x64):
    w, grads = problem()
    expected, _ = run_optax(optax.adamw(0.1), w, grads)
    assert_close(run(eqopt.from_optax(optax.adamw(0.1)), w, grads)[0], expected, 1e-12)
    assert_close(
        run_optax(eqopt.to_optax(eqopt.AdamW(0.1)), w, grads)[0], expected, 1e-10
    )


def test_optax_works_in_float32_on_float16_weights():
    opt, g = eqopt.from_optax(optax.adam(0.01)), jnp.array([0, 0.002], jnp.float16)
    assert_close(opt.update(g, opt.init(g))[0], [0, -0.01], 1e-5)


def test_optax_state_does_not_share_the_weights_buffers():
    opt, w = eqopt.from_optax(optax.contrib.prodigy()), f32([1, 2])
    step = jax.jit(
        lambda w, state: opt.step(f32([1, 1]), w, state), donate_argnums=(0, 1)
    )
    assert (step(w, opt.init(w))[0] < f32([1, 2])).all()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: eqopt.Freeze(tx, select.path("layers.0")),
        lambda tx: eqopt.Route((select.path("layers.1"), tx), default=None),
        lambda tx: eqopt.Freeze(eqopt.Flatten(tx), select.path("layers.0")),
    ],
)
def test_value_fn_gets_the_whole_model(wrap):
    def loss(model):
        return jnp.sum((model(f32([1, 2])) - 3) ** 2)

    model, opt = mlp(), wrap(optax.lbfgs())
    start, frozen = loss(model), jax.tree.map(jnp.copy, arrays(model.layers[0]))
    step, state = eqopt.make_step(loss, opt), opt.init(model)
    for _ in range(3):
        model, state, _ = step(model, state)
    assert loss(model) < 1e-6 * start
    assert_close(model.layers[0], frozen, 0)
