"""Stages that clip, centre, perturb, smooth, shrink or project the updates."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib, projections

import eqopt
from eqopt import select
from tests.helpers import (
    arrays,
    assert_close,
    f32,
    lenient,
    problem,
    random_like,
    run,
    run_optax,
)

SHAPES = {"b": (3,), "w": (4, 3), "column": (3, 1), "t": (2, 3, 2), "k": (2, 2, 3, 2)}
TWINS = [
    ("Clip", optax.clip, (0.5,)),
    ("AdaptiveGradClip", optax.adaptive_grad_clip, (0.5,)),
    ("AdaptiveGradClip", optax.adaptive_grad_clip, (0.3, 2.0, -1)),
    ("Centralize", optax.centralize, ()),
    ("Normalize", contrib.normalize, ()),
    ("AddNoise", optax.add_noise, (0.5, 0.55, 4)),
    ("ScaleByEMA", optax.ema, (0.9,)),
    ("ScaleByEMA", optax.ema, (0.5, False)),
]


def updated(opt, grads, params):
    return opt.update(grads, opt.init(params), params)[0]


@pytest.mark.parametrize("name, twin, args", TWINS)
def test_matches_optax(name, twin, args, x64):
    params, grads = problem(shapes=SHAPES)
    actual, _ = run(getattr(eqopt, name)(*args), params, grads)
    assert_close(actual, run_optax(twin(*args), params, grads)[0], 1e-9)


def test_zero_nans():
    opt, g = eqopt.ZeroNaNs(), [f32([1, np.nan, np.inf]), f32([2])]
    updates, state = opt.update(g, opt.init(g))
    assert [x.tolist() for x in updates] == [[1, 0, np.inf], [2]]
    assert state.found_nan == [True, False]


def test_clip_takes_infinite_and_complex_values():
    g = jnp.array([complex(np.inf, 0.5), -2 - 3j])
    assert_close(updated(eqopt.Clip(1.0), g, jnp.zeros_like(g)), [1 + 0.5j, -1 - 1j])


def layers():
    key = jax.random.key(0)
    stack = eqx.filter_vmap(lambda key: eqx.nn.Linear(3, 4, key=key))
    return arrays(
        {
            "linear": eqx.nn.Linear(3, 4, key=key),
            "conv": eqx.nn.Conv2d(2, 3, 2, key=key),
            "stack": stack(jax.random.split(key, 2)),
        }
    )


UNITS = {"linear": ((1,), (0,)), "conv": ((1, 2, 3), (0, 1, 2)), "stack": ((2,), (1,))}


def test_units_follow_equinox_layers():
    def size(x, axes):
        return np.sqrt(np.sum(np.square(x), axes, keepdims=True))

    w = layers()
    g = random_like(w, 0)
    clipped = updated(eqopt.AdaptiveGradClip(0.01), g, w)
    centred = updated(eqopt.Centralize(), g, w)
    for name, (rows, whole) in UNITS.items():
        for field, axes in ("weight", rows), ("bias", whole):
            new, grad, weight = (getattr(x[name], field) for x in (clipped, g, w))
            assert_close(new, grad * 0.01 * size(weight, axes) / size(grad, axes))
        grad = np.array(g[name].weight)
        assert_close(centred[name].weight, grad - grad.mean(rows, keepdims=True))
        assert_close(centred[name].bias, g[name].bias, 0)


@pytest.mark.parametrize("g", [f32([3e30, 4e30]), jnp.float16([300, 400])])
@pytest.mark.parametrize("opt", [eqopt.AdaptiveGradClip(1.0), eqopt.Normalize()])
def test_norms_do_not_overflow(opt, g):
    assert_close(updated(opt, g, jnp.array([1, 0], g.dtype)), [0.6, 0.8], 1e-3)


def test_project_gives_projected_gradient_descent(x64):
    params, grads = problem(5)
    opt = eqopt.Chain(eqopt.SGD(0.1), eqopt.Project(projections.projection_l2_ball))
    w = np.concatenate([params["b"], params["w"].ravel()])
    for g in grads:
        w = w - 0.1 * np.concatenate([g["b"], g["w"].ravel()])
        w = w / max(1, np.linalg.norm(w))
    expected = {"b": w[:3], "w": w[3:].reshape(4, 3)}
    assert_close(run(opt, params, grads)[0], expected, 1e-9)


def test_project_some_leaves():
    simplex = eqopt.Masked(
        eqopt.Project(projections.projection_simplex), select.path("p")
    )
    w = {"p": f32([1, 1.5]), "q": f32(3)}
    new, _ = run(eqopt.Chain(eqopt.SGD(0.5), simplex), w, [w])
    assert_close(new, {"p": f32([0.375, 0.625]), "q": 1.5})


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(factor=0.5, patience=2, rtol=0.1, atol=0.01, cooldown=2, min_scale=0.1),
        dict(patience=1, accumulation_size=3),
    ],
)
def test_reduce_on_plateau_matches_optax(options, x64):
    opt, tx = eqopt.ReduceOnPlateau(**options), contrib.reduce_on_plateau(**options)
    g = jnp.ones(())
    values = jnp.r_[3, 2, 1.9, 2, 1, 1 + np.random.default_rng(0).uniform(size=25)]

    def scales(opt):
        def body(state, value):
            return lenient(opt.update)(g, state, value=value)[::-1]

        return jax.lax.scan(body, opt.init(g), values)[1]

    expected = scales(tx)
    assert expected[-1] < 1
    assert_close(scales(opt), expected, 1e-9)


def test_no_patience_does_not_punish_an_improvement():
    opt, g = eqopt.ReduceOnPlateau(0.5, patience=0), f32(1)
    state, scales = opt.init(g), []
    for value in 2.0, 1.0, 1.0:
        update, state = opt.update(g, state, value=value)
        scales.append(update)
    assert scales == [1, 1, 0.5]


@pytest.mark.parametrize(
    "build, word",
    [
        (lambda: eqopt.ReduceOnPlateau(factor=0.0), "factor"),
        (lambda: run(eqopt.ReduceOnPlateau(), f32(0), [f32(0)]), "`value`"),
        (lambda: run(eqopt.Project(jnp.sum), f32([1, 2]), [f32([1, 2])]), "`fn`"),
        (lambda: updated(eqopt.AdaptiveGradClip(1, axis=1), *[f32([1])] * 2), "axis"),
    ],
)
def test_mistakes(build, word):
    with pytest.raises((TypeError, ValueError), match=word):
        build()
