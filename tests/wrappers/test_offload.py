import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import eqopt
from eqopt._numerics.memory import fetched, is_on_host
from tests.helpers import assert_close, needs, problem, run
from tests.platforms import branches, lowered

ADAM = eqopt.Adam(0.1)


def on_host(state):
    pairs = jax.tree.leaves_with_path(state)
    return {
        jax.tree_util.keystr(p[-2:], simple=True) for p, x in pairs if is_on_host(x)
    }


MOMENTS = {"mub", "muw", "nub", "nuw"}


def loss(w, target):
    return sum(jnp.sum((w[k] - target[k]) ** 2) for k in w)


def test_make_step_leaves_the_state_on_the_host():
    def train(opt):
        w, targets = problem(4)
        step, state = eqopt.make_step(loss, opt), opt.init(w)
        for target in targets:
            w, state, _ = step(w, state, target)
        return w, state

    w, state = train(eqopt.MultiSteps(eqopt.Offload(ADAM), 2))
    assert on_host((w, state)) == MOMENTS
    assert_close(fetched((w, state)), train(eqopt.MultiSteps(ADAM, 2)))
    if jax.__version_info__ >= (0, 12):  # an older CPU backend only tracks the type
        assert state.inner_opt_state.mu["w"].sharding.memory_kind == "pinned_host"


def test_fit_keeps_it_there_when_it_resumes(tmp_path):
    (w, targets), opt, path = problem(6), eqopt.Offload(ADAM), tmp_path / "run"
    expected = eqopt.fit(loss, w, ADAM, targets)[0]
    half, state, _ = eqopt.fit(loss, w, opt, targets, steps=3, checkpoint=path)
    for end, state, _ in (  # noqa: B020
        eqopt.fit(loss, half, opt, targets[3:], state=state),
        eqopt.fit(loss, w, opt, targets, steps=6, checkpoint=path),
    ):
        assert on_host(state) == MOMENTS
        assert_close(end, expected)


def test_load_and_migrate_put_it_there(tmp_path):
    (w, grads), opt = problem(1), eqopt.Offload(ADAM)
    _, plain = run(ADAM, w, grads)
    eqopt.save(tmp_path / "state", plain)
    for state in (
        eqopt.load(tmp_path / "state", opt.init(w)),
        eqopt.migrate(plain, opt.init(w)),
    ):
        assert on_host(state) == MOMENTS
        assert_close(fetched(state), plain, 0)
    assert on_host(eqopt.migrate(state, ADAM.init(w))) == set()


def test_a_state_that_is_loaded_into_shapes_is_there_after_one_step(tmp_path):
    (w, targets), opt = problem(2), eqopt.Offload(ADAM)
    _, plain = run(ADAM, w, targets)
    eqopt.save(tmp_path / "state", plain)
    like = eqx.filter_eval_shape(opt.init, w)
    loaded = eqopt.load(tmp_path / "state", like)
    # JAX 0.10's shapes do not say which memory they are in, so `load` cannot know.
    assert on_host(loaded) == on_host(like)
    assert on_host(like) == MOMENTS or jax.__version_info__ < (0, 12)

    assert on_host(end := run(opt, w, targets, loaded)) == MOMENTS
    assert_close(fetched(end), run(ADAM, w, targets, plain))


def by_make_step(opt, w, state, targets):
    step = eqopt.make_step(loss, opt)
    for target in targets:
        w, state, _ = step(w, state, target)
    return w, state


def by_run(opt, w, state, targets):
    batches = jax.tree.map(lambda *xs: jnp.stack(xs), *targets)
    return eqopt.run(loss, w, opt, batches, state=state)[:2]


def by_fit(opt, w, state, targets):
    return eqopt.fit(loss, w, opt, targets, state=state)[:2]


@pytest.mark.parametrize("train", [by_make_step, by_run, by_fit])
def test_training_moves_a_state_that_is_given_on_the_device(train):
    def end(opt):
        w, targets = problem(2)
        return train(opt, *run(ADAM, w, targets), targets)

    assert on_host(found := end(eqopt.Offload(ADAM))) == MOMENTS
    assert_close(fetched(found), end(ADAM))


def test_reset_and_a_frozen_slice_leave_it_there():
    (w, grads), rows = problem(2), eqopt.select.path("w")[:1]

    def end(inner):
        opt = eqopt.Freeze(inner, eqopt.select.path("b")[:1])
        new, state = run(opt, w, grads)
        return new, eqopt.reset(opt, state, new, rows)

    assert on_host(offloaded := end(eqopt.Offload(ADAM))) == MOMENTS
    assert_close(fetched(offloaded), end(ADAM))


@needs(jax, "0.10", "a CPU has no host memory for the arguments to lie in")
def test_a_guard_moves_nothing_for_a_step_that_it_drops():
    opt, w = eqopt.ApplyIfFinite(eqopt.Offload(ADAM)), jnp.ones(4)
    text = lowered(opt.step, w, w, opt.init(w), platform="cuda")
    assert branches(text) == 1
    assert text.count('mhlo.memory_kind = "pinned_host"') == 4  # in and out
