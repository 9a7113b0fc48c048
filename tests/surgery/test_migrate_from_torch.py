"""The numbers are PyTorch 2.13's, after 3 and 5 steps on a sum of squares.

The run starts at `a = [1, -2]` and `b = [3]`, and `b` has no gradient at first.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from tests.helpers import assert_close, f32

ADAMW = [
    dict(
        step=3.0, exp_avg=[0.4785144, -1.0146818], exp_avg_sq=[0.009600655, 0.04250173]
    ),
    dict(step=2.0, exp_avg=[1.1140001], exp_avg_sq=[0.068911605]),
]
SGD = [dict(momentum_buffer=[3.98, -7.96]), dict(momentum_buffer=[10.2])]


def state_dict(entries, **group):
    entries = [{k: np.array(x) for k, x in entry.items()} for entry in entries]
    groups = [{"params": list(range(len(entries))), "lr": 0.1, **group}]
    return {"state": dict(enumerate(entries)), "param_groups": groups}


@pytest.mark.parametrize(
    ("opt", "saved", "names", "before", "after"),
    [
        (
            eqopt.ApplyIfFinite(eqopt.AdamW(0.1, weight_decay=0.1)),
            state_dict(ADAMW),
            ["a", "b"],
            [0.6751013, -1.6443686, 2.7414403],
            [0.4699527, -1.4155664, 2.4889877],
        ),
        (
            eqopt.SGD(0.1, 0.9),
            state_dict(SGD, param_names=["net.a", "net.b"]),
            lambda name: name.removeprefix("net."),
            [0.062, -0.124, 1.38],
            [-0.58042, 1.16084, -0.9258],
        ),
    ],
)
def test_a_run_goes_on_as_in_pytorch(opt, saved, names, before, after):
    def loss(w):
        return jnp.sum(w["a"] ** 2) + jnp.sum(w["b"] ** 2)

    w = {"a": f32(before[:2]), "b": f32(before[2:])}
    state = eqopt.migrate(saved, opt.init(w), names=names)
    w, _, _ = eqopt.run(loss, w, opt, steps=2, state=state)
    assert_close(jnp.concatenate([w["a"], w["b"]]), after)


def test_layers_are_stacked_and_a_convolutions_bias_gets_its_axes():
    keys = jax.random.split(jax.random.key(0))
    model = eqx.filter_vmap(lambda key: eqx.nn.Conv1d(1, 2, 1, key=key))(keys)
    saved = state_dict([dict(momentum_buffer=x) for x in ([1, 2], [9], [3, 4])])
    names = {0: "bias", 1: None, 2: "bias"}
    state = eqopt.migrate(saved, eqopt.SGD(0.1, 0.9).init(model), names=names)
    assert state.trace.bias.tolist() == [[[1], [2]], [[3], [4]]]
    assert not state.trace.weight.any()


@pytest.mark.parametrize(
    ("entries", "names", "message"),
    [
        (ADAMW, None, "path of PyTorch's parameter 0"),
        (ADAMW, {0: "weight"}, "parameter 1"),
        (ADAMW, ["weight"], "1 paths, but `state` 2"),
        (ADAMW, ["wieght", "bias"], "Is it `weight`"),
        (ADAMW, ["bias", "weight"], r"`bias` has shape \(1,\)"),
        ([ADAMW[0] | {"max_exp_avg_sq": 0}], ["weight"], "amsgrad"),
    ],
)
def test_what_does_not_fit_is_refused(entries, names, message):
    like = eqopt.Adam(0.1).init({"weight": jnp.ones(2), "bias": jnp.ones(1)})
    with pytest.raises(ValueError, match=message):
        eqopt.migrate(state_dict(entries), like, names=names)
