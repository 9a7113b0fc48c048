import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from eqopt import schedules as s
from tests.helpers import lenient

CYCLES = [
    dict(init_value=0.1, peak_value=1.0, warmup_steps=3, decay_steps=10),
    dict(
        init_value=0.0,
        peak_value=0.5,
        warmup_steps=0,
        decay_steps=20,
        end_value=0.1,
        exponent=0.5,
    ),
]
ENDS = dict(init_value=2.0, end_value=0.3, transition_steps=20)
DECAY = dict(init_value=2.0, transition_steps=7)
SCALES = dict(init_value=2.0, boundaries_and_scales={20: 0.1, 5: 3.0})


def twin(ours, theirs, **kwargs):
    return ours(**kwargs), theirs(**kwargs)


TWINS = [
    (
        np.float32(0.5) * s.Linear(1.0, 0.0, 30) * s.Cosine(2.0, 20),
        lambda t: jnp.clip(1 - t / 30, 0) * optax.cosine_decay_schedule(1.0, 20)(t),
    ),
    (
        s.WarmupStableDecay(2.0, 0, 30, 20, cooldown="sqrt"),
        lambda t: 2 - 2 * jnp.sqrt(jnp.clip((t - 10) / 20, 0, 1)),
    ),
    (
        s.WarmupStableDecay(2.0, 0, 30, 20, end_value=0.5, power=1.2),
        optax.polynomial_schedule(2.0, 0.5, 1.2, 20, 10),
    ),
    twin(s.Constant, optax.constant_schedule, value=0.3),
    twin(s.Linear, optax.linear_schedule, **ENDS),
    twin(s.Linear, optax.linear_schedule, **ENDS, transition_begin=5),
    twin(s.Polynomial, optax.polynomial_schedule, **ENDS, power=2),
    twin(
        s.Polynomial, optax.polynomial_schedule, **ENDS, power=0.5, transition_begin=5
    ),
    twin(s.Cosine, optax.cosine_decay_schedule, init_value=2.0, decay_steps=20),
    (s.Cosine(2.0, 20, 0.1, 0.5), optax.cosine_decay_schedule(2.0, 20, 0.1, 0.5)),
    twin(
        s.WarmupConstant,
        optax.warmup_constant_schedule,
        init_value=0.1,
        peak_value=2.0,
        warmup_steps=5,
    ),
    (
        s.WarmupCosine(peak=2.0, warmup_steps=5, total_steps=30),
        optax.warmup_cosine_decay_schedule(0.0, 2.0, 5, 30),
    ),
    (
        s.WarmupCosine(2.0, 5, 30, init_value=0.1, end_value=0.2, exponent=0.5),
        optax.warmup_cosine_decay_schedule(0.1, 2.0, 5, 30, 0.2, 0.5),
    ),
    (
        s.WarmupStableDecay(2.0, 5, 30, 10, init_value=0.1, end_value=0.2),
        lambda t: jnp.interp(t, np.array([0, 5, 20, 30]), np.array([0.1, 2, 2, 0.2])),
    ),
    twin(s.Exponential, optax.exponential_decay, **DECAY, decay_rate=0.5),
    twin(
        s.Exponential,
        optax.exponential_decay,
        **DECAY,
        decay_rate=0.5,
        transition_begin=4,
        staircase=True,
        end_value=0.3,
    ),
    twin(
        s.Exponential, optax.exponential_decay, **DECAY, decay_rate=2.0, end_value=9.0
    ),
    twin(
        s.OneCycle, optax.cosine_onecycle_schedule, transition_steps=35, peak_value=2.0
    ),
    (
        s.OneCycle(30, 2.0, 0.45, 10.0, 50.0),
        optax.cosine_onecycle_schedule(30, 2.0, 0.45, 10.0, 50.0),
    ),
    twin(s.Restarts, optax.sgdr_schedule, cosine_kwargs=CYCLES),
    twin(s.Piecewise, optax.piecewise_constant_schedule, init_value=2.0),
    twin(s.Piecewise, optax.piecewise_constant_schedule, **SCALES),
    *(
        twin(
            s.Piecewise,
            optax.piecewise_interpolate_schedule,
            **SCALES,
            interpolate_type=kind,
        )
        for kind in ("linear", "cosine")
    ),
    twin(
        s.Join,
        optax.join_schedules,
        schedules=[s.Linear(0.0, 1.0, 9), optax.constant_schedule(3.0), s.Cosine(1, 9)],
        boundaries=[5, 12],
    ),
    (  # as Attention Is All You Need writes it
        s.WarmupInverseSqrt(0.5, 4, 4),
        lambda t: jnp.minimum(t.astype(float) ** -0.5, t.astype(float) * 4**-1.5),
    ),
]

# Each with its values at steps 0 to 3.
EMPTY_PHASES = [
    (s.WarmupConstant(0.0, 1.0, 0), [1, 1, 1, 1]),
    (s.Linear(0.0, 1.0, 0), [1, 1, 1, 1]),
    (s.Linear(0.0, 1.0, 0, transition_begin=2), [0, 0, 1, 1]),
    (s.Polynomial(0.0, 1.0, 0.5, 0), [1, 1, 1, 1]),
    (s.WarmupCosine(1.0, 0, 2), [1, 0.5, 0, 0]),
    (s.WarmupCosine(1.0, 2, 2), [0, 0.5, 0, 0]),
    (s.WarmupCosine(0.0, 0, 2, end_value=1.0), [0, 0.5, 1, 1]),
    (s.WarmupStableDecay(1.0, 0, 3, 0), [1, 1, 1, 0]),
    (s.OneCycle(2, 1.0, 0.0, 2.0, 2.0), [1, 0.625, 0.25, 0.25]),
    (s.OneCycle(2, 1.0, 1.0, 2.0, 2.0), [0.5, 0.75, 0.25, 0.25]),
    (s.Piecewise(1.0, {0: 0.5, 2: 0.0}, "linear"), [0.5, 0.25, 0, 0]),
    (s.Join([s.Constant(9), s.Constant(1), s.Constant(2)], [0, 2]), [1, 1, 2, 2]),
]
ALL = [schedule for schedule, _ in TWINS + EMPTY_PHASES]


def name(value):
    return type(value).__name__


def with_arrays(schedule):
    return jax.tree.map(lambda x: x if callable(x) else jnp.asarray(x, float), schedule)


@eqx.filter_jit
@eqx.filter_grad
def gradient(schedule, counts):
    return schedule(counts).sum()


@eqx.filter_jit
def values(schedule, counts):
    return jax.vmap(schedule)(counts)


def test_every_export_has_a_reference():
    assert {name(schedule) for schedule, _ in TWINS} == set(s.__all__)


@pytest.mark.parametrize(("ours", "reference"), TWINS, ids=name)
def test_matches_its_reference_in_float64(ours, reference):
    with jax.enable_x64():
        expected = jax.vmap(lenient(reference))(jnp.arange(40))
        counts = jnp.arange(40, dtype=jnp.int32)
        np.testing.assert_allclose(ours(counts), expected, rtol=1e-10, atol=1e-15)
        actual = values(with_arrays(ours), counts)
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-15)


@pytest.mark.parametrize(("schedule", "expected"), EMPTY_PHASES, ids=name)
def test_a_phase_of_no_steps_is_over_at_once(schedule, expected):
    for form in schedule, with_arrays(schedule):
        np.testing.assert_allclose(form(jnp.arange(4)), expected, rtol=1e-6)


@pytest.mark.parametrize("schedule", ALL, ids=name)
def test_gradients_are_finite(schedule):
    counts = np.array([*range(40), 2**31 - 1], np.int32)
    grads = gradient(with_arrays(schedule), counts)
    assert np.isfinite(jax.tree.leaves(grads)).all()


def test_gradients_match_the_closed_form():
    grads = jax.grad(lambda m: m(15))(s.WarmupCosine(2.0, 10.0, 20.0))
    # Half way down: peak * (1 + cos(pi * (15 - warmup) / (total - warmup))) / 2.
    np.testing.assert_allclose(
        jax.tree.leaves(grads),
        [0.5, np.pi / 20, np.pi / 20, 0.0, 0.5, np.log(0.5)],
        rtol=1e-6,
    )


def test_join_hides_a_schedule_outside_its_turn():
    def value(scale):
        return s.Join([s.Constant(scale), lambda t: scale * jnp.sqrt(t)], [5])(2)

    assert jax.grad(value)(1.0) == 1


def test_vmap_sweeps_values_and_lengths():
    sweep = jax.vmap(lambda peak, steps: s.WarmupCosine(peak, steps, 100)(2))
    assert sweep(jnp.array([1.0, 3.0]), jnp.array([8, 4])).tolist() == [0.25, 1.5]


def test_equal_schedules_hash_equal():
    def build():
        return s.Join([s.Piecewise(**SCALES), s.Restarts(CYCLES)], [3])

    assert len({build(), build()}) == 1


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: s.Constant("1"), TypeError, "`value`"),
        (lambda: s.Constant(jnp.ones(2)), TypeError, "`value`"),
        (lambda: s.Linear(0.0, 1.0, -1), ValueError, "`transition_steps`"),
        (lambda: s.Cosine(1.0, 0), ValueError, "`decay_steps`"),
        (lambda: s.Exponential(1.0, 0, 0.5), ValueError, "`transition_steps`"),
        (lambda: s.Exponential(1.0, 5, 0.0), ValueError, "`decay_rate`"),
        (lambda: s.OneCycle(10, 1.0, 30), ValueError, "`pct_start`"),
        (lambda: s.WarmupCosine(-1.0, 1, 9), ValueError, "`peak`"),
        (lambda: s.WarmupCosine(1.0, None, 9), TypeError, "`warmup_steps`"),
        (lambda: s.WarmupCosine(1.0, 10, 9), ValueError, "`total_steps`"),
        (lambda: s.WarmupStableDecay(1.0, 5, 9, 5), ValueError, "`total_steps`"),
        (lambda: s.Piecewise(1.0, {5: -1.0}), ValueError, r"scales\[5\]"),
        (lambda: s.Piecewise(1.0, {-5: 1.0}), ValueError, "keys"),
        (lambda: s.Piecewise(1.0, {}, "cubic"), TypeError, "interpolate_type"),
        (lambda: s.Join([abs, abs], []), ValueError, "`boundaries`"),
        (lambda: s.Join([abs, abs, abs], [5, 3]), ValueError, "rising order"),
        (lambda: s.Join([abs, 0.1], [5]), TypeError, "schedules"),
        (lambda: s.Restarts([]), ValueError, "at least one"),
        (lambda: s.Restarts([{"init_value": 0.0}]), TypeError, r"\[0\].*peak_value"),
    ],
)
def test_bad_arguments_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
