"""Privacy, skipped steps, infinite weights and frozen layers."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import SGD, Chain, select
from tests.helpers import assert_close, f32, run

pytestmark = [
    pytest.mark.filterwarnings('ignore:"seed" is deprecated'),  # within Optax 0.2.6
    pytest.mark.usefixtures("usual_promotion"),
]


def private(noise=0.0):
    return optax.contrib.differentially_private_aggregate(1.0, noise, 0)


def distance(w, x):
    return jnp.sum((w - x) ** 2)


def private_step(opt, x):
    w, opt = jnp.zeros((2, 2)), eqopt.extend.as_optimizer(opt)
    return eqopt.make_step(distance, opt, per_example=True)(w, opt.init(w), x)[0]


@pytest.mark.parametrize(
    "build",
    [
        lambda: Chain(private(), eqopt.SAM(SGD(1.0), opaque_mode=True)),
        lambda: Chain(private(), eqopt.IVON(0.1, 10)),
        lambda: Chain(private(), eqopt.LBFGS()),
        lambda: Chain(private(), eqopt.PolyakSGD()),
        lambda: optax.chain(private(), eqopt.to_optax(eqopt.Sophia(0.1))),
        lambda: eqopt.SAM(Chain(private(), SGD(1.0)), opaque_mode=True),
        lambda: Chain(eqopt.Normalize(), private(), SGD(1.0)),
        lambda: eqopt.SkipSpikes(Chain(private(), SGD(1.0))),
    ],
)
def test_nothing_sees_an_example_past_dp_sgd(build):
    with pytest.raises(ValueError, match="DP-SGD|evaluates the loss itself"):
        private_step(build(), jnp.ones((4, 2, 2)))


def test_one_example_moves_a_private_recipe_within_its_bound():
    opt = eqopt.ApplyIfFinite(Chain(private(), eqopt.MultiSteps(SGD(1.0), 1)))
    x = jnp.zeros((4, 2, 2)).at[0].set(1e3)
    assert_close(jnp.linalg.norm(private_step(opt, x)), 1 / 4)


@pytest.mark.parametrize("shape", [(3, 2), (5,)])
def test_dp_sgd_takes_no_rows_for_examples(shape):
    opt, w = eqopt.from_optax(optax.contrib.dpsgd(1.0, 1.0, 0.0, 0)), jnp.ones(shape)
    with pytest.raises(ValueError, match="a gradient for each example"):
        opt.step(w, w, opt.init(w))
    with pytest.raises(ValueError, match="microbatches"):
        eqopt.MultiSteps(opt, 2).init(w)


@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_an_empty_batch_gets_only_its_noise(noise):
    opt = Chain(private(noise), SGD(1.0))
    expected = private_step(opt, jnp.zeros((1, 2, 2)))
    assert_close(private_step(opt, jnp.zeros((0, 2, 2))), expected)


GUARDS = [
    eqopt.ApplyIfFinite,
    lambda opt: eqopt.LossScale(opt, 1.0),
    lambda opt: eqopt.MultiSteps(opt, 1, should_skip_update_fn=eqopt.skip_not_finite),
]


@pytest.mark.parametrize(
    ("guard", "inner"),
    [*zip(GUARDS, [eqopt.Momo(), eqopt.MomoAdam(), eqopt.PolyakSGD()], strict=True)],
)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_guard_sees_the_loss(guard, inner, value):
    opt, w = guard(inner), jnp.ones(2)
    new, state = run(opt, w, [w], value=value)
    assert (new == w).all() and eqopt.metrics(opt, state)["skipped"] == 1


def normalised(model, x, layers):
    y, layers = jax.vmap(model, (0, None), (0, None), axis_name="i")(x, layers)
    return jnp.mean(x**2) + y.mean(), layers


def batch_norm():
    return eqx.nn.make_with_state(eqx.nn.BatchNorm)(1, "i", mode="batch")


@pytest.mark.parametrize(
    ("opt", "size"),
    [
        (eqopt.SkipSpikes(SGD(0.1), window=4), 1e3),
        (eqopt.ApplyIfFinite(SGD(0.1)), 1e19),
    ],
)
def test_a_skipped_step_keeps_the_running_statistics(opt, size):
    step, pair = eqopt.make_step(normalised, opt, donate=False), batch_norm()
    state, x = opt.init(pair[0]), f32([[1], [-1]])
    for factor in 1, 1.1, 0.9:
        before, (pair, state, _) = pair, step(pair, state, factor * x)
        assert not eqx.tree_equal(pair[1], before[1])
    spike = size * x if size < 1e9 else jnp.full((2, 1), 2 * size)
    new, state, _ = step(pair, state, spike)
    assert eqopt.metrics(opt, state)["skipped"] == 1 and eqx.tree_equal(new, pair)


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.MultiSteps(eqopt.ApplyIfFinite(SGD(0.1)), 3),
        eqopt.from_optax(optax.apply_if_finite(optax.sgd(0.1), 5)),
    ],
)
def test_a_bad_batch_spares_the_statistics_before_a_guard_reports_it(opt):
    step, pair = eqopt.make_step(normalised, opt, donate=False), batch_norm()
    new, state, _ = step(pair, opt.init(pair[0]), f32([[np.nan], [1]]))
    assert eqx.tree_equal(new, pair)
    new, _, _ = step(new, state, f32([[3], [1]]))
    expected, _, _ = step(pair, opt.init(pair[0]), f32([[3], [1]]))
    assert eqx.tree_equal(new[1], expected[1]) and not eqx.tree_equal(new[1], pair[1])


def test_a_spike_that_would_be_found_too_late_for_the_statistics_is_refused():
    opt, pair = eqopt.MultiSteps(eqopt.SkipSpikes(SGD(0.1)), 2), batch_norm()
    with pytest.raises(ValueError, match="Put SkipSpikes outside"):
        eqopt.make_step(normalised, opt)(pair, opt.init(pair[0]), f32([[3], [1]]))


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("opt", [SGD(0.5, 0.9), eqopt.MultiSteps(SGD(0.5, 0.9), 2)])
def test_a_batch_without_weight_takes_no_step(opt, microbatches):
    def loss(w, mask):
        return jnp.sum(w * mask) / mask.sum()

    step = eqopt.make_step(loss, opt, weight=jnp.sum, microbatches=microbatches)
    w = jnp.zeros(())
    state = opt.init(w)
    for mask in 1, 1, 0, 0:
        w, state, _ = step(w, state, jnp.full(2, mask, float))
    assert_close(w, -0.5 if isinstance(opt, eqopt.MultiSteps) else -1.45)


DECAYING = eqopt.AdamW(0.1, weight_decay=0.1)


@pytest.mark.parametrize(
    ("opt", "dtype"),
    [
        (DECAYING, "float32"),
        (eqopt.EMA(DECAYING), "float32"),
        (eqopt.Lookahead(DECAYING, 2, 0.5), "float32"),
        (eqopt.ScheduleFree(eqopt.LAMB(0.1)), "float32"),
        (eqopt.SAM(eqopt.Prodigy()), "float32"),
        (eqopt.from_optax(optax.adamw(0.1)), "float32"),
        (eqopt.Kahan(DECAYING), "bfloat16"),
    ],
)
def test_an_infinite_weight_stays(opt, dtype):
    def moved(last):
        w = {"mask": jnp.array([0, last], dtype), "w": jnp.ones(2, dtype)}
        w, state = run(opt, w, [{"mask": jnp.zeros(2, dtype), "w": w["w"]}] * 4)
        return w, eqopt.eval_params(opt, state, w)

    for found, expected in zip(moved(-np.inf), moved(0), strict=True):
        assert found["mask"].tolist() == [0, -np.inf]
        assert_close(found["w"], expected["w"])


FIRST = select.path("blocks")[:1]
FROZEN = eqopt.Freeze(SGD(0.1), FIRST)


@pytest.mark.parametrize(
    "opt",
    [
        Chain(FROZEN, eqopt.Project(lambda w: jax.tree.map(jnp.tanh, w))),
        Chain(FROZEN, eqopt.Project(optax.projections.projection_l2_ball)),
        Chain(FROZEN, eqopt.AddDecayedWeights(0.1), eqopt.EMA(eqopt.Scale(2.0))),
        Chain(
            eqopt.Reorder((0, 0)),
            eqopt.Parallel(FROZEN, SGD(0.1)),
            eqopt.Merge(jnp.add),
        ),
    ],
)
def test_a_frozen_layer_stays_through_later_stages(opt):
    def stacked(tree):
        return {"blocks": {"w": jnp.stack([x["w"] for x in tree["blocks"]])}}

    def moved(w):
        new, state = run(opt, w, [w] * 2)
        return new, eqopt.eval_params(opt, state, new)

    listed = {"blocks": [{"w": jnp.ones(2)} for _ in range(3)]}
    for found, expected in zip(moved(stacked(listed)), moved(listed), strict=True):
        assert (found["blocks"]["w"][0] == 1).all()
        assert_close(found, stacked(expected))


def test_sam_takes_back_the_ascent_of_a_leaf_that_then_has_no_gradient():
    w = {"a": jnp.ones(()), "b": jnp.ones(())}
    new, _ = run(eqopt.SAM(SGD(0.5)), w, [w, w | {"b": None}])
    assert_close(new, {"a": 0.5, "b": 1.0}, 0)
