"""Each program is run with Optax's wrappers and with ours, and must see the same."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import eqopt
from eqopt import compat
from tests.helpers import lenient

from .helpers import arrays, assert_close, mlp, needs, problem, random_like

MASK = {"w": True, "b": False}
ADAM = optax.adamw(optax.linear_schedule(0.1, 0.01, 5))
MOMENTUM = optax.sgd(0.1, 0.9)


def is_even(step):
    return step % 2 == 0


PROGRAMS = {
    "masked": lambda m: m.masked(ADAM, MASK),
    "masked-prefix": lambda m: m.masked(MOMENTUM, True),
    "masked-ints": lambda m: m.masked(MOMENTUM, {"w": 0, "b": 1}),
    "masked-function": lambda m: m.masked(
        MOMENTUM, lambda p: jax.tree.map(lambda x: x.ndim - 1, p)
    ),
    "masked-twice": lambda m: m.masked(m.masked(MOMENTUM, MASK), MASK),
    "flatten": lambda m: m.flatten(ADAM),
    "conditionally_mask": lambda m: m.conditionally_mask(ADAM, is_even),
    "conditionally_transform": lambda m: m.conditionally_transform(ADAM, is_even),
    "MultiSteps": lambda m: m.MultiSteps(opt=ADAM, every_k_schedule=3),
    "MultiSteps-sum": lambda m: m.MultiSteps(MOMENTUM, lambda n: n + 1, False),
    "MultiSteps-bfloat16": lambda m: m.MultiSteps(
        MOMENTUM, 2, accumulator_dtype=jnp.bfloat16
    ).gradient_transformation(),
    "finite": lambda m: m.apply_if_finite(m.MultiSteps(ADAM, 2), float("inf")),
    "finite-gives-up": lambda m: m.apply_if_finite(optax.zero_nans(), 1),
    "finite-skip": lambda m: m.MultiSteps(
        MOMENTUM, 2, should_skip_update_fn=m.skip_not_finite
    ),
    "large-skip": lambda m: m.MultiSteps(
        MOMENTUM, 2, True, functools.partial(m.skip_large_updates, max_squared_norm=14)
    ),
    "injected": lambda m: optax.inject_hyperparams(
        lambda rate: m.masked(optax.sgd(rate), MASK)
    )(0.1),
}


def trace(tx, params, grads, **extra):
    """The updates and the state after each gradient."""

    def step(state, grad):
        updates, state = lenient(tx.update)(grad, state, params, **extra)
        return state, (updates, state)

    stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *grads)
    return jax.lax.scan(step, tx.init(params), stacked)[1]


def assert_same(ours, theirs):
    theirs = jax.tree.map(
        lambda x: None if isinstance(x, optax.MaskedNode) else x,
        theirs,
        is_leaf=lambda x: isinstance(x, optax.MaskedNode),
    )
    assert_close(ours, theirs)
    dtypes = functools.partial(jax.tree.map, jnp.result_type)
    assert dtypes(ours) == dtypes(theirs)


NEWER = {"MultiSteps-bfloat16": needs(optax, "0.2.9", "no `accumulator_dtype`")}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=NEWER.get(name, ())) for name in PROGRAMS]
)
def test_updates_and_states_are_optaxs(name):
    params, grads = problem(7)
    if name.startswith("finite"):
        for i in 1, 2, 5:
            grads[i]["b"] = grads[i]["b"].at[0].set(jnp.nan)
    assert_same(*(trace(PROGRAMS[name](m), params, grads) for m in (compat, optax)))


@pytest.mark.parametrize("name", ["masked-ints", "MultiSteps-sum"])
def test_python_floats_are_weights(name):
    w = {"w": 1.0, "b": 2.0}
    ours, theirs = (PROGRAMS[name](m) for m in (compat, optax))
    assert_same(
        ours.update(w, ours.init(w), w), lenient(theirs.update)(w, theirs.init(w), w)
    )


def test_float32_gradients_of_16_bit_weights_are_not_rounded():
    params = {"w": jnp.ones(2, "float16"), "b": jnp.ones(2, "float16")}
    grads = [{"w": jnp.full(2, 1e6), "b": jnp.full(2, 1e6)}]
    assert_same(
        *(trace(m.masked(optax.scale(2), MASK), params, grads) for m in (compat, optax))
    )


def test_state_for_16_bit_weights_is_float32():
    state = compat.masked(MOMENTUM, True).init(jnp.ones(2, "bfloat16"))
    assert state.inner_state[0].trace.dtype == jnp.float32


def test_complex_gradients_are_accumulated_whole():
    tx, g = compat.MultiSteps(optax.sgd(1.0), 2), jnp.array(1 + 2j)
    assert_close(trace(tx, g, [g, 3 * g])[0], [0, -2 - 4j])


def test_extra_arguments():
    def update(updates, state, params=None, *, scale, **_):
        return jax.tree.map(jnp.multiply, updates, scale), state

    inner = optax.GradientTransformationExtraArgs(lambda _: (), update)
    params, grads = problem(3)

    def program(m):
        tx = m.masked(inner, MASK, mask_compatible_extra_args=True)
        tx = m.conditionally_mask(tx, lambda n, limit, **_: n < limit, True)
        return trace(tx, params, grads, scale=params, limit=2)

    assert_same(program(compat), program(optax))


def test_a_state_can_be_edited_as_optaxs():
    tx = compat.MultiSteps(optax.inject_hyperparams(optax.sgd)(1.0), 2)
    w = jnp.ones(2)
    state = tx.init(w)._replace(mini_step=1)
    state.inner_opt_state.hyperparams["learning_rate"] = 3.0
    assert not tx.has_updated(state)
    updates, state = tx.update(w, state)
    assert_close(updates, [-1.5, -1.5])
    assert tx.has_updated(state)
    assert optax.tree.get(state, "learning_rate") == 3


def test_types():
    init, _ = tx = compat.masked(ADAM, MASK)
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    state = init(problem(0)[0])
    assert isinstance(state, compat.MaskedState)
    assert isinstance(state.inner_state[0].mu["b"], compat.MaskedNode)
    ones = optax.tree_map_params(tx, jnp.ones_like, state).inner_state[0]
    assert (ones.mu["w"] == 1).all() and ones.count == 0
    assert compat.MultiSteps(ADAM, 2).inner_opt is ADAM


def test_an_unfiltered_model_and_eqopts_own_optimizers():
    model = mlp()
    grads = random_like(model, 0)
    inner = compat.masked(eqopt.SGD(1.0), eqopt.select.matrices)
    opt = eqopt.from_optax(compat.MultiSteps(inner, 1))
    for tx in compat.apply_if_finite(inner, 1), opt:
        updates, _ = tx.update(grads, tx.init(model), model)
        expected = jax.tree.map(lambda g: -g if g.ndim == 2 else g, grads)
        assert_close(updates, expected)


def test_a_mask_may_be_a_module():
    params = arrays(mlp())
    tx = compat.masked(optax.scale(0), jax.tree.map(lambda x: x.ndim == 2, params))
    updates, _ = tx.update(params, tx.init(params))
    assert not updates.layers[0].weight.any()
    assert eqx.tree_equal(updates.layers[0].bias, params.layers[0].bias)


def test_maybe_update_warns():
    with pytest.warns(DeprecationWarning, match="conditionally_transform") as caught:
        tx = compat.maybe_update(MOMENTUM, is_even)
    assert caught[0].filename == __file__
    params, grads = problem(3)
    ours = trace(tx, params, grads)
    assert isinstance(ours[1], compat.MaybeUpdateState)
    theirs = optax.conditionally_transform(MOMENTUM, is_even)
    assert_same(ours, trace(theirs, params, grads))


def test_a_state_of_another_transformation_is_refused():
    w = jnp.ones(2)
    with pytest.raises(ValueError, match="does not belong"):
        compat.masked(ADAM, True).update(w, ADAM.init(w), w)
