import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from eqopt.control import (
    cached_jit,
    in_jit,
    maybe_do,
    maybe_static_cond,
    print_arg_shapes,
    scan,
)

both_ways = pytest.mark.parametrize(
    "wrap", [lambda f: f, eqx.filter_jit], ids=["eager", "jit"]
)


@pytest.fixture(scope="module")
def model():
    mlp = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
    return eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.25, inference=True)])


def double(tree):
    return jax.tree.map(lambda x: 2 * x if eqx.is_array(x) else x, tree)


def never(_):
    raise AssertionError("the other branch ran")


@both_ways
@pytest.mark.parametrize("known", [bool, np.bool_, jnp.array])
def test_a_known_predicate_meets_one_branch(wrap, known):
    yes, no, x = known(True), known(False), jnp.array(3.0)
    assert wrap(lambda x: maybe_static_cond(yes, double, never, x))(x) == 6
    assert wrap(lambda x: maybe_static_cond(no, never, double, x))(x) == 6


def test_a_traced_predicate_is_one_plain_cond():
    args = True, {"a": jnp.ones(2), "b": None}
    ours = jax.make_jaxpr(lambda p, x: maybe_do(p, double, x))(*args)
    plain = jax.make_jaxpr(lambda p, x: lax.cond(p, double, lambda x: x, x))(*args)
    assert str(ours) == str(plain)


@pytest.mark.parametrize("pred", [True, False])
def test_cond_keeps_functions_and_settings(model, pred):
    result = eqx.filter_jit(maybe_do)(jnp.array(pred), double, model)
    assert eqx.tree_equal(result, double(model) if pred else model, typematch=True)


def test_cond_chooses_between_python_numbers():
    choose = jax.jit(lambda p: maybe_do(p, lambda n: n + 1, 0))
    assert (choose(True), choose(False)) == (1, 0)


def test_cond_refuses_what_it_cannot_choose():
    with pytest.raises(ValueError, match=r"result\['f'\]"):
        jax.jit(lambda p: maybe_do(p, lambda _: {"f": min}, {"f": max}))(True)
    with pytest.raises(ValueError, match="`pred` must be a scalar"):
        maybe_do(jnp.array([True]), double, 1.0)


def test_maybe_do_under_grad_and_vmap():
    slope = jax.grad(lambda x: maybe_do(x > 0, lambda x: x**3, x))
    assert slope(2.0) == jax.jit(slope)(2.0) == 12
    assert jax.vmap(slope)(jnp.array([2.0, -2.0])).tolist() == [12, 1]


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda f: f, False),
        (jax.grad, False),
        (jax.vmap, False),
        (jax.jit, True),
        (lambda f: jax.jit(jax.vmap(f)), True),
        (lambda f: jax.grad(jax.jit(f)), True),
        (lambda f: jax.jit(jax.grad(f)), True),
        (lambda f: lambda x: jax.eval_shape(f, x), True),
    ],
)
def test_in_jit(transform, expected):
    seen = []
    transform(lambda x: (seen.append(in_jit()), x.sum())[1])(jnp.ones(2))
    assert seen == [expected]


@both_ways
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 3])
@pytest.mark.parametrize("has_xs", [True, False])
def test_scan_matches_lax(wrap, reverse, steps, has_xs):
    def f(carry, x):
        carry = 2 * carry + (1 if x is None else x["a"].sum())
        return carry, {
            "scalar": carry,
            "matrix": carry * jnp.eye(2),
            "n": 7,
            "no": None,
        }

    xs = {"a": jnp.arange(2.0 * steps).reshape(steps, 2)} if has_xs else None
    length = None if has_xs else steps
    ours = wrap(scan)(f, 0.0, xs, length, reverse)
    assert eqx.tree_equal(ours, lax.scan(f, 0.0, xs, length, reverse))


def test_scan_loops_in_python_only_outside_jit():
    seen = []

    def run():
        return scan(lambda c, x: (c, seen.append(x)), None, jnp.arange(3))

    run()
    assert [int(x) for x in seen] == [0, 1, 2]
    jax.jit(run)()
    assert len(seen) == 4


@both_ways
def test_scan_carries_and_slices_modules(wrap, model):
    result, _ = wrap(scan)(lambda m, _: (double(m), None), model, None, 2)
    assert eqx.tree_equal(result, double(double(model)), typematch=True)

    stack = eqx.filter_vmap(lambda _: model)(jnp.arange(2))
    x, layers = wrap(scan)(lambda x, layer: (layer(x), layer), jnp.ones(2), stack)
    np.testing.assert_allclose(x, model(model(jnp.ones(2))), rtol=1e-6)
    assert eqx.tree_equal(layers, stack)


@both_ways
def test_scan_is_differentiable(wrap):
    def cube(x):
        return scan(lambda c, _: (c * x, None), 1.0, None, 3)[0]

    assert wrap(jax.grad(cube))(jnp.array(2.0)) == 12


@both_ways
@pytest.mark.parametrize(
    ("xs", "length", "message"),
    [
        (None, None, "`length` must be given"),
        (None, -1, "at least 0"),
        (np.ones(2), 3, "`length` gives 3 steps, but `xs` gives 2"),
        ([np.ones(2), np.ones(3)], None, r"`xs\[1\]` gives 3"),
        ([np.ones(())], None, r"`xs\[0\]` is a scalar"),
    ],
)
def test_scan_refuses_bad_lengths(wrap, xs, length, message):
    with pytest.raises(ValueError, match=message):
        wrap(scan)(lambda c, _: (c, None), 0, xs, length)


@both_ways
@pytest.mark.parametrize(
    "new", [[np.ones(3, "f4")], [np.ones(2, "i4")], [min], {"a": np.ones(2, "f4")}]
)
def test_scan_refuses_a_changing_carry(wrap, new):
    with pytest.raises(TypeError, match="carry"):
        wrap(scan)(lambda c, _: (new, None), [np.ones(2, "f4")], None, 2)


def test_cached_jit_compiles_once(model):
    traces = []

    def f(model, *, x):
        traces.append(None)
        return model, model(x)

    for _ in range(2):
        same, y = cached_jit(f)(model, x=jnp.ones(2))
        gc.collect()
    assert len(traces) == 1
    assert eqx.tree_equal(same, model)
    np.testing.assert_allclose(y, model(jnp.ones(2)), rtol=1e-6)
    assert cached_jit(f, donate_argnums=[0]) is cached_jit(f, donate_argnums=[0])
    assert cached_jit(f, donate_argnums=[0]) is not cached_jit(f)


def test_cached_jit_takes_the_options_of_jax_jit():
    x = jnp.ones(2)
    f = cached_jit(lambda n, x: n * x, static_argnums=0, donate_argnames="x")
    assert f(3, x).tolist() == [3, 3]
    assert x.is_deleted()


def test_cached_jit_takes_modules_and_methods(model):
    class Plain:
        def twice(self, x):
            return 2 * x

    x, plain = jnp.ones(2), Plain()
    np.testing.assert_allclose(cached_jit(model)(x), model(x), rtol=1e-6)
    assert cached_jit(plain.twice) is cached_jit(plain.twice)
    assert cached_jit(plain.twice)(x).tolist() == [2, 2]


def test_cached_jit_frees_a_dead_function_and_its_constants():
    def use():
        constant = jnp.arange(3.0)

        def f(x):
            return x + constant

        assert cached_jit(f)(jnp.ones(3)).tolist() == [1, 2, 3]
        return weakref.ref(f), weakref.ref(constant)

    function, constant = use()
    gc.collect()
    assert function() is None
    assert constant() is None


def test_print_arg_shapes(capsys):
    @print_arg_shapes
    def f(x, *, rest):
        return x.sum()

    assert f(jnp.ones((2, 3)), rest=[jnp.arange(4), "text"]) == 6
    assert capsys.readouterr().out == "f(f32[2,3], rest=[i32[4], 'text'])\n"
