"""The optimizers that need the whole tree."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import eqopt
from tests.helpers import assert_close, f32, problem, run
from tests.objectives import follow, follow_optax

MASK = {"w": True, "b": False}


def falling(count):
    return 0.5 / (1 + 0.1 * count)


TWINS = {
    "PolyakSGD": (
        optax.polyak_sgd,
        {},
        dict(max_learning_rate=0.4, scaling=falling, f_min=1, eps=0.1, variant="sps+"),
    ),
    "DoG": (
        contrib.dog,
        {},
        dict(learning_rate=falling, init_step=("distance", 0.1), eps=0.1),
        dict(init_step=("learning_rate", 0.1), weight_decay=0.1, mask=MASK),
    ),
    "DoWG": (
        contrib.dowg,
        {},
        dict(learning_rate=falling, init_estim_sq_dist=0.1, weight_decay=0.1, eps=0.1),
    ),
    "Momo": (
        contrib.momo,
        {},
        dict(beta=0.5, lower_bound=0.1, weight_decay=0.1, adapt_lower_bound=True),
    ),
    "MomoAdam": (
        contrib.momo_adam,
        {},
        dict(learning_rate=falling, b1=0.5, b2=0.9, eps=0.01, lower_bound=1.0),
        dict(learning_rate=2.0, weight_decay=0.1, adapt_lower_bound=True),
    ),
    "DAdaptAdamW": (
        contrib.dadapt_adamw,
        {},
        dict(learning_rate=falling, betas=(0.5, 0.9), eps=0.01, estim_lr0=0.01)
        | dict(weight_decay=0.1, weight_decay_mask=MASK),
    ),
    "Prodigy": (
        contrib.prodigy,
        {},
        dict(learning_rate=falling, betas=(0.5, 0.9), beta3=0.8, eps=0.01)
        | dict(estim_lr0=0.01, estim_lr_coef=2.0, safeguard_warmup=True)
        | dict(weight_decay=0.1, weight_decay_mask=MASK),
    ),
    "Sophia": (
        contrib.sophia,
        dict(learning_rate=0.01),
        dict(learning_rate=falling, b1=0.5, b2=0.6, eps=0.01, gamma=2.0)
        | dict(clip_threshold=0.7, update_interval=3)
        | dict(weight_decay=0.1, weight_decay_mask=MASK),
        dict(learning_rate=0.1, eps=1.0, clip_threshold=None)
        | dict(
            hessian_diagonal_fn=contrib.hutchinson_estimator_diag_hessian(
                np.array([0, 5], np.uint32)
            )
        ),
    ),
    "NoisySGD": (
        optax.noisy_sgd,
        dict(learning_rate=0.1, key=0),
        dict(learning_rate=falling, eta=0.5, gamma=0.2, key=3),
    ),
    "LBFGS": (
        optax.lbfgs,
        {},
        dict(learning_rate=0.3, memory_size=3, linesearch=None),
        dict(scale_init_precond=False, memory_size=4)
        | dict(linesearch=optax.scale_by_backtracking_linesearch(15)),
    ),
}
EXTRAS = {"Sophia": ["obj_fn"], "LBFGS": ["value", "grad", "value_fn"]}


@pytest.mark.parametrize(
    "name, case", [(name, i) for name in TWINS for i in range(1, len(TWINS[name]))]
)
def test_matches_optax(name, case, x64):
    twin, options = TWINS[name][0], TWINS[name][case]
    extras = EXTRAS.get(name, ["value"])
    actual = follow(getattr(eqopt, name)(**options), extras)[0]
    assert_close(actual, follow_optax(twin(**options), extras)[0], 1e-9)


def quadratic(w):
    return sum(jnp.sum(x**2) for x in jax.tree.leaves(w)) / 2


def test_decay_is_decoupled_where_optax_has_none():
    w, g = {"w": f32(2), "b": f32(2)}, {"w": f32(1), "b": f32(1)}
    decay = dict(weight_decay=0.5, mask=MASK)
    for opt in (
        eqopt.PolyakSGD(0.25, **decay),
        eqopt.NoisySGD(0.25, eta=0.0, **decay),
        eqopt.LBFGS(0.25, scale_init_precond=False, linesearch=None, **decay),
    ):
        assert_close(run(opt, w, [g], value=9.0)[0], {"w": 1.5, "b": 1.75})


def test_a_leaf_without_a_gradient_is_left_out():
    opt = eqopt.Prodigy(estim_lr0=0.1, weight_decay=0.1)
    params, grads = problem(4)
    new, state = run(opt, params, [{**g, "b": None} for g in grads])
    alone, _ = run(opt, params["w"], [g["w"] for g in grads])
    assert_close(new, {"w": alone, "b": params["b"]})
    assert not state.exp_avg["b"].any()


def test_a_late_leaf_corrects_its_own_bias():
    opt, w = eqopt.Prodigy(estim_lr0=0.1, estim_lr_coef=1e-9), [f32(0), f32(0)]
    frozen = eqopt.Freeze(opt, [False, True])
    state = eqx.tree_at(lambda s: s.count, frozen.init(w), jnp.int32(5000))
    state = eqopt.migrate(state, opt.init(w))
    assert_close(run(opt, w, [[f32(1), f32(1)]], state)[0][1], -0.1, 1e-5)


def test_dog_waits_for_its_first_move():
    opt = eqopt.DoG(init_step=("learning_rate", 0.5))
    assert run(opt, f32(1), [f32(0), f32(1)])[0] == 0.5


@pytest.mark.parametrize("name", ["PolyakSGD", "DoG", "DoWG", "Momo", "Prodigy"])
def test_a_sum_of_many_huge_squares_stays_finite(name):
    w = jnp.ones(4096)
    result = run(getattr(eqopt, name)(), w, [1e30 * w] * 2, value=1.0)
    assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(result))
    assert abs(result[0]).max() < 2


def test_the_key_of_init_replaces_the_seed():
    key, w = jax.random.PRNGKey(3), jnp.zeros(3)
    opt = eqopt.NoisySGD(1.0, key=7)
    new, _ = run(opt, w, [w], opt.init(w, key=key))
    assert_close(new, run(eqopt.NoisySGD(1.0, key=3), w, [w])[0])
    opt = eqopt.NoisySGD(1.0, key=key)
    eqopt.make_step(quadratic, opt)(w, opt.init(w))
    assert not key.is_deleted()


@pytest.mark.parametrize(
    "build, word",
    [
        (lambda: eqopt.Prodigy(betas=(0.9, 1.5)), "betas"),
        (lambda: eqopt.DAdaptAdamW(betas=0.9), "betas"),
        (lambda: eqopt.DoG(init_step=("far", 1.0)), "init_step"),
        (lambda: eqopt.PolyakSGD(variant="plus"), "variant"),
        (lambda: eqopt.LBFGS(memory_size=0), "memory_size"),
        (lambda: eqopt.LBFGS(linesearch=optax.identity()).init(f32(0)), "linesearch"),
        (lambda: run(eqopt.Momo(), f32(0), [f32(1)]), "`value`"),
        (lambda: run(eqopt.Momo(), f32(0), [f32(1)], value=f32([1, 2])), "scalar"),
        (lambda: run(eqopt.Sophia(0.1), f32(0), [f32(1)]), "value_fn"),
    ],
)
def test_mistakes(build, word):
    with pytest.raises((TypeError, ValueError), match=word):
        build()
