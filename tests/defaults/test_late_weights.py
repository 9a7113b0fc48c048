"""A leaf, a layer or a row that starts late takes the steps of a fresh run."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import eqopt
from eqopt import SGD, Adam, Chain, Freeze, migrate, select
from tests.helpers import assert_close, f32, random_like, run, sampled

ADAM = Adam(1.0)
EARLY, ROWS = select.path("blocks")[:2], select.path("table")[:3]
MODEL = random_like(
    {
        "blocks": eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 4, key=key))(
            jax.random.split(jax.random.key(0), 3)
        ),
        "table": eqx.nn.Embedding(5, 4, key=jax.random.key(0)),
    },
    0,
)
ONES = jax.tree.map(jnp.ones_like, MODEL)


def repeat(opt, grads, w, state, steps):
    """In a scan, which also holds the state to one structure."""

    def step(carry, _):
        return opt.step(grads, *carry), None

    return jax.lax.scan(step, (w, state), length=steps)[0]


def assert_moved(new, old, by):
    moves = jax.tree.map(lambda x, y: (y - x) / by, new, old)
    assert_close(moves, jax.tree.map(jnp.ones_like, moves), 1e-3)


WRAPPED = {
    "plain": lambda mask: Freeze(ADAM, mask),
    "guarded": lambda mask: eqopt.ApplyIfFinite(Freeze(ADAM, mask)),
    "flat": lambda mask: Freeze(eqopt.Flatten(ADAM), mask),
    "in Optax": lambda mask: Freeze(optax.chain(eqopt.to_optax(ADAM)), mask),
    "before": lambda mask: Chain(Freeze(eqopt.Scale(1.0), mask), ADAM),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_an_unfrozen_part_takes_steps_of_the_rate(name):
    frozen, free = WRAPPED[name](EARLY | ROWS), WRAPPED[name](False)
    _, state = repeat(frozen, ONES, MODEL, frozen.init(MODEL), 5000)
    w, _ = repeat(free, ONES, MODEL, migrate(state, free.init(MODEL)), 20)
    assert_moved(w, MODEL, 20)


@pytest.mark.parametrize("debias", [True, False])
def test_the_average_of_an_unfrozen_part_starts_at_its_weights(debias):
    opt = eqopt.EMA(SGD(0.0), debias=debias)
    frozen = Freeze(opt, EARLY | ROWS)
    _, state = repeat(frozen, ONES, MODEL, frozen.init(MODEL), 5000)
    state = migrate(state, opt.init(MODEL))
    assert_close(eqopt.eval_params(opt, state, MODEL), MODEL)
    _, state = opt.step(ONES, MODEL, state)
    assert_close(eqopt.eval_params(opt, state, MODEL), MODEL)


BY_ELEMENT = "AMSGrad AdEMAMix AdaBelief ADOPT Adan MADGRAD NAdam RAdam Yogi AdamMini"
BY_LAYER = "Adafactor LAMB MARS NovoGrad StableAdamW Muon SOAP Shampoo KLShampoo"
RULES = {name: getattr(eqopt, name)(0.1) for name in f"{BY_ELEMENT} {BY_LAYER}".split()}
RULES |= {
    "LowRank": eqopt.LowRank(Adam(0.1), rank=2, every=7),
    "Hyperball": eqopt.Hyperball(Adam(0.1)),
    "ScheduleFree": eqopt.ScheduleFree(Adam(0.1, b1=0.0)),
    "Average": eqopt.Average(Adam(0.1)),
    "int8": eqopt.CompressState(eqopt.EMA(Adam(0.1)), "int8"),
    "MultiSteps": eqopt.MultiSteps(Adam(0.1), 2),
}
ALWAYS = "SOAP", "Hyperball", "ScheduleFree"
OTHERS = sampled([(name,) for name in RULES if name not in ALWAYS], 2)


@pytest.mark.parametrize(("name",), [*zip(ALWAYS), *OTHERS])
def test_an_unfrozen_layer_goes_on_as_a_fresh_run_would(name):
    opt, grads = RULES[name], [random_like(MODEL, seed) for seed in range(1, 5)]
    w, state = run(Freeze(opt, EARLY), MODEL, grads * 3)
    late = run(opt, w, grads, migrate(state, opt.init(w)))
    found, fresh = (
        jax.tree.map(lambda x: x[:2], eqopt.eval_params(opt, state, w)["blocks"])
        for w, state in (late, run(opt, MODEL, grads))
    )
    assert_close(found, fresh, 1e-4)


def test_a_freeze_inside_an_average_is_recorded_too():
    def recipe(mask):
        return eqopt.ScheduleFree(Freeze(SGD(1.0), mask))

    opt = recipe(False)
    _, state = repeat(recipe(EARLY), ONES, MODEL, recipe(EARLY).init(MODEL), 100)
    late, fresh = (
        run(opt, MODEL, [ONES] * 3, x)[0]["blocks"].weight[:2]
        for x in (migrate(state, opt.init(MODEL)), None)
    )
    assert_close(late, fresh, 1e-5)


ROW_RULES = {
    "Adam": Adam(0.1),
    "AdamMini": eqopt.AdamMini(0.1),
    "Adafactor": eqopt.Adafactor(0.1, 2, multiply_by_parameter_scale=False),
}


@pytest.mark.parametrize("name", ROW_RULES)
def test_rows_that_are_reset_take_steps_of_the_rate(name):
    opt = ROW_RULES[name]
    _, state = repeat(opt, ONES, MODEL, opt.init(MODEL), 5000)
    w, _ = run(opt, MODEL, [ONES] * 20, eqopt.reset(opt, state, MODEL, ROWS))
    assert_moved(w, MODEL, 2)


W = {"a": jnp.zeros(2), "b": jnp.zeros(2)}
BOTH, ONLY_A = jax.tree.map(jnp.ones_like, W), {"a": jnp.ones(2), "b": None}
AROUND = {
    "plain": (ADAM, 20),
    "guarded": (eqopt.ApplyIfFinite(ADAM), 20),
    "pooled": (eqopt.MultiSteps(ADAM, 2), 10),
    "in Optax": (eqopt.from_optax(optax.chain(eqopt.to_optax(ADAM))), 20),
}


@pytest.mark.parametrize("name", AROUND)
def test_a_leaf_that_had_no_gradient_takes_steps_of_the_rate(name):
    opt, distance = AROUND[name]
    _, state = repeat(opt, ONLY_A, *opt.step(ONLY_A, W, opt.init(W)), 4999)
    assert_moved(repeat(opt, BOTH, W, state, 20)[0], W, distance)


def test_a_leaf_with_a_gradient_now_and_then_counts_its_own_steps():
    grads = [random_like(W, seed) for seed in range(9)]
    given = [g | {"b": None} if t % 3 else g for t, g in enumerate(grads)]
    opt = eqopt.Average(Adam(0.1))
    found, alone = run(opt, W, given), run(opt, W["b"], [g["b"] for g in grads[::3]])
    assert_close(found[0]["b"], alone[0])
    assert_close(found[1].average["b"], alone[1].average)


def test_the_loops_make_room_in_a_state_that_has_none():
    def loop(state):
        def step(carry, _):
            return ADAM.step(ONLY_A, *carry), None

        return eqopt.control.scan(step, (W, state), None, length=3)[0][1]

    for state in loop(ADAM.init(W)), jax.jit(loop)(ADAM.init(W)):
        assert state.start == {"b": 3}


def test_run_makes_room_in_a_state_from_another_optimizer():
    opt, state = Freeze(ADAM, ROWS), ADAM.init(MODEL)
    _, state, _ = eqopt.run(
        lambda m: m["table"].weight.sum(), MODEL, opt, steps=3, state=state
    )
    assert state.start["table.weight"].ravel().tolist() == [3, 3, 3, 0, 0]


def test_update_without_the_weights_counts_a_missing_gradient_too():
    state = ADAM.init(W)
    for _ in range(50):
        _, state = ADAM.update(ONLY_A, state)
    assert_moved(ADAM.update(BOTH, state)[0], W, 1)


def test_tree_map_params_takes_a_state_with_these_records():
    flat, frozen = eqopt.Flatten(ADAM), Freeze(ADAM, ROWS)
    state = optax.tree_map_params(eqopt.to_optax(flat), jnp.ones_like, flat.init(W))
    assert eqx.tree_equal(state, flat.init(W))
    state = eqopt.tree.tree_map_params(frozen, jnp.ones_like, frozen.init(MODEL))
    assert state.mu["table"].weight.all() and not state.start["table.weight"].any()


def test_a_state_gains_no_entry_that_nothing_reads():
    for opt in SGD(0.1, 0.9), eqopt.RMSProp(0.1), Freeze(ADAM, select.path("b")):
        assert run(opt, W, [ONLY_A])[1].start is None
    assert run(ADAM, W, [BOTH])[1].start is None
    assert Freeze(SGD(0.1, 0.9), EARLY).init(MODEL).start is None


def test_a_leaf_cannot_start_late_in_optaxs_adam():
    opt = eqopt.from_optax(optax.adam(0.1))
    _, state = repeat(opt, ONLY_A, *opt.step(ONLY_A, W, opt.init(W)), 4999)
    with pytest.raises(ValueError, match="`b`, whose gradient was None"):
        opt.step(BOTH, W, state)
    assert_moved(repeat(ADAM, BOTH, W, migrate(state, ADAM.init(W)), 20)[0], W, 20)
    with pytest.raises(ValueError, match="`b`, if it were reset"):
        eqopt.reset(opt, opt.init(W), W, select.path("b"))
    _, state = run(Freeze(opt, select.path("b")), W, [BOTH])
    with pytest.raises(ValueError, match="`b`, which starts late"):
        migrate(state, opt.init(W))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: eqopt.MultiSteps(x, 1)])
def test_a_flat_state_is_not_taken_for_that_of_other_leaves(wrap):
    flat = eqopt.Flatten(wrap(ADAM))
    first, second = (Freeze(flat, select.path(name)) for name in "ab")
    _, state = run(first, W, [jax.tree.map(jnp.negative, BOTH)] * 9)
    assert eqx.tree_equal(migrate(state, first.init(W)), state)
    with pytest.warns(UserWarning, match="afresh"):
        state = migrate(state, second.init(W))
    assert_close(second.step(BOTH, W, state)[0]["a"], [-1, -1], 1e-5)


FROM_THE_START = {
    "Hyperball": eqopt.Hyperball(Adam(0.01)),
    "DoG": eqopt.DoG(),
    "DoWG": eqopt.DoWG(),
    "Prodigy": eqopt.Prodigy(),
    "MADGRAD": eqopt.MADGRAD(0.01),
    "EMA": eqopt.EMA(SGD(0.1), debias=False),
}


@pytest.mark.parametrize("name", FROM_THE_START)
def test_weights_may_be_loaded_after_init(name):
    opt, loaded = FROM_THE_START[name], jnp.full((2, 2), 5.0)
    grads = [random_like(loaded, seed) for seed in range(5)]
    for first in 1.0, 0.0:
        found = run(opt, loaded, grads, opt.init(jnp.full((2, 2), first)))
        assert_close(found, run(opt, loaded, grads), 0)


@pytest.mark.parametrize("target", [5.0, -40.0])
def test_madgrad_keeps_an_edit(target):
    opt, w = eqopt.MADGRAD(0.1), jnp.ones(2)
    w, state, _ = eqopt.run(lambda w: jnp.sum((w - 0.5) ** 2), w, opt, steps=300)
    w, _ = repeat(opt, jnp.zeros(2), w.at[0].set(target), state, 30)
    assert_close(w, [target, 0.5], 1e-3)


@pytest.mark.parametrize("opt", [eqopt.DoG(), eqopt.DoWG()], ids=["DoG", "DoWG"])
def test_an_edit_in_mid_run_is_not_a_distance_travelled(opt):
    w, state, _ = eqopt.run(
        lambda w: jnp.sum((w - 2) ** 2), jnp.ones(2), opt, steps=200
    )
    usual, edited = (x - opt.step(f32([1, 0]), x, state)[0] for x in (w, w + 100))
    assert 0.99 < edited[0] / usual[0] < 1.2
