"""StochasticRounding, Kahan and MasterWeights."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import eqopt
from eqopt._numerics.rounding import round_nearest, round_randomly

from ..helpers import assert_close, problem, run

WRITERS = [eqopt.StochasticRounding, eqopt.Kahan, eqopt.MasterWeights]
NARROW = [jnp.bfloat16, jnp.float16]
N = 2**16
CHANCE = 4.5 / N**0.5  # four and a half standard errors of a correlation


def wide(x):
    return np.asarray(x).astype(np.float64)


def bits(x):
    return np.asarray(x).view(np.uint16)


@eqx.filter_jit
def repeat(opt, grads, w, steps):
    def body(_, carry):
        return opt.step(grads, *carry)

    return jax.lax.fori_loop(0, steps, body, (w, opt.init(w)))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("writer", WRITERS)
def test_small_steps_add_up(writer, dtype):
    w = jnp.ones(4096, dtype)
    new, _ = repeat(writer(eqopt.AdamW(1e-3, weight_decay=0.0)), w, w, 500)
    assert new.dtype == dtype
    # Half a unit in bfloat16's last place, and five standard errors of the random walk.
    assert wide(new).mean() == pytest.approx(0.5, abs=0.003)


def test_bfloat16_rounded_to_nearest_never_moves():
    w = jnp.ones(2, jnp.bfloat16)
    opt = eqopt.RoundToNearest(eqopt.AdamW(1e-3, weight_decay=0.0))
    assert_close(repeat(opt, w, w, 500)[0], [1, 1], 0)


@pytest.mark.parametrize("dtype", NARROW)
def test_rounding_is_unbiased_and_picks_a_neighbour(dtype):
    # Among them are a carry into the exponent and float16's subnormals.
    x = np.float32([1.0003, -1.0047, 1.9999, 300.7, -3e-5, 6.1e-5, 2e-8, -7e-8])
    y = wide(round_randomly(jnp.tile(x, (N, 1)), dtype, np.uint32(1)))
    grid = np.arange(0x7C00 if dtype == jnp.float16 else 0x7F80, dtype=np.uint16)
    grid = wide(grid.view(dtype))
    above = np.searchsorted(grid, abs(x))
    low, high = np.sign(x) * grid[above - 1], np.sign(x) * grid[above]
    assert ((y == low) | (y == high)).all()
    deviation = np.sqrt((x - low) * (high - x))
    assert (abs(y.mean(0) - x) <= CHANCE * deviation).all()


@pytest.mark.parametrize("dtype", NARROW)
def test_every_value_of_the_dtype_comes_through(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    x = every.astype(np.float32)
    is_nan = (x.view(np.uint32) & 0x7FFFFFFF) > 0x7F800000
    y = round_randomly(jnp.asarray(x), dtype, np.uint32(0))
    np.testing.assert_array_equal(bits(y)[~is_nan], bits(every)[~is_nan])
    assert np.isnan(np.asarray(y, np.float32)[is_nan]).all()


@pytest.mark.parametrize("dtype", NARROW)
def test_finite_stays_finite_and_nan_stays_nan(dtype):
    largest = float(jnp.finfo(dtype).max)
    x = np.float32([[largest * 1.001], [-np.finfo(np.float32).max]]).repeat(99, 1)
    y = wide(round_randomly(jnp.asarray(x), dtype, np.uint32(0)))
    assert (y == [[largest], [-largest]]).all()
    nans = np.uint32([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
    assert jnp.isnan(round_randomly(jnp.asarray(nans), dtype, np.uint32(0))).all()


@pytest.mark.parametrize("dtype", NARROW)
def test_nearest_is_numpys_cast(dtype):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=999) * 10 ** rng.uniform(-9, 4, 999))
    np.testing.assert_array_equal(round_nearest(x, dtype), wide(x.astype(dtype)))


def test_rounding_is_uncorrelated():
    """Each element lands halfway between two values, so it shows one random bit."""
    opt = eqopt.StochasticRounding(eqopt.SGD(2**-9))
    w = dict.fromkeys("ab", jnp.ones((256, 256), jnp.bfloat16))
    first, state = opt.step(w, w, opt.init(w))
    second, _ = opt.step(w, w, state)
    keyed, _ = opt.step(w, w, opt.init(w, key=jax.random.key(1)))
    seeded, _ = opt.step(w, w, eqopt.StochasticRounding(opt.inner, seed=1).init(w))
    routed, _ = run(eqopt.Route((eqopt.select.path("a"), opt), default=opt), w, [w])
    a = wide(first["a"])
    others = [first["b"], second["a"], keyed["a"], seeded["a"], routed["b"]]
    others += [np.roll(a, n, axis) for n in (1, 2, 16) for axis in (0, 1)]
    for other in others:
        assert abs(np.corrcoef(a.ravel(), wide(other).ravel())[0, 1]) < CHANCE
    assert abs((a == 1).mean() - 0.5) < CHANCE / 2


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharding_does_not_change_the_bits(kind):
    opt = eqopt.StochasticRounding(eqopt.SGD(2**-9))
    w = jnp.ones((8, 64), jnp.bfloat16)
    expected, _ = run(opt, w, [w])
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
    with jax.set_mesh(mesh):
        w = jax.device_put(w, NamedSharding(mesh, PartitionSpec("x", "y")))
        new, _ = run(opt, w, [w])
    assert new.sharding.is_equivalent_to(w.sharding, 2)
    np.testing.assert_array_equal(bits(new), bits(expected))


@pytest.mark.parametrize("inner", [eqopt.AdamW(0.01), optax.adamw(0.01)])
def test_master_weights_are_float32_training(inner):
    w, grads = problem(dtype=jnp.bfloat16)
    new, state = run(opt := eqopt.MasterWeights(inner), w, grads)
    expected, _ = run(opt.inner, jax.tree.map(jnp.float32, w), grads)
    assert_close(state.master, expected, 0)
    assert_close(new, jax.tree.map(jnp.bfloat16, expected), 0)


@pytest.mark.parametrize("dtype", NARROW)
def test_kahan_keeps_the_sum(dtype):
    w = jnp.array([1.0, -0.3, 1e-5, 0.0], dtype)
    step = np.float32([1e-4, 1e-4, 1e-8, 1e-8])
    new, state = repeat(eqopt.Kahan(eqopt.SGD(1.0)), -jnp.asarray(step), w, 100)
    moved = wide(new) + wide(state.compensation) - wide(w)
    # A step is added to at most 2**-8, in eight bits: 7.6% of it at worst.
    np.testing.assert_allclose(moved, 100 * step, rtol=0.076)


@pytest.mark.parametrize("writer", WRITERS)
def test_float32_leaves_pass_through_without_state(writer):
    w, grads = problem(3)
    opt = writer(inner := eqopt.Adam(1e-6))
    assert_close(run(opt, w, grads)[0], run(inner, w, grads)[0], 0)
    updates, state = opt.update(grads[0], opt.init(w), w)
    assert_close(updates, inner.update(grads[0], inner.init(w), w)[0], 0)
    own = eqx.tree_at(lambda s: s.inner_state, state, None)
    assert sum(x.nbytes for x in jax.tree.leaves(own)) <= 12


@pytest.mark.parametrize("writer", WRITERS)
def test_skipped_steps_and_missing_gradients_keep_the_bits(writer):
    w, (g,) = problem(1, {"a": (N,), "b": (9,)}, jnp.bfloat16)
    opt = writer(eqopt.ApplyIfFinite(eqopt.SGD(0.01)))
    w, state = run(opt, w, [g])
    new, after = opt.step({"a": g["a"].at[0].set(jnp.nan), "b": None}, w, state)
    assert_close(new, w, 0)
    new, _ = opt.step({"a": g["a"], "b": None}, w, after)
    assert new["b"] is w["b"]


@pytest.mark.parametrize("writer", WRITERS)
def test_an_average_inside_sees_unrounded_steps(writer):
    w = jnp.ones(4096, jnp.bfloat16)
    opt = writer(eqopt.Average(eqopt.SGD(1e-3)))
    new, state = repeat(opt, w, w, 199)
    assert wide(eqopt.eval_params(opt, state, new)).mean() == pytest.approx(0.9, 0.003)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("writer", WRITERS)
def test_hypergradients_pass_through_the_rounding(writer, dtype):
    def final(rate):
        w = jnp.ones((), dtype)
        return run(writer(eqopt.SGD(rate)), w, [w, w])[0].astype(jnp.float32)

    assert_close(jax.jit(jax.grad(final))(0.01), -2.0)


@pytest.mark.parametrize("writer", WRITERS)
def test_mistakes(writer):
    opt, w = writer(eqopt.SGD(0.1)), jnp.ones(2, jnp.bfloat16)
    with pytest.raises(ValueError, match="needs the weights"):
        opt.update(w, opt.init(w))
    with pytest.raises(ValueError, match="last stage"):
        eqopt.Chain(opt, eqopt.Scale(2.0))


@pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="older XLA drops barriers on a CPU"
)
def test_kahan_holds_one_leaf_in_float32_at_a_time():
    opt, w = eqopt.Kahan(eqopt.Adam(0.1)), [jnp.zeros((64, 64), jnp.bfloat16)] * 8
    step = jax.jit(lambda *args: opt.step(*args), donate_argnums=(1, 2))
    memory = step.lower(w, w, opt.init(w)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * 4 * w[0].size
