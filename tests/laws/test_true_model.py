"""A copy of the weights counts only while it agrees with the model."""

import jax.numpy as jnp
import optax
import pytest

import eqopt
from eqopt import SGD, Chain
from tests.helpers import assert_close, f32, run

WRITES = [eqopt.Kahan, eqopt.MasterWeights, eqopt.StochasticRounding]
ONES = jnp.ones(4096, jnp.bfloat16)


def mean(w):
    return w.astype("float32").mean()


def test_lookahead_pulls_a_master_copy_back():
    opt = eqopt.Lookahead(eqopt.MasterWeights(SGD(1 / 64)), 4, 0.5)
    assert run(opt, jnp.bfloat16(0), [jnp.bfloat16(1)] * 64)[0] == -0.5


def test_restarting_does_not_repeat_the_random_bits():
    opt = eqopt.Lookahead(eqopt.StochasticRounding(SGD(1e-3)), 2, 1.0, True)
    w, _ = run(opt, ONES, [ONES] * 200)
    assert abs(mean(w) - 0.8) < 0.005 and w.astype("float32").std() < 0.05


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("edit", [0.5, 0.0])
def test_an_edit_outlives_what_a_careful_write_remembers(write, edit):
    opt = write(SGD(1e-3))
    _, state = run(opt, ONES, [ONES])
    assert (run(opt, edit * ONES, [0 * ONES], state)[0] == edit).all()


@pytest.mark.parametrize("opt", [eqopt.COCOB(), eqopt.ScheduleFree(SGD(0.1))])
def test_an_edit_moves_the_whole_run(opt):
    w, state = run(opt, f32(1), [f32(1)] * 2)
    plain, edited = (run(opt, w + shift, [f32(1)] * 3, state) for shift in (0, 5))
    assert_close(edited[0], plain[0] + 5)
    assert_close(
        eqopt.eval_params(opt, state, w + 5), eqopt.eval_params(opt, state, w) + 5
    )


@pytest.mark.parametrize("write", WRITES)
def test_flatten_may_not_hide_the_dtype(write):
    with pytest.raises(ValueError, match=rf"{write.__name__}\(Flatten"):
        eqopt.Flatten(write(SGD(1e-3))).init(ONES)


@pytest.mark.parametrize("write", WRITES)
def test_nor_does_an_optax_chain(write):
    tx = optax.chain(optax.clip(9.0), eqopt.to_optax(write(SGD(1e-3))))
    w, _, _ = eqopt.fit(
        lambda w, _: w.astype("float32").sum(), ONES, tx, [f32(0)] * 200, progress=False
    )
    assert abs(mean(w) - 0.8) < 0.005


def test_nor_may_optaxs_flatten():
    tx = optax.flatten(eqopt.to_optax(eqopt.Kahan(SGD(1e-3))))
    with pytest.raises(ValueError, match="hides the weights' dtypes"):
        eqopt.from_optax(tx).init([ONES])


@pytest.mark.parametrize("write", WRITES)
def test_eight_bit_weights_are_refused(write):
    with pytest.raises(ValueError, match="`w` is float8_e4m3fn"):
        write(SGD(0.01)).init({"w": jnp.ones(2, jnp.float8_e4m3fn)})


@pytest.mark.parametrize(
    "average", [eqopt.EMA, eqopt.Average, lambda o: eqopt.Lookahead(o, 2, 0.5)]
)
def test_an_ascent_is_not_averaged_in(average):
    with pytest.raises(ValueError, match=r"Put it inside: `SAM\("):
        average(eqopt.ApplyIfFinite(eqopt.SAM(SGD(0.0))))
    opt = eqopt.SAM(average(SGD(0.0)))
    w, state = run(opt, f32(0), [f32(1)] * 5)
    assert eqopt.eval_params(opt, state, w) == 0


def test_a_projection_comes_last():
    positive = eqopt.Project(optax.projections.projection_non_negative)
    for stages in (positive, SGD(1.0)), (Chain(SGD(1.0), positive), eqopt.Scale(2.0)):
        with pytest.raises(ValueError, match="Put Project last"):
            Chain(*stages)
    small = eqopt.Masked(eqopt.Project(lambda w: jnp.minimum(w, 0.5)), True)
    opt = Chain(SGD(1.0), positive, small)
    assert_close(run(opt, f32([1, 3]), [f32([2, 2])])[0], [0, 0.5])


def test_a_gradient_is_never_added_for_want_of_a_condition():
    opt = eqopt.ConditionallyTransform(SGD(0.1), lambda step: False)
    with pytest.raises(ValueError, match="raw gradient.*ConditionallyMask"):
        run(opt, f32(1), [f32(1)])
    assert "raw gradient" in str(eqopt.describe(opt, f32(1)))
