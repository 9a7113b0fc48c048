from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import eqopt
from eqopt import Adam, Chain, Freeze, Route, migrate, select
from tests.helpers import lenient

from ..helpers import assert_close, f32, mlp, problem, random_like, run, run_optax

RATE = optax.linear_schedule(0.1, 0.01, 10)
ADAM = Adam(RATE)
B, W = select.path("b"), select.path("w")
PARAMS, GRADS = problem(9)


def phases(*opts, params=PARAMS):
    """Three steps with each optimizer, migrating in between."""
    state = opts[0].init(params)
    for i, opt in enumerate(opts):
        state = migrate(state, opt.init(params))
        params, state = run(opt, params, GRADS[3 * i : 3 * i + 3], state)
    return params, state


def adam(name, start, stop):
    """One leaf, trained from step `start` by a fresh Adam at the run's rates."""
    w, m, v = np.asarray(PARAMS[name], float), 0, 0
    for t, step in enumerate(range(start, stop), 1):
        g = np.asarray(GRADS[step][name], float)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        size = np.sqrt(v / (1 - 0.999**t)) + 1e-8
        w = w - float(RATE(step)) * m / (1 - 0.9**t) / size
    return w


def test_a_leaf_unfrozen_after_5000_steps_takes_steps_of_the_rate():
    def steps(opt, w, state, n):
        def step(carry, _):
            new, state = opt.step({"a": f32(1), "b": f32(1)}, *carry)
            return (new, state), carry[0]["b"] - new["b"]

        return jax.lax.scan(step, (w, state), length=n)

    opt, w = Adam(0.01), {"a": f32(1), "b": f32(1)}
    (w, state), _ = steps(Freeze(opt, B), w, Freeze(opt, B).init(w), 5000)
    _, sizes = steps(opt, w, migrate(state, opt.init(w)), 30)
    assert_close(sizes / 0.01, np.ones(30), 1e-4)


def test_unfreezing_restarts_the_bias_correction_but_not_the_schedule():
    params, state = phases(Freeze(ADAM, B), ADAM)
    assert_close(params, {"w": adam("w", 0, 6), "b": adam("b", 3, 6)})
    assert (state.count, state.start) == (6, {"b": 3})
    assert state.start["b"].dtype == jnp.int32


def test_a_second_migration_keeps_the_first_and_freezing_forgets():
    _, state = phases(Freeze(ADAM, B | W), Freeze(ADAM, B), ADAM)
    assert state.start == {"w": 3, "b": 6}
    assert migrate(state, Freeze(ADAM, B).init(PARAMS)).start == {"w": 3}


def test_a_new_head_starts_fresh():
    model = mlp()
    _, old = run(ADAM, model, [random_like(model, 0)])
    head = eqx.nn.Linear(3, 5, key=jax.random.key(1))
    model = eqx.tree_at(lambda m: m.layers[1], model, head)
    state = migrate(old, ADAM.init(model))
    assert state.start == {"layers.1.weight": 1, "layers.1.bias": 1}
    assert_close(state.nu.layers[0], old.nu.layers[0], 0)
    assert not state.nu.layers[1].weight.any()
    new, _ = ADAM.step(random_like(model, 1), model, state)
    assert_close(abs(new.layers[1].bias - head.bias), np.full(5, RATE(1)), 1e-5)


SPLIT = Chain(eqopt.ScaleByAdam(), eqopt.ScaleByLearningRate(RATE))
SAME_AS_ADAM = {
    "itself": ADAM,
    "wrappers": eqopt.ApplyIfFinite(eqopt.MultiSteps(eqopt.EMA(ADAM), 1)),
    "clip": Chain(eqopt.ClipByGlobalNorm(1e6), ADAM),
    "split": SPLIT,
    "inserted": Chain(eqopt.ScaleByAdam(), eqopt.Scale(1.0), SPLIT.stages[1]),
    "route": Route((B, ADAM), default=ADAM),
    "partition": eqopt.Partition({"x": SPLIT, "y": ADAM}, {"w": "x", "b": "y"}),
}


@pytest.mark.parametrize("name", SAME_AS_ADAM)
def test_there_and_back_changes_nothing(name):
    params, state = phases(ADAM, SAME_AS_ADAM[name], ADAM)
    assert_close(params, {"w": adam("w", 0, 9), "b": adam("b", 0, 9)})
    assert state.start is None


def test_a_group_that_is_unfrozen_follows_the_runs_schedule():
    params, _ = phases(Route((B, None), default=ADAM), SAME_AS_ADAM["route"])
    assert_close(params, {"w": adam("w", 0, 6), "b": adam("b", 3, 6)})


def test_a_leaf_keeps_its_age_in_a_group_with_another_count():
    def route(selector):
        slow = eqopt.ConditionallyMask(ADAM, lambda step: step == 0)
        return Route((selector, slow), default=ADAM)

    w = dict.fromkeys("abc", f32(1))
    _, old = run(route(B), w, [w] * 3)
    state = migrate(old, route(B | select.path("a")).init(w))
    slow, fast = state.inner_states[0].inner_state, state.inner_states[1]
    assert (slow.count, slow.start, fast.count, fast.start) == (1, {"a": -2}, 3, None)
    assert slow.mu["a"] == old.inner_states[1].mu["a"]


def test_a_leaf_that_changes_algorithm_starts_afresh():
    _, old = phases(ADAM)
    state = migrate(old, Route((B, eqopt.Lion(0.1)), default=ADAM).init(PARAMS))
    lion, kept = state.inner_states
    assert (lion.count, lion.start) == (3, {"b": 3}) and not lion.mu["b"].any()
    assert_close(kept.mu["w"], old.mu["w"], 0)


def test_counts_inside_and_outside_an_accumulator_stay_apart():
    def opt(*added):
        inner = Chain(*added, ADAM, eqopt.Scale(1.0))
        return Chain(eqopt.Scale(1.0), eqopt.MultiSteps(inner, 2))

    _, old = phases(opt())
    outer, window = migrate(old, opt(eqopt.AddDecayedWeights(0.1)).init(PARAMS))
    assert (outer.count, window.mini_step) == (3, 1)
    assert [stage.count for stage in window.inner_opt_state] == [1, 1, 1]
    assert_close(window.acc_grads, GRADS[2], 0)


MASK = {"w": True, "b": False}
FROM_OPTAX = {
    "adam": (optax.adam(RATE), ADAM),
    "split": (optax.adam(RATE), SPLIT),
    "adamw": (
        optax.chain(optax.clip_by_global_norm(1), optax.adamw(RATE, mask=MASK)),
        Chain(eqopt.ClipByGlobalNorm(1), eqopt.AdamW(RATE, mask=MASK)),
    ),
    "sgd": (optax.sgd(0.1), eqopt.SGD(0.1)),
    "sgd-schedule": (optax.sgd(RATE), eqopt.SGD(RATE)),
    "momentum": (optax.sgd(0.1, 0.9), eqopt.SGD(0.1, 0.9)),
    "nesterov": (optax.sgd(RATE, 0.9, True), eqopt.SGD(RATE, 0.9, True)),
    "injected": (
        optax.inject_hyperparams(optax.sgd)(RATE, 0.9),
        eqopt.SGD(RATE, 0.9),
    ),
    "lion": (optax.lion(RATE), eqopt.Lion(RATE)),
    "wrapped": (
        optax.apply_if_finite(optax.MultiSteps(optax.adam(RATE), 2), 5),
        eqopt.ApplyIfFinite(eqopt.MultiSteps(ADAM, 2)),
    ),
    "groups": (
        optax.partition({0: optax.sgd(RATE, 0.9), 1: optax.adam(RATE)}, MASK),
        Route((W, ADAM), default=eqopt.SGD(RATE, 0.9)),
    ),
    "kept": (optax.rmsprop(RATE), eqopt.ApplyIfFinite(optax.rmsprop(RATE))),
}


@pytest.mark.parametrize("name", FROM_OPTAX)
def test_a_run_switches_from_optax(name):
    tx, opt = FROM_OPTAX[name]
    params, state = run_optax(tx, PARAMS, GRADS[:5])
    params, _ = run(opt, params, GRADS[5:], migrate(state, opt.init(params)))
    assert_close(params, run_optax(tx, PARAMS, GRADS)[0], 1e-5)


def test_from_optaxs_masked_to_compats():
    old, new = (m.masked(optax.adam(0.1), MASK) for m in (optax, eqopt.compat))
    _, state = run_optax(old, PARAMS, GRADS[:2])
    updates, _ = new.update(GRADS[2], migrate(state, new.init(PARAMS)))
    assert_close(updates, lenient(old.update)(GRADS[2], state)[0])


class Pair(NamedTuple):
    w: jax.Array
    b: jax.Array


@pytest.mark.parametrize("w", [f32(1), jnp.ones(2), Pair(f32(1), jnp.ones(2))])
def test_any_kind_of_model(w):
    _, old = run(ADAM, w, [w])
    assert_close(migrate(old, Chain(ADAM).init(w))[0], old, 0)


def compressed(dtype, group_size=32):
    opt = eqopt.MultiSteps(ADAM, 2)
    return opt if dtype is None else eqopt.CompressState(opt, dtype, group_size)


@pytest.mark.parametrize(
    "forms", [[("bfloat16",)], [("int8",)], [("int8",), ("int8", 16), ("bfloat16",)]]
)
def test_through_compressed_states(forms):
    params, grads = problem(3, {"w": (32, 64), "b": (3,)})
    _, first = run(compressed(None), params, grads)
    state = first
    for form in [*forms, (None,)]:
        like = compressed(*form).init(params)
        state = migrate(state, like)
        assert jax.eval_shape(lambda x: x, state) == jax.eval_shape(lambda x: x, like)
    for x, y in zip(jax.tree.leaves(state), jax.tree.leaves(first), strict=True):
        # A code is at most 2 / 127 of its group's peak from the next one.
        assert float(abs(x - y).max()) <= len(forms) * 2 / 127 * float(abs(y).max())


def test_unfreezing_under_compression_keeps_every_code():
    params, grads = problem(3, {"w": (32, 64), "b": (1024,)})
    opt = eqopt.CompressState(ADAM, "int8")
    params, old = run(Freeze(opt, B), params, grads[:2])
    state = migrate(old, opt.init(params))
    assert eqx.tree_equal(state.inner_state.nu["w"], old.inner_state.nu["w"])
    new, state = opt.step(grads[2], params, state)
    assert_close(abs(new["b"] - params["b"]), np.full(1024, RATE(2)), 1e-4)
    assert state.inner_state.start == {"b": 2}


def test_the_average_of_a_late_leaf_starts_when_it_does():
    opt = eqopt.Average(eqopt.SGD(1.0))
    params, state = phases(Freeze(opt, B), opt)
    path = PARAMS["b"][None] - np.cumsum([g["b"] for g in GRADS[3:6]], 0)
    assert_close(eqopt.eval_params(opt, state, params)["b"], path.mean(0))


def test_master_weights_keep_their_low_bits():
    opt = eqopt.MasterWeights(ADAM)
    narrow = jax.tree.map(lambda x: x.astype("bfloat16"), PARAMS)
    _, state = phases(Freeze(opt, B), opt, params=narrow)
    wide = jax.tree.map(f32, narrow)
    assert_close(state.master, phases(Freeze(ADAM, B), ADAM, params=wide)[0])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("opt", [ADAM, eqopt.CompressState(ADAM, "int8", min_size=8)])
def test_the_result_is_placed_as_like_and_can_be_donated(kind, opt):
    params, grads = problem(1, {"w": (4, 32), "b": (32,)})
    _, old = run(Freeze(ADAM, B), jax.device_put(params, jax.devices()[1]), grads)
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    params, grad = jax.device_put((params, grads[0]), NamedSharding(mesh, P("x")))
    like = opt.init(params)
    state = migrate(old, like)
    placed = dict(jax.tree.leaves_with_path(state))
    for path, x in jax.tree.leaves_with_path(like):
        assert placed[path].sharding.is_equivalent_to(x.sharding, x.ndim)
    assert all(len(x.devices()) == 4 for x in placed.values())
    jax.jit(lambda s: opt.step(grad, params, s)[1], donate_argnums=0)(state)
    assert not any(x.is_deleted() for x in jax.tree.leaves((old, like)))


def test_a_migrated_state_is_saved_and_loaded(tmp_path):
    _, state = phases(Freeze(ADAM, B), ADAM)
    eqopt.save(tmp_path / "run", state)
    assert eqx.tree_equal(eqopt.load(tmp_path / "run", ADAM.init(PARAMS)), state)


def test_what_cannot_be_carried_is_said():
    _, state = phases(ADAM)
    with pytest.warns(UserWarning, match=r"\(AdamState\) and `like` \(LionState\)"):
        migrate(state, eqopt.Lion(0.1).init(PARAMS))
    with pytest.raises(ValueError, match="which is which"):
        migrate(state, eqopt.Graft(ADAM, ADAM).init(PARAMS))
    for like in ADAM.init({"body": PARAMS}), eqopt.Flatten(ADAM).init(PARAMS):
        with pytest.warns(UserWarning, match="every leaf afresh"):
            assert migrate(state, like).count == 3
    tx = optax.adam(0.1)
    with pytest.raises(ValueError, match="`b`, which starts late"):
        phases(Freeze(tx, B), eqopt.from_optax(tx))


def test_wrong_arguments():
    state = ADAM.init(PARAMS)
    with pytest.raises(TypeError, match="`like` must be an optimizer's state"):
        migrate(state, ADAM)
    with pytest.raises(TypeError, match="`like` has a ShapeDtypeStruct"):
        migrate(state, jax.eval_shape(ADAM.init, PARAMS))
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(migrate)(state, state)
    with pytest.raises(ValueError, match="nothing in common"):
        migrate(state, PARAMS)


def test_a_dotted_key_is_not_a_nested_one():
    opt, flat, nested = eqopt.Adam(0.1), {"a.b": f32(1)}, {"a": {"b": f32(1)}}
    _, state = run(opt, flat, [flat] * 5)
    both = flat | nested
    state = eqopt.migrate(state, opt.init(both))
    assert state.mu["a.b"] > 0 and state.mu["a"]["b"] == 0
    state = eqopt.migrate(state, opt.init(both))
    # Under a constant gradient, a step is the rate only with the right correction.
    assert_close(opt.step(both, both, state)[0], {"a.b": 0.9, "a": {"b": 0.9}}, 1e-5)


def test_an_open_window_of_optax_keeps_its_weight():
    tx, opt = optax.MultiSteps(optax.sgd(1.0), 3), eqopt.MultiSteps(eqopt.SGD(1.0), 3)
    w, grads = jnp.zeros(1), [f32([x]) for x in (1, 2, 6)]
    state = eqopt.migrate(run_optax(tx, w, grads[:2])[1], opt.init(w))
    assert_close(run(opt, w, grads[2:], state)[0], [-3])
