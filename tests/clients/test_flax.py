import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import core, linen, nnx, serialization
from flax.training.train_state import TrainState

import eqopt
from eqopt import compat, select

from ..helpers import assert_close
from ..test_clients import composed

X = np.random.default_rng(0).normal(size=(32, 3)).astype("f4")
Y = X @ np.array([[1.0], [-2.0], [0.5]], "f4") + 1


class Net(nnx.Module):
    def __init__(self, rngs):
        self.frozen = nnx.Linear(3, 8, rngs=rngs)
        self.head = nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.frozen(x))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(1, name="head")(linen.Dense(8, name="frozen")(x))


def train_nnx(tx, steps):
    model = Net(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(X) - Y) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    return model, [step(model, optimizer) for _ in range(steps)]


def test_nnx_optimizer_trains_a_composed_optimizer():
    model, losses = train_nnx(eqopt.to_optax(composed()), 150)
    assert losses[-1] < 0.01 * losses[0]
    assert_close(model.frozen.kernel[...], Net(nnx.Rngs(0)).frozen.kernel[...], 0)


def test_nnx_optimizer_follows_optax(usual_promotion):
    ours, theirs = eqopt.to_optax(eqopt.AdamW(0.05)), optax.adamw(0.05)
    assert_close(train_nnx(ours, 10)[1], train_nnx(theirs, 10)[1], 1e-4)


def create(tx):
    params = LinenNet().init(jax.random.key(0), X)
    return TrainState.create(apply_fn=LinenNet().apply, params=params, tx=tx)


@jax.jit
def step(state):
    def loss(params):
        return jnp.mean((state.apply_fn(params, X) - Y) ** 2)

    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value


def test_train_state_trains_a_composed_optimizer():
    first = create(eqopt.to_optax(composed()))
    last, losses = jax.lax.scan(lambda state, _: step(state), first, length=150)
    assert losses[-1] < 0.01 * losses[0]
    assert_close(last.params["params"]["frozen"], first.params["params"]["frozen"], 0)


@pytest.mark.parametrize("writer", [optax, compat])
def test_flax_serialization_of_compat_states(writer, usual_promotion):
    def fresh(m):
        return create(m.apply_if_finite(m.MultiSteps(optax.adam(0.1), 2), 3))

    state, _ = step(fresh(writer))
    restored = serialization.from_bytes(fresh(compat), serialization.to_bytes(state))
    assert_close(step(restored)[0].params, step(state)[0].params)


def test_a_train_state_round_trips_through_save(tmp_path):
    tx = eqopt.to_optax(composed())
    state, _ = step(create(tx))
    eqopt.save(tmp_path / "run", state)
    restored = eqopt.load(tmp_path / "run", state)
    assert_close(step(restored)[0].params, step(state)[0].params, 0)


def test_a_train_state_round_trips_through_orbax(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    first = create(eqopt.to_optax(eqopt.AdamW(0.1)))
    state, _ = step(first)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", first)
    assert_close(step(restored)[0].params, step(state)[0].params, 0)


NORM = linen.BatchNorm(use_running_average=True)


def norm_loss(variables, x):
    return jnp.mean(NORM.apply(variables, x) ** 2)


@pytest.mark.parametrize("kind", [dict, core.freeze])
def test_training_batch_statistics_is_refused(kind):
    variables, opt = kind(NORM.init(jax.random.key(0), X)), eqopt.AdamW(0.1)
    for train in (
        lambda: eqopt.make_step(norm_loss, opt)(variables, opt.init(variables), X),
        lambda: eqopt.run(norm_loss, variables, opt, X[None]),
        lambda: eqopt.fit(norm_loss, variables, opt, [X]),
    ):
        with pytest.raises(ValueError, match="`batch_stats.mean` is a running stat"):
            train()


def test_frozen_batch_statistics_stay_as_they_are():
    old = NORM.init(jax.random.key(0), X)
    opt = eqopt.Freeze(eqopt.AdamW(0.1), select.path("batch_stats"))
    new, _, _ = eqopt.run(norm_loss, old, opt, X[None])
    assert_close(new["batch_stats"], old["batch_stats"], 0)
    assert_close(new["params"]["scale"], [0.9] * 3, 1e-4)
