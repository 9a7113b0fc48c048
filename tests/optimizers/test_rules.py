"""Per-leaf rules against NumPy and closed forms, where Optax has none or is wrong."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import eqopt

from ..helpers import assert_close, f32, problem, random_like, run


def moments(memory, x, t, b1, b2):
    memory["m"] = b1 * memory.get("m", 0) + (1 - b1) * x
    memory["v"] = b2 * memory.get("v", 0) + (1 - b2) * x**2
    return memory["m"] / (1 - b1**t), memory["v"] / (1 - b2**t)


def mars(memory, g, w, t, b1=0.95, b2=0.99, eps=1e-8, weight_decay=0.0, gamma=0.025):
    c = g
    if g.ndim > 1:
        c = g + gamma * b1 / (1 - b1) * (g - memory.get("g", 0))
        c, memory["g"] = c / max(1, np.linalg.norm(c)), g
    m, v = moments(memory, c, t, b1, b2)
    return m / (np.sqrt(v) + eps) + weight_decay * w


def stable_adamw(memory, g, w, t, b1=0.9, b2=0.99, eps=1e-6, weight_decay=0.0):
    m, v = moments(memory, g, t, b1, b2)
    slowdown = max(1, np.sqrt(np.mean(g**2 / np.maximum(v, eps**2))))
    return (m / (np.sqrt(v) + eps) + weight_decay * w) / slowdown


def adam_atan2(memory, g, w, t, b1=0.9, b2=0.99, weight_decay=0.0, a=1.27, b=1.0):
    m, v = moments(memory, g, t, b1, b2)
    return a * np.arctan2(m, b * np.sqrt(v)) + weight_decay * w


def ademamix(memory, g, w, t, warmup_steps, b1=0.9, b3=0.9999, alpha=5.0):
    m, v = moments(memory, g, t, b1, 0.999)
    f = min(1, t / warmup_steps)
    b = np.exp(1 / ((1 - f) / np.log(b1) + f / np.log(b3)))
    memory["s"] = b * memory.get("s", 0) + (1 - b) * g
    return (m + f * alpha * memory["s"]) / (np.sqrt(v) + 1e-8)


COMMON = dict(b1=0.8, b2=0.9, weight_decay=0.1)


@pytest.mark.parametrize(
    ("cls", "reference", "options"),
    [
        (eqopt.MARS, mars, {}),
        (eqopt.MARS, mars, COMMON | dict(eps=1e-3, gamma=0.2)),
        (eqopt.StableAdamW, stable_adamw, {}),
        (eqopt.StableAdamW, stable_adamw, COMMON | dict(eps=0.7)),
        (eqopt.AdamAtan2, adam_atan2, {}),
        (eqopt.AdamAtan2, adam_atan2, COMMON | dict(a=2.0, b=0.5)),
        (eqopt.AdEMAMix, ademamix, dict(warmup_steps=10)),
        (eqopt.AdEMAMix, ademamix, dict(warmup_steps=7, b1=0.5, b3=0.99, alpha=2.0)),
    ],
)
def test_matches_numpy(x64, cls, reference, options):
    params, grads = problem()
    expected = {}
    for name, w in jax.tree.map(np.asarray, params).items():
        memory = {}
        for t, grad in enumerate(grads, 1):
            w = w - 0.05 * reference(memory, np.asarray(grad[name]), w, t, **options)
        expected[name] = w
    opt, count = cls(0.05, **options), jnp.int32(5000)
    # As leaves that joined late, which must not matter.
    start = dict.fromkeys(params, count)
    state = dataclasses.replace(opt.init(params), count=count, start=start)
    assert_close(run(opt, params, grads, state)[0], expected, tol=1e-9)


def test_flatten_keeps_adam_atan2():
    opt = eqopt.AdamAtan2(0.05)
    assert_close(run(eqopt.Flatten(opt), *problem())[0], run(opt, *problem())[0])


def test_mars_takes_a_convolutions_bias_for_a_vector():
    conv = eqx.nn.Conv1d(2, 3, 2, key=jax.random.key(0))
    grads = [random_like(conv, seed) for seed in range(3)]
    new, state = run(eqopt.MARS(0.1), conv, grads)
    assert_close(new.bias, run(eqopt.Adam(0.1, 0.95, 0.99), conv, grads)[0].bias)
    assert state.previous_gradient.bias is None


def test_rprop_steps_at_once():
    opt, w, path = eqopt.Rprop(0.5), f32(0), []
    state = opt.init(w)
    for g in 2, 3, -1, -1:
        w, state = opt.step(f32(g), w, state)
        path.append(w)
    assert_close(jnp.stack(path), [-0.5, -1.1, -1.1, -0.8])


@pytest.mark.parametrize("opt", [eqopt.Rprop(0.1), eqopt.COCOB()], ids=type)
def test_a_complex_weight_is_two_real_ones(opt):
    params, grads = problem(5, {"real": (3,), "imag": (3,)})

    def join(parts):
        return jax.lax.complex(parts["real"], parts["imag"])

    expected = join(run(opt, params, grads)[0])
    assert_close(run(opt, join(params), map(join, grads))[0], expected)


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.Adadelta(1.0),
        eqopt.SimplifiedAdEMAMix(0.1),
        eqopt.MADGRAD(0.1),
        eqopt.SM3(0.1),
    ],
    ids=type,
)
def test_a_complex_gradient_is_squared_by_its_modulus(opt):
    g, phase = np.float32([1, -2]), np.complex64(0.6 + 0.8j)
    expected = phase * np.asarray(run(opt, jnp.zeros(2), [g] * 3)[0])
    assert_close(run(opt, jnp.zeros(2, complex), [phase * g] * 3)[0], expected)


def test_rmsprop_without_eps_leaves_a_zero_gradient_at_zero():
    opt, g = eqopt.RMSProp(0.1, eps=0.0), f32([0, 1])
    assert_close(opt.update(g, opt.init(g))[0], [0, -(0.1**0.5)])


def test_centred_rmsprop_survives_a_steady_gradient():
    opt, g = eqopt.RMSProp(0.1, decay=0.6, centered=True), jnp.linspace(1, 9, 64)
    assert np.isfinite(run(opt, g, [g] * 60)[0]).all()


def test_rmsprop_cannot_debias_a_decay_of_one():
    with pytest.raises(ValueError, match="decay"):
        eqopt.RMSProp(0.1, decay=1.0, bias_correction=True)


def test_radam_stands_still_where_its_rectifier_is_imaginary():
    w, g = f32([0]), f32([1])
    assert_close(run(eqopt.RAdam(0.1, threshold=2.5), w, [g] * 3)[0], [-0.2])


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.Adam(0.01),
        eqopt.AMSGrad(0.01),
        eqopt.Adamax(0.01),
        eqopt.RMSProp(0.01, eps=1e-12, bias_correction=True),
        eqopt.Adagrad(0.01, 0.0, 1e-12),
    ],
    ids=type,
)
def test_float16_needs_no_larger_eps(opt):
    g = jnp.array([0, 0.002, 1], jnp.float16)
    assert_close(opt.update(g, opt.init(g))[0], [0, -0.01, -0.01], tol=1e-5)


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.Adafactor(0.1, 2),
        eqopt.Adagrad(0.1),
        eqopt.COCOB(),
        eqopt.MADGRAD(0.1),
        eqopt.NovoGrad(0.1),
        eqopt.SM3(0.1),
    ],
    ids=type,
)
def test_sums_of_huge_gradients_stay_finite(opt):
    w = jnp.ones((2, 512))
    result = run(opt, w, [jnp.full_like(w, 1e30)] * 300)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))
    assert (result[0] < w).all()


def test_adafactor_with_one_huge_gradient_among_zeros():
    opt, g = eqopt.Adafactor(0.1, 2), jnp.zeros((2, 2)).at[0, 0].set(1e30)
    w = jnp.ones((2, 2))
    assert_close(opt.step(g, w, opt.init(w))[0], [[0.9, 1], [1, 1]])


def test_adafactor_holds_its_decay_at_zero_until_the_offset():
    opt, g = eqopt.Adafactor(0.1, decay_offset=5), f32([2, -3])
    assert_close(run(opt, jnp.ones(2), [g, 2 * g])[1].v, [16, 36])


def test_adafactor_takes_a_traced_rate():
    w = jnp.ones((128, 128))
    step = jax.jit(lambda opt: opt.step(w, w, opt.init(w)))
    new, state = step(eqopt.Adafactor(jnp.array(0.1)))
    assert_close(new, 0.9 * w)
    assert state.v is None


@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_jit], ids=["bare", "jit"])
def test_factors_lie_on_the_weights_mesh(wrap):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices()[:2])
    w = jax.device_put(jnp.ones((256, 256)), NamedSharding(mesh, PartitionSpec("x")))
    state = wrap(eqopt.Adafactor(0.1).init)(w)
    assert state.v_row.devices() == state.v_col.devices() == w.devices()


@pytest.mark.parametrize("opt", [eqopt.COCOB(), eqopt.MADGRAD(0.1)], ids=type)
def test_starting_weights_can_be_donated(opt):
    w, g = jnp.ones(3), jnp.ones(3)
    expected = opt.step(g, w, opt.init(w))
    step = jax.jit(lambda w, state: opt.step(g, w, state), donate_argnums=(0, 1))
    assert_close(step(w, opt.init(w)), expected)


def test_an_adam_checkpoint_is_not_lions(tmp_path):
    w = jnp.ones(2)
    eqopt.save(tmp_path / "state", eqopt.Adam(0.1).init(w))
    with pytest.raises(ValueError, match="AdamState|nu"):
        eqopt.load(tmp_path / "state", eqopt.Lion(0.1).init(w))


def test_lars_checks_its_masks_at_init():
    opt = eqopt.LARS(0.1, trust_ratio_mask={"typo": True})
    with pytest.raises(ValueError, match="typo"):
        opt.init({"w": jnp.ones(2)})


def test_acprop_takes_a_first_step_after_zero_gradients():
    w, _ = run(eqopt.ACProp(0.1), f32(0), [f32(0)] * 50 + [f32(2)])
    assert_close(w, -0.2)


def test_the_clamped_gradient_is_not_stored():
    opt, w = eqopt.RMSProp(0.1), jnp.zeros((256, 256))
    step = jax.jit(lambda *args: opt.step(*args), donate_argnums=(1, 2))
    memory = step.lower(w, w, opt.init(w)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < w.size
