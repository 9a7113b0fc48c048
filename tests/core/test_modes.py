"""JAX's debugging modes, other generators, pickling and deep nesting."""

import functools
import pickle

import jax
import jax.numpy as jnp
import pytest

import eqopt
from eqopt import SGD
from tests.catalog import OPTIMIZERS
from tests.helpers import assert_close, f32, run
from tests.objectives import loss

CORE = [
    "SGD",
    "AdamW",
    "ClipByGlobalNorm",
    "MultiSteps-skip",
    "Flatten",
    "Route",
    "Muon",
    "Prodigy",
]
CORE += [
    "from_optax",
    "SAM-opaque",
    "Lookahead",
    "ScheduleFree",
    "Kahan",
    "CompressState",
]


@pytest.mark.parametrize("name", CORE)
def test_no_tracer_leaks(name):
    opt, w = OPTIMIZERS[name], {"w": jnp.ones((4, 3)), "b": jnp.ones(3)}

    def trace():
        new, state, _ = eqopt.make_step(loss, opt)(w, opt.init(w))
        return eqopt.eval_params(opt, state, new), eqopt.metrics(opt, state)

    with jax.checking_leaks():
        assert jax.eval_shape(trace)[0]["w"].shape == (4, 3)


def test_update_without_weights_makes_no_nan():
    opt, g = eqopt.Adam(0.5), f32([3, -4])
    with jax.debug_nans(True), jax.disable_jit():
        assert_close(opt.update(g, opt.init(g))[0], [-0.5, 0.5])


def test_metrics_move_nothing_to_the_device():
    opt = eqopt.ApplyIfFinite(SGD(0.5))
    state = opt.init(f32(0))
    with jax.transfer_guard("disallow"):
        found = eqopt.metrics(opt, state)
    assert found["learning_rate"] == 0.5


@pytest.mark.parametrize("opt", [eqopt.NoisySGD(0.1), eqopt.Kron(0.1)])
def test_a_key_of_another_generator(opt):
    w = jnp.eye(2) + 1
    states = (opt.init(w, key=jax.random.key(i, impl="rbg")) for i in range(2))
    first, second = (run(opt, w, [w], state)[0] for state in states)
    assert (first != second).all()


def test_a_state_of_integers_is_refused():
    opt, w = eqopt.Adam(0.1), f32([1, 2])
    state = jax.tree.map(lambda x: x.astype("int32"), opt.init(w))
    with pytest.raises(ValueError, match="int32 at `mu`, where float32"):
        opt.step(w, w, state)


def test_every_optimizer_without_a_lambda_pickles():
    for name, opt in OPTIMIZERS.items():
        # Optax's closures and JAX's ufuncs do not pickle either.
        if name not in ("from_optax", "streams") and "lambda" not in repr(opt):
            assert pickle.loads(pickle.dumps(opt)) == opt, name


@pytest.mark.parametrize(
    "wrap", [functools.partial(eqopt.Chain, eqopt.Clip(1.0)), eqopt.SAM]
)
def test_deep_nesting_is_not_exponential(wrap):
    opt = functools.reduce(lambda opt, _: wrap(opt), range(30), SGD(1.0))
    assert eqopt.metrics(opt, opt.init(f32(0)))["steps"] == 0


@pytest.mark.parametrize("value", [3.0, -3.0])
def test_a_plateau_at_a_loss_of_either_sign(value):
    opt = eqopt.ReduceOnPlateau(0.5, patience=2)
    assert run(opt, f32(0), [f32(1)] * 7, value=value)[1].scale == 0.125
