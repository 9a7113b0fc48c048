import jax
import optax
import pytest

import eqopt
from eqopt import SGD, select
from tests.helpers import arrays, assert_close, f32, mlp, run

W = {"a": f32([[1] * 2] * 2), "b": [f32(1), f32(1)]}


def test_the_first_match_wins_and_none_freezes():
    opt = eqopt.Route(
        (select.path("b.0"), None),
        (select.path("b"), SGD(0.5)),
        default=optax.sgd(0.25),
    )
    new, state = run(opt, W, [W])
    assert_close(new, {"a": f32([[0.75] * 2] * 2), "b": [1, 0.5]})
    assert state.inner_states[0] is None


def test_a_route_needs_no_default_if_its_selectors_cover_the_model():
    opt = eqopt.Route((select.matrices, SGD(0.5)), ({"a": False, "b": True}, SGD(1.0)))
    assert_close(run(opt, W, [W])[0], {"a": f32([[0.5] * 2] * 2), "b": [0, 0]})


@pytest.mark.parametrize(("fast", "slow"), [("x", "y"), (1, 0), (True, False)])
def test_labels_as_a_prefix_tree(fast, slow):
    opt = eqopt.Partition({fast: SGD(0.5), slow: None}, {"a": fast, "b": slow})
    new, state = run(opt, W, [W])
    assert_close(new, {"a": f32([[0.5] * 2] * 2), "b": [1, 1]})
    assert state.inner_states[fast].count == 1


def test_labels_as_a_module():
    model = mlp()
    labels = jax.tree.map(lambda x: "w" if getattr(x, "ndim", 0) == 2 else "b", model)
    opt = eqopt.Partition({"w": SGD(1.0), "b": SGD(0.0)}, labels)
    new, _ = run(opt, model, [arrays(model)])
    assert not new.layers[0].weight.any()
    assert_close(new.layers[0].bias, model.layers[0].bias, 0)
