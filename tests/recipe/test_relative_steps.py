"""The sizes by which `RelativeSteps` multiplies a step, in closed form."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import eqopt
from tests.helpers import assert_close, f32

OPT = eqopt.RelativeSteps(eqopt.SGD(1.0))


@pytest.mark.parametrize(
    ("first", "size"),
    [
        ([3.0, -3.0], 3),
        ([1.0, 1.0], 0.1),
        ([0.0, 0.0], 0.1),
        (-7.0, 7),
        (0.0, 0.1),
        ([[0.0] * 12] * 2, 1 / 6),
    ],
)
def test_the_first_step_has_the_size_of_the_weights_loaded_after_init(first, size):
    w = f32(first)
    new, _ = OPT.step(jnp.ones_like(w), w, OPT.init(w + 100))
    assert_close(w - new, jnp.full_like(w, size), 1e-5)


@pytest.mark.parametrize(("factor", "size"), [(5.0, 10), (0.0, 2)])
def test_the_step_grows_with_the_weights_and_does_not_shrink(factor, size):
    w = f32([2.0, -2.0])
    _, state = OPT.step(jnp.zeros(2), w, OPT.init(w))
    assert_close(OPT.step(jnp.ones(2), factor * w, state)[0], factor * w - size)


@pytest.mark.parametrize(("grad", "change"), [(1.0, 3), (1e6, 6)])
def test_a_spike_in_the_direction_is_clipped(grad, change):
    w = f32([3.0, -3.0])
    assert_close(OPT.step(jnp.full(2, grad), w, OPT.init(w))[0], w - change)


def test_a_matrix_also_steps_along_itself_as_in_adagrad():
    rng = np.random.default_rng(0)
    w, grads = rng.normal(size=(3, 4)), rng.normal(size=(30, 3, 4))
    opt = eqopt.RelativeSteps(eqopt.SGD(1.0), scale_rate=0.5)
    state, plain, squares = opt.init(f32(w)), OPT.init(f32(w)), 0
    for g in grads:
        new, state = opt.step(f32(g), f32(w), state)
        old, plain = OPT.step(f32(g), f32(w), plain)
        squares += np.vdot(g, w) ** 2
        chance = np.linalg.norm(g) * np.linalg.norm(w) / 12**0.5
        share = np.clip(3 * np.vdot(g, w) / (squares**0.5 + chance / 3), -1, 1)
        np.testing.assert_allclose(old - new, 0.5 * share * w, atol=1e-5)


def test_a_scale_that_does_not_matter_is_left_alone():
    w = f32(np.random.default_rng(0).normal(size=(8, 8)))
    grad = jax.grad(lambda w: jnp.sin(w / jnp.linalg.norm(w))[0].sum())(w)
    opt = eqopt.RelativeSteps(eqopt.SGD(1.0), scale_rate=0.5)
    assert_close(opt.step(grad, w, opt.init(w))[0], OPT.step(grad, w, OPT.init(w))[0])


def test_the_step_on_the_scale_may_not_see_private_gradients():
    private = optax.contrib.differentially_private_aggregate(1.0, 1.0, 0)
    opt = eqopt.Chain(private, eqopt.SGD(0.1))
    with pytest.raises(ValueError, match="DP-SGD"):
        eqopt.RelativeSteps(opt, scale_rate=0.5).init(jnp.ones((2, 2)))


def fresh(seed, shape=(48, 40)):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


def trained(seed):
    """Noise, and one direction that stands out."""
    return fresh(seed) + fresh(seed + 1, (48, 1)) @ fresh(seed + 2, (1, 40))


CAREFUL = eqopt.RelativeSteps(eqopt.SGD(0.5, weight_decay=0.1), pretrained_factor=0.25)
CARELESS = eqopt.RelativeSteps(CAREFUL.inner)


def moves(opt, model, wrap=lambda x: x, state=None):
    opt, grads = wrap(opt), jax.tree.map(jnp.cos, model)
    state = opt.init(jax.tree.map(jnp.zeros_like, model)) if state is None else state
    new, state = eqx.filter_jit(opt.step)(grads, model, state)
    return jax.tree.map(jnp.subtract, new, model), state


@pytest.mark.parametrize(
    ("matrices", "factor"),
    [
        ([fresh(0), fresh(3)], 1),
        ([fresh(0) + 5, 1e-20 * fresh(3) ** 3], 1),
        ([np.eye(40), np.zeros((40, 40)), np.full((40, 40), 0.3)], 1),
        ([trained(0), fresh(3)], 1),
        ([trained(0)[:31]], 1),
        ([trained(0), np.zeros((40, 40))], 0.25),
        ([1e-12 * trained(0), 1e12 * trained(3), fresh(6)], 0.25),
    ],
)
def test_a_model_whose_matrices_are_mostly_trained_gets_a_lower_rate(matrices, factor):
    model = [*map(f32, matrices), f32([1.0, 2.0])]
    (found, state), (whole, _) = moves(CAREFUL, model), moves(CARELESS, model)
    for x, y in zip(found, whole, strict=True):
        np.testing.assert_allclose(x, factor * y, atol=1e-5 * abs(y).max())
    assert eqopt.metrics(CAREFUL, state)["pretrained"] == (factor < 1)


def test_the_verdict_on_the_first_weights_stays():
    state = moves(CAREFUL, f32(fresh(0)))[1]
    _, state = moves(CAREFUL, f32(trained(0)), state=state)
    assert not eqopt.metrics(CAREFUL, state)["pretrained"]


def test_a_backbone_that_is_unfrozen_later_is_judged_then():
    model = {"backbone": f32(trained(0)), "head": f32(fresh(3))}

    def later(opt):
        _, state = moves(eqopt.Freeze(opt, eqopt.select.path("backbone")), model)
        opt = eqopt.Freeze(opt, False)
        return moves(opt, model, state=eqopt.migrate(state, opt.init(model)))[0]

    found, whole = later(CAREFUL), later(CARELESS)
    assert_close(found, {"backbone": whole["backbone"] / 4, "head": whole["head"]})


def test_a_layer_of_a_stack_is_measured_when_it_is_unfrozen():
    def freezing(frozen):
        return eqopt.Stacked(eqopt.Freeze(CAREFUL, frozen), 1)

    model = {"a": f32(0.01 * np.stack([trained(0), fresh(3)]))}
    _, state = moves(freezing(eqopt.select.path("a")[:1]), model)
    state = eqopt.migrate(state, freezing(False).init(model))
    found = moves(freezing(False), model, state=state)[0]["a"][0]
    alone = moves(CARELESS, model["a"][0])[0]
    np.testing.assert_allclose(found, alone / 4, rtol=1e-4)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_each_layer_of_a_sharded_stack_has_a_vote(axis_type):
    def stacked(opt):
        return eqopt.Stacked(opt, 1)

    mesh = jax.make_mesh((2,), ("x",), (axis_type,))
    stack = f32(np.stack([fresh(0), trained(3), trained(6)]))
    sharded = jax.device_put(stack, NamedSharding(mesh, PartitionSpec(None, "x")))
    with jax.set_mesh(mesh):
        found = moves(CAREFUL, sharded, stacked)[0]
    assert_close(np.asarray(found), moves(CARELESS, stack, stacked)[0] / 4)
