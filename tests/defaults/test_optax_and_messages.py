import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jaxtyping import TypeCheckError

import eqopt
from tests.helpers import assert_close, f32, mlp, run

pytestmark = pytest.mark.usefixtures("usual_promotion")


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (optax.MultiSteps(optax.sgd(1.0), 4), -1 - 15),
        (optax.MultiSteps(optax.sgd(1.0), 4, use_grad_mean=False), -4 - 30),
        (eqopt.compat.MultiSteps(optax.sgd(1.0), 4), -1 - 15),
        (optax.chain(optax.clip(10.0), optax.MultiSteps(optax.sgd(1.0), 8)), -4),
        (optax.MultiSteps(optax.sgd(1.0), 3), -1 - 31 / 3),
    ],
)
def test_fit_ends_a_window_of_optax(tx, expected):
    slopes = list(f32([1, 1, 1, 1, 10, 20]))
    w, *_ = eqopt.fit(jnp.multiply, jnp.zeros(()), tx, slopes, progress=False)
    assert_close(w, expected)


@pytest.mark.parametrize("frozen", [False, eqopt.select.path("b")])
def test_eval_params_of_optax_is_its_average(frozen):
    opt = eqopt.Freeze(optax.contrib.schedule_free_adamw(0.1), frozen)
    w = {"a": jnp.ones(2), "b": jnp.ones(2)}
    w, state = run(opt, w, [w] * 3)
    own = eqx.filter(w, {"a": True, "b": frozen is False})
    expected = eqx.combine(optax.contrib.schedule_free_eval_params(state, own), w)
    assert_close(eqopt.eval_params(opt, state, w), expected)
    assert (expected["a"] != w["a"]).all()


@pytest.mark.parametrize("name", ["model", "state"])
def test_a_donated_argument_is_named(name):
    opt, w = eqopt.Adam(0.1), jnp.ones(2)
    step, state = eqopt.make_step(jnp.sum, opt), opt.init(w)
    new, after, _ = step(w, state)
    with pytest.raises(RuntimeError, match=f"`{name}` was donated.*donate=False"):
        step(*((w, after) if name == "model" else (new, state)))


@pytest.mark.parametrize("train", [eqopt.fit, eqopt.run])
def test_a_wrong_type_takes_one_line(train):
    with pytest.raises(TypeCheckError) as error:
        train(jnp.sum, mlp(), eqopt.Adam(0.1), steps=1e3)
    assert str(error.value).endswith("'steps' must be int | None, but got 1000.0.")
    assert "\n" not in str(error.value)


class Net(eqx.Module):
    w: jax.Array

    def __call__(self, x):
        return self.w @ x


class LearntRate(eqx.Module):
    rates: jax.Array

    def __call__(self, count):
        return self.rates[count]


def test_a_model_is_no_learning_rate():
    for model in mlp(), Net(jnp.ones((2, 2))):
        with pytest.raises(TypeCheckError, match=r"goes to `opt.init\(model\)`"):
            eqopt.Adam(model, 1e-3)
    w = jnp.zeros(())
    assert run(eqopt.SGD(LearntRate(f32([1, 2]))), w, [w + 1] * 2)[0] == -3


def test_layers_that_were_frozen_do_not_start_late_in_optax():
    def frozen(n):
        return eqopt.Freeze(optax.adam(0.1), eqopt.select.path("w")[:n])

    w = {"w": jnp.ones((3, 2))}
    w, state = eqopt.run(lambda w: w["w"].sum(), w, frozen(2), steps=300)[:2]
    grads = {"w": jnp.ones((3, 2))}
    run(frozen(2), w, [grads], eqopt.migrate(state, frozen(2).init(w)))
    for opt in frozen(1), eqopt.from_optax(optax.adam(0.1)):
        with pytest.raises(ValueError, match="one bias correction"):
            opt.step(grads, w, state)
        with pytest.raises(ValueError, match="one bias correction"):
            eqopt.migrate(state, opt.init(w))
    adam = eqopt.Adam(0.1)
    new, _ = run(adam, w, [grads] * 20, eqopt.migrate(state, adam.init(w)))
    assert_close(w["w"] - new["w"], jnp.full((3, 2), 2.0), 1e-3)


def test_a_state_names_the_field_that_is_taken():
    with pytest.raises(TypeError, match="field `start`"):

        class State(eqopt.AbstractCountedState):
            start: jax.Array
