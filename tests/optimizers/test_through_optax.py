"""Algorithms with no class of their own."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from optax import contrib

import eqopt
from eqopt import select
from tests.helpers import arrays, assert_close, mlp, random_like, run, run_optax


@pytest.mark.parametrize(
    "tx",
    [
        contrib.galore(0.1, rank=1, update_proj_gap=3),
        contrib.mechanize(optax.adam(1.0), s_init=0.1),
    ],
    ids=["galore", "mechanic"],
)
def test_on_a_module_with_donation(tx, x64):
    opt, model = eqopt.from_optax(tx), mlp()
    grads = [random_like(model, seed) for seed in range(5)]
    weights, *flat = (jax.tree.leaves(arrays(x)) for x in (model, *grads))
    expected, _ = run_optax(tx, weights, flat)
    step, state = eqx.filter_jit(opt.step, donate="all"), opt.init(model)
    for grad in grads:
        model, state = step(grad, model, state)
    assert_close(jax.tree.leaves(arrays(model)), expected, 1e-9)


def per_example(model):
    gradient = eqx.filter_grad(lambda model, x: model(x)[0] ** 2)
    x = jax.random.normal(jax.random.key(1), (5, 2))
    return eqx.filter_vmap(gradient, in_axes=(None, 0))(model, x)


def test_dpsgd():
    tx, model = contrib.dpsgd(0.1, 0.1, 1.1, key=0, momentum=0.9), mlp()
    opt, grads = eqopt.from_optax(tx), [per_example(model)] * 3
    expected, _ = run_optax(tx, arrays(model), grads)
    assert_close(arrays(run(opt, model, grads)[0]), expected)
    updates, _ = opt.update(grads[0], opt.init(model), model)
    assert_close(updates, tx.update(grads[0], tx.init(arrays(model)))[0])


def test_private_aggregation_before_a_native_optimizer():
    aggregate = contrib.differentially_private_aggregate(1.0, 0.0, key=0)
    opt = eqopt.Freeze(eqopt.Chain(aggregate, eqopt.SGD(1.0)), select.path("b"))
    w = {"a": jnp.zeros(2), "b": jnp.zeros(())}
    g = {"a": jnp.array([[3.0, 4.0], [0.2, 0.0]]), "b": jnp.ones(2)}
    assert_close(run(opt, w, [g])[0], {"a": jnp.array([-0.4, -0.4]), "b": 0.0})


def test_an_axis_that_is_not_reduced_first_is_an_error():
    private = contrib.differentially_private_aggregate(1.0, 0.0, key=0)
    with pytest.raises(ValueError, match="Trace cannot go ahead of DP-SGD"):
        eqopt.Chain(eqopt.Trace(0.9), private).init(jnp.ones(3))
    opt = eqopt.from_optax(optax.sgd(0.1))
    with pytest.raises(ValueError, match=r"`w`.*\(5, 3\).*\(3,\)"):
        run(opt, {"w": jnp.ones(3)}, [{"w": jnp.ones((5, 3))}])
