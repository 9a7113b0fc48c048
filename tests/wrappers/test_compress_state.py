import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import TypeCheckError
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import eqopt
from eqopt import extend
from eqopt._precision.codec import compress, is_compressed, is_quantized, load, store
from eqopt._protocol.traits import is_stage

from ..catalog import OPTIMIZERS
from ..helpers import assert_close, problem, run, sampled

DTYPES = ["bfloat16", "int8"]
SHAPES = {"w": (64, 64), "b": (64,)}
ADAM = eqopt.AdamW(0.01)


def values(stored):
    return np.asarray(load(stored, jnp.float32), np.float64)


def through(x, dtype="int8", salt=1):
    x = jnp.asarray(x, jnp.float32)
    return values(store(x, compress(x, dtype, 32), np.uint32(salt)))


def compressed(state):
    """The paths of the compressed arrays."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, x in jax.tree.leaves_with_path(state.inner_state, is_quantized)
        if is_compressed(x)
    }


def nbytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


@pytest.mark.parametrize("shape", [(3, 64), (64, 3, 3), (5, 45), (33,)])
@pytest.mark.parametrize("is_signed", [True, False])
def test_codes_are_within_one_level(shape, is_signed):
    x = np.random.default_rng(0).normal(size=shape)
    x = x if is_signed else x**2
    y = through(x)
    level = np.sqrt(1.01 * abs(x).max()) / (127 if is_signed else 255)
    assert (abs(np.sqrt(abs(x)) - np.sqrt(abs(y))) <= level).all()
    assert (x * y >= 0).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sign", [1, -1])
def test_storing_is_unbiased(dtype, sign):
    x = np.float32(np.geomspace(1e-4, 1.3, 32) * sign ** np.arange(32))
    y = through(np.tile(x, (2**14, 1)), dtype)
    assert (abs(y.mean(0) - x) <= 4.5 * y.std(0) / 2**7 + 1e-6 * abs(x)).all()


@pytest.mark.parametrize("shape", [(3, 64), (64, 3, 4), (5, 46), (34,)])
def test_four_bit_codes_are_within_one_level(shape):
    x = np.random.default_rng(0).normal(size=shape)
    signed, unit = through(x, "int4"), 1.01 * abs(x).max() / (7 * (7 + 3))
    codes = np.sqrt(abs(np.stack([x, signed])) / unit + 1.5**2) - 1.5
    assert (abs(codes[0] - codes[1]) <= 1).all()
    assert (x * signed >= 0).all()
    squares = np.float32(x**2 + 0.2)  # no more than 15 levels apart
    assert (abs(np.log(through(squares, "int4") / squares)) <= np.log(1.5)).all()
    assert compress(jnp.float32(x), "int4", 32).codes.nbytes == x.size / 2


@pytest.mark.parametrize("sign", [1, -1])
def test_four_bit_codes_are_unbiased_and_a_second_moment_never_vanishes(sign):
    x = np.float32(np.geomspace(0.02, 1.3, 32) * sign ** np.arange(32))
    y = through(np.tile(x, (2**14, 1)), "int4")
    assert (abs(y.mean(0) - x) <= 4.5 * y.std(0) / 2**7 + 1e-6 * abs(x)).all()
    assert through([[1.0, 1e-20, 0.0, 0.0]], "int4").tolist() == [[1, 2**-7, 0, 0]]
    assert not np.isfinite(through([[np.inf, 1], [np.nan, 1]], "int4")[:, 0]).any()


def test_four_bit_state_trains_and_goes_through_the_tools(tmp_path):
    w, grads = problem(12, {"w": (64, 64), "odd": (64, 33)})
    opt = eqopt.CompressState(ADAM, "int4")
    (new, state), (expected, exact) = run(opt, w, grads), run(ADAM, w, grads)
    gap, moved = (np.linalg.norm(x["w"] - expected["w"]) for x in (new, w))
    assert 0 < gap < 0.3 * moved
    assert [x.bits for x in state.inner_state.mu.values()] == [8, 4]
    eqopt.save(tmp_path / "state", state)
    assert eqx.tree_equal(eqopt.load(tmp_path / "state", opt.init(w)), state)
    nu = values(state.inner_state.nu["w"])
    assert_close(eqopt.migrate(state, ADAM.init(w)).nu["w"], nu, 0)
    narrowed = values(eqopt.migrate(exact, opt.init(w)).inner_state.nu["w"])
    assert (abs(np.log(narrowed / exact.nu["w"])) <= np.log(1.5)).all()
    cleared = eqopt.reset(opt, state, w, eqopt.select.path("w")[:2]).inner_state.nu["w"]
    assert_close(values(cleared).tolist()[2:], nu.tolist()[2:], 0)
    assert not values(cleared)[:2].any()


@pytest.mark.parametrize(
    "inner", [eqopt.Lion(0.1), eqopt.AMSGrad(0.1), eqopt.Prodigy(), optax.lion(0.1)]
)
def test_four_bits_are_refused_for_a_state_that_they_would_ruin(inner):
    with pytest.raises(ValueError, match='would ruin .* Use "int8"'):
        jax.eval_shape(eqopt.CompressState(inner, "int4").init, jnp.ones((32, 32)))


def test_extreme_groups():
    largest = np.finfo(np.float32).max
    x = np.zeros((6, 32), np.float32)
    x[1:, :2] = [[1e30, 1e-30], [2e-38, -0.0], [-largest, 1], [np.inf, 1], [np.nan, 1]]
    y = through(x)
    assert (y[0] == 0).all() and (y[:4, 2:] == 0).all()
    assert y[1, 1] > 0 and y[2, 0] > 0
    np.testing.assert_allclose(y[[1, 3], 0], [1e30, -largest], rtol=0.01)
    assert not np.isfinite(y[4:, 0]).any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_second_moment_decays_beside_one_that_does_not(dtype):
    opt, w = eqopt.CompressState(eqopt.Adam(0.0), dtype), jnp.zeros((128, 32))
    ones = jnp.ones_like(w)

    def body(t, state):
        return opt.step(jnp.where(t < 1000, ones, w.at[:, 0].set(1)), w, state)[1]

    nu = values(jax.lax.fori_loop(0, 2000, body, opt.init(w)).inner_state.nu)
    kept = 0.999**1000
    assert nu[:, 0].mean() == pytest.approx(1 - kept**2, rel=0.02)
    assert nu[:, 1:].mean() == pytest.approx((1 - kept) * kept, rel=0.02)


def test_steps_stay_bounded_when_a_group_spans_many_sizes():
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(sigma=4, size=(64, 64))
    opt, w = eqopt.CompressState(eqopt.Adam(1.0), "int8"), jnp.zeros((64, 64))
    state = opt.init(w)
    for _ in range(100):
        grad = jnp.float32(sizes * rng.normal(size=w.shape))
        update, state = opt.update(grad, state)
        # Exact Adam's bound is (1 - b1) / sqrt((1 - b2) (1 - b1**2 / b2)).
        assert abs(np.asarray(update)).max() < 7.3
        mu, nu = values(state.inner_state.mu), values(state.inner_state.nu)
        assert (nu[mu != 0] > 0).all()


@pytest.mark.parametrize(("dtype", "tol"), [("bfloat16", 0.01), ("int8", 0.05)])
@pytest.mark.parametrize(
    ("inner", "paths"),
    [
        (ADAM, {"mu.w", "nu.w"}),
        (optax.adam(0.01), {"0.mu.w", "0.nu.w"}),
        (eqopt.Flatten(eqopt.SGD(0.1, 0.9)), {"trace"}),
        (eqopt.Muon(0.02), {"mu.w"}),
        (
            eqopt.MultiSteps(eqopt.Cautious(eqopt.SGD(0.1)), 3),
            {"acc_grads.w"},
        ),
    ],
    ids=["rule", "optax", "flat", "matrix", "accumulator"],
)
def test_it_follows_the_float32_run(inner, paths, dtype, tol):
    w, grads = problem(12, SHAPES)
    opt = eqopt.CompressState(inner, dtype)
    new, state = run(opt, w, grads)
    expected, _ = run(opt.inner, w, grads)
    assert compressed(state) == paths
    gap, moved = (np.linalg.norm(x["w"] - expected["w"]) for x in (new, w))
    assert 0 < gap < tol * moved


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_step_uses_the_unrounded_moments(dtype):
    w, grads = problem(1, SHAPES)
    new, _ = run(eqopt.CompressState(ADAM, dtype), w, grads)
    assert_close(new, run(ADAM, w, grads)[0])


class AnchorState(eqopt.AbstractCountedState):
    anchor: jax.Array
    sums: tuple[jax.Array, jax.Array]


class Anchored(eqopt.AbstractRule[AnchorState]):
    learning_rate: eqopt.NonNegative
    weight_decay: eqopt.NonNegative = 0.0
    mask: object = None

    def init_leaf(self, param):
        return AnchorState(param, (jnp.zeros_like(param), jnp.zeros(param.shape[:1])))

    def direction(self, grad, state, leaf):
        sums = state.sums[0] + grad, state.sums[1]
        return sums[0] + leaf.param - state.anchor, AnchorState(state.anchor, sums)


def test_a_users_rule_keeps_its_copy_of_the_weights():
    w, grads = problem(2, SHAPES)
    _, state = run(eqopt.CompressState(Anchored(0.1), "int8"), w, grads)
    assert compressed(state) == {"sums.w.0"}
    assert_close(state.inner_state.anchor, w, 0)


@pytest.mark.parametrize(
    "inner",
    [
        eqopt.EMA(eqopt.SGD(0.1)),
        eqopt.Adafactor(0.1, min_dim_size_to_factor=2),
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        optax.lbfgs(),
    ],
    ids=["average", "factors", "optax-factors", "optax-lbfgs"],
)
def test_what_is_left_exact(inner):
    opt = eqopt.CompressState(inner, "int8", min_size=2)
    state = eqx.filter_eval_shape(opt.init, {"w": jnp.ones((64, 64))})
    assert compressed(state) == set()


def test_small_and_complex_leaves_are_left_exact():
    w = {"small": jnp.ones(1023), "complex": jnp.ones(1024, jnp.complex64)}
    assert compressed(eqopt.CompressState(eqopt.Trace(0.9), "int8").init(w)) == set()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("inner", [ADAM, optax.adam(0.01)], ids=["rule", "optax"])
def test_idle_state_keeps_its_bits(inner, dtype):
    w, grads = problem(2, {"a": (32, 32), "b": (32, 32)})
    opt = eqopt.CompressState(eqopt.MultiSteps(inner, 2), dtype)
    w, before = run(opt, w, grads)
    _, after = run(opt, w, grads[:1], before)
    assert eqx.tree_equal(*(s.inner_state.inner_opt_state for s in (before, after)))
    _, after = run(opt, w, [{**g, "b": None} for g in grads], before)
    found = dict(jax.tree.leaves_with_path(after.inner_state.inner_opt_state))
    for path, x in jax.tree.leaves_with_path(before.inner_state.inner_opt_state):
        if "'b'" in jax.tree_util.keystr(path):
            np.testing.assert_array_equal(x, found[path])


@pytest.mark.parametrize(("dtype", "limit"), [("bfloat16", 6.01), ("int8", 4.25)])
@pytest.mark.parametrize("k", [None, 8])
def test_bytes_a_parameter(dtype, limit, k):
    clipped = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), ADAM)
    inner = eqopt.StochasticRounding(ADAM if k else clipped)
    opt = eqopt.CompressState(eqopt.MultiSteps(inner, k) if k else inner, dtype)
    w = jnp.zeros((256, 256), jnp.bfloat16)
    state = opt.init(w)
    step = jax.jit(lambda *args: opt.step(*args), donate_argnums=(1, 2))
    flag = {"xla_cpu_copy_insertion_use_region_analysis": True}  # as the manual says
    options = flag if jax.__version_info__ < (0, 12) else None
    memory = step.lower(w, w, state).compile(options).memory_analysis()
    assert memory.temp_size_in_bytes < w.size
    assert k or nbytes((w, state)) <= limit * w.size


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_runs_store_the_same_codes(kind):
    # The groups of the last two lie across shards, and the last is padded.
    w, grads = problem(2, {"a": (16, 64), "b": (32, 32), "c": (30, 50)})
    opt = eqopt.CompressState(eqopt.SGD(0.5, 0.5), "int8")
    expected = run(opt, w, grads)
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
    sharding = NamedSharding(mesh, PartitionSpec("x", "y"))
    with jax.set_mesh(mesh):
        w, grads = jax.device_put((w, grads), sharding)
        for state in opt.init(w), eqx.filter_jit(opt.init)(w):
            trace = state.inner_state.trace
            assert trace["a"].scales.sharding.is_equivalent_to(sharding, 2)
            for x in trace.values():
                assert x.codes.sharding.is_equivalent_to(sharding, 2)
        assert_close(run(opt, w, grads), expected)
        step = jax.jit(lambda w, state: opt.step(w, w, state))
        text = step.lower(w["a"], opt.init(w["a"])).compile().as_text()
    assert not any(op in text for op in ("all-gather", "all-reduce", "collective"))


def test_other_tools_read_the_state():
    w, grads = problem(2, SHAPES)
    opt = eqopt.CompressState(eqopt.EMA(ADAM, 0.0), jnp.int8)
    w, state = run(opt, w, grads)
    assert_close(eqopt.eval_params(opt, state, w), w)
    assert_close(eqopt.metrics(opt, state)["learning_rate"], 0.01)
    specs = eqopt.tree.tree_map_params(
        opt,
        lambda _, spec: spec,
        state,
        {"w": "rows", "b": "all"},
        transform_non_params=lambda _: "whole",
    )
    assert jax.tree.structure(specs) == jax.tree.structure(state)
    mu = specs.inner_state.inner_state.mu
    assert (mu["w"].codes, mu["w"].scales, mu["b"]) == ("rows", "whole", "all")


def test_a_leaf_that_joins_late_takes_a_fresh_step():
    w, grads = problem(3, {"a": (32, 32), "b": (32, 32)})
    opt = eqopt.CompressState(eqopt.Adam(0.01), "int8")
    w, state = run(eqopt.Freeze(opt, eqopt.select.path("b")), w, grads)
    updates, _ = opt.update(grads[0], eqopt.migrate(state, opt.init(w)), w)
    assert_close(updates["b"], -0.01 * np.sign(grads[0]["b"]), 1e-5)


def test_mistakes():
    with pytest.raises(TypeCheckError, match="`dtype` must be .*int8"):
        eqopt.CompressState(ADAM, "float16")
    with pytest.raises(ValueError, match="`group_size`"):
        eqopt.CompressState(ADAM, "int8", 0)
    w = jnp.ones((32, 32))
    state = eqopt.CompressState(ADAM, "bfloat16").init(w)
    with pytest.raises(ValueError, match="does not belong"):
        eqopt.CompressState(ADAM, "int8").step(w, w, state)


@pytest.mark.parametrize("shape", [(64, 50), (32, 64), (256, 4), (2, 64, 50)])
def test_a_tables_small_rows_move_as_far_as_in_float32(shape):
    sizes = np.where(np.arange(shape[-2]) % 8, 1.0, 1e-4)[:, None]
    grads = sizes * np.random.default_rng(0).normal(1, 0.1, size=(30, *shape))
    w, grads = jnp.zeros(shape), list(np.float32(grads))
    moved, exact = (
        np.asarray(run(opt, w, grads)[0])[..., ::8, :].mean()
        for opt in (eqopt.CompressState(ADAM, "int8"), ADAM)
    )
    assert moved == pytest.approx(exact, rel=0.02)


def saved_by_the_release(path, tree):
    """It recorded no groups."""
    eqopt.save(path, tree)
    with safe_open(path, "np") as file:
        metadata = {k: file.metadata()[k] for k in ("classes", "arrays", "starts")}
    save_file(load_file(path), path, metadata | {"eqopt_format": "1"})


@pytest.mark.parametrize("save", [eqopt.save, saved_by_the_release])
@pytest.mark.parametrize("sizes", [(32, 48), (48, 32)])
def test_a_file_keeps_its_group_size(save, sizes, tmp_path):
    w, grads = problem(2, {"w": (30, 60)})
    first, second = (eqopt.CompressState(ADAM, "int8", size) for size in sizes)
    w, state = run(first, w, grads[:1])
    save(tmp_path / "state", state)
    loaded = eqopt.load(tmp_path / "state", second.init(w))
    assert_close(run(second, w, grads, loaded), run(first, w, grads, state), 0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_what_the_release_compressed_and_should_not_have_is_widened(dtype, tmp_path):
    w, grads = problem(1, {"w": (64, 50)})
    opt = eqopt.CompressState(eqopt.RMSProp(0.1, centered=True), dtype)
    _, state = run(opt, w, grads)
    assert compressed(state) == set()
    nu = compress(state.inner_state.nu["w"], dtype, 40)
    old = eqx.tree_at(lambda s: s.inner_state.nu["w"], state, nu)
    saved_by_the_release(tmp_path / "state", old)
    loaded = eqopt.load(tmp_path / "state", opt.init(w))
    assert loaded.inner_state.nu["w"].dtype == jnp.float32
    assert_close(loaded.inner_state.nu["w"], values(nu), 0)


def hard_gradients():
    """600 steps each: of one sign, sparse, and heavy-tailed. Sizes span 100x."""
    rng, shape = np.random.default_rng(0), (600, 4, 32)
    kinds = [
        rng.normal(1, 0.1, shape),
        rng.normal(size=shape) * (rng.random(shape) < 0.02),
        rng.standard_t(1.5, shape),
    ]
    return np.float32(np.geomspace(0.01, 1, 32) * kinds)


def compresses(opt):
    opt = eqopt.CompressState(opt, "int8", min_size=1)
    return bool(compressed(jax.eval_shape(opt.init, jnp.ones((4, 32)))))


RULES = {
    type(stage).__name__: stage
    for opt in OPTIMIZERS.values()
    for stage in extend.within(opt)
    if is_stage(stage) and not stage.evaluates_loss
} | {
    "centred": eqopt.RMSProp(1e-3, centered=True),
    "uncentred": eqopt.RMSProp(1e-3),
    "optax.rmsprop": eqopt.from_optax(optax.rmsprop(1e-3, centered=True)),
    "optax.adadelta": eqopt.from_optax(optax.adadelta(1.0)),
}


@pytest.mark.parametrize(
    ("name", "dtype"), sampled([(n, d) for n in RULES for d in DTYPES], 20)
)
def test_no_rule_takes_much_larger_steps(name, dtype):
    w = jnp.float32(np.random.default_rng(1).normal(size=(4, 32)))

    def largest(opt):
        def body(state, grad):  # the weights stay put, since this loss has no floor
            update, state = opt.update(grad, state, w, value=1.0)
            return state, abs(update).max()

        state = opt.init(w)
        peak = jax.jit(lambda grads: jax.lax.scan(body, state, grads)[1].max())
        return np.array([peak(grads) for grads in hard_gradients()])

    opt = eqopt.CompressState(RULES[name], dtype, min_size=1)
    if compresses(opt.inner):
        assert (largest(opt) <= 4 * largest(opt.inner)).all()
