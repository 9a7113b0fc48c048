import jax
import jax.numpy as jnp
import pytest

import eqopt
from eqopt import SGD, replace, select
from tests.helpers import assert_close, f32, run


def test_the_old_state_goes_on():
    opt = eqopt.ApplyIfFinite(eqopt.Chain(eqopt.ClipByGlobalNorm(9.0), SGD(1.0, 0.5)))
    w, state = run(opt, f32(0), [f32(1)])
    for rate in 0.1, jnp.array(0.1), lambda count: 0.1 * count:
        new = replace(opt, learning_rate=rate)
        assert_close(run(new, w, [f32(1)], state)[0], -1.15)
    assert opt.inner.stages[1].learning_rate == 1.0


def test_equal_values_change_together():
    def route(rate):
        return eqopt.Route((select.matrices, SGD(rate)), default=eqopt.Adam(rate))

    assert replace(route(0.1), learning_rate=0.2) == route(0.2)


def test_a_schedules_number():
    opt = replace(SGD(eqopt.schedules.WarmupCosine(1.0, 2, 9)), peak=3.0)
    assert opt.learning_rate(2) == 3


def test_a_traced_value():
    def final(rate):
        return run(replace(SGD(1.0), learning_rate=rate), f32(0), [f32(2)])[0]

    assert jax.grad(final)(0.1) == -2


@pytest.mark.parametrize(
    ("opt", "changes", "words"),
    [
        (eqopt.Chain(SGD(0.1), SGD(0.2)), dict(learning_rate=1.0), "eqx.tree_at"),
        (SGD(0.1), dict(momentum=0.9), "keeps in its state"),
        (SGD(0.1, 0.9), dict(momentum=None), "keeps in its state"),
        (SGD(0.1), dict(nesterov=True), "not a numeric hyperparameter"),
        (SGD(0.1), dict(learning_rat=1.0), "There is: learning_rate"),
        (SGD(0.1), dict(learning_rate=-1.0), "at least 0"),
    ],
)
def test_refusals(opt, changes, words):
    with pytest.raises(ValueError, match=words):
        replace(opt, **changes)
