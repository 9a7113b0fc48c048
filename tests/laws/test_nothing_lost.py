"""The tools work through any wrapper, a user's own and the bridge included."""

import ast
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import eqopt
from eqopt import SGD, extend, select
from tests.helpers import assert_close, f32, mlp, run, run_optax
from tests.laws.wrappers import GIVING_STEPS, WRAPPERS


class Transparent(extend.AbstractWrapper):
    def wrap(self, grads, state, context):
        return context.run(grads), state


AROUND = {
    "to_optax": eqopt.to_optax,
    "chain": lambda opt: optax.chain(optax.clip(9.0), eqopt.to_optax(opt)),
    "masked": lambda opt: optax.masked(eqopt.to_optax(opt), {"w": True}),
    "flatten": lambda opt: optax.flatten(eqopt.to_optax(opt)),
    "own": lambda opt: eqopt.to_optax(Transparent(opt)),
}


@pytest.mark.parametrize("name", AROUND)
def test_the_tools_see_inside(name):
    tx = AROUND[name](eqopt.EMA(SGD(1.0), 0.9))
    w, state = run_optax(tx, {"w": f32(0)}, [{"w": f32(1)}] * 10)
    assert_close(eqopt.eval_params(tx, state, w), {"w": -6.3534}, 1e-4)
    assert_close(eqopt.metrics(tx, state), {"learning_rate": 1, "steps": 10})
    assert "EMA > SGD" in str(eqopt.describe(tx, w))


@pytest.mark.parametrize("name", WRAPPERS)
def test_through_the_bridge_and_back(name):
    opt = WRAPPERS[name][0](SGD(1.0))
    assert eqopt.from_optax(eqopt.to_optax(opt)) is opt


def test_replace_goes_through_the_bridge():
    tx = eqopt.replace(eqopt.to_optax(Transparent(SGD(1.0))), learning_rate=0.5)
    assert run_optax(tx, f32(0), [f32(1)])[0] == -0.5
    with pytest.raises(ValueError, match="inside Optax are out of reach"):
        eqopt.replace(AROUND["chain"](SGD(1.0)), learning_rate=0.5)


class Plain(eqopt.AbstractRule):
    learning_rate: eqopt.NonNegative
    weight_decay: eqopt.NonNegative = 0.0
    mask: object = None

    flattenable = True

    def init_leaf(self, param):
        return extend.CountState()

    def direction(self, grad, state, leaf):
        return grad, state


def is_matrix(params):
    return jax.tree.map(lambda w: w.ndim == 2, params)


def test_a_plain_mask_field_behaves_as_a_built_ins():
    opt = Plain(1.0, 0.5, is_matrix)
    with pytest.raises(ValueError, match="Plain or its mask"):
        eqopt.Flatten(opt)
    with pytest.raises(TypeError, match="select.path"):
        Plain(1.0, 0.5, "weight")
    assert jax.tree.leaves(opt) == [1.0, 0.5]


@pytest.mark.parametrize(
    "opt",
    [
        Plain(1.0, 0.5, is_matrix),
        eqopt.Prodigy(weight_decay=0.1, weight_decay_mask=select.matrices),
        eqopt.AdaBelief(0.1, weight_decay=0.1, weight_decay_mask=select.matrices),
        eqopt.Adafactor(weight_decay_rate=0.1, weight_decay_mask=select.matrices),
        eqopt.LARS(1.0, 0.1, select.matrices),
    ],
)
def test_describe_says_what_does_not_decay(opt):
    rows = [x for x in str(eqopt.describe(opt, mlp())).splitlines() if "layers" in x]
    assert ["no decay" in row for row in rows] == ["bias" in row for row in rows]


@pytest.mark.parametrize(
    "opt", [eqopt.DoG(0.5), eqopt.DoWG(0.5), eqopt.LBFGS(0.5, scale_init_precond=False)]
)
def test_a_learnt_rate_is_the_one_that_the_step_had(opt):
    w, state, _ = eqopt.make_step(lambda w: 3 * w**2, opt)(
        f32(0.125), opt.init(f32(0.125))
    )
    rate = eqopt.metrics(opt, state)["effective_learning_rate"]
    assert_close(w, 0.125 - rate * 0.75)


@pytest.mark.parametrize("cls", [eqopt.DAdaptAdamW, eqopt.Prodigy])
def test_a_learnt_distance_is_in_the_rate(cls):
    _, state = run(opt := cls(0.5), f32(0), [f32(1)] * 9)
    assert state.estim_lr > 1e-6
    assert eqopt.metrics(opt, state)["effective_learning_rate"] == state.estim_lr / 2


@pytest.mark.parametrize("name", sorted(WRAPPERS.keys() - GIVING_STEPS))
def test_the_lack_of_a_step_is_known_when_built(name):
    with pytest.raises(ValueError, match="Cautious cannot go around"):
        eqopt.Cautious(WRAPPERS[name][0](SGD(1.0)))


def test_a_rejected_gradient_is_counted():
    def skip(*args):
        return eqopt.skip_large_updates(*args, max_squared_norm=4.0)

    opt = eqopt.MultiSteps(SGD(1.0), 2, should_skip_update_fn=skip)
    _, state = run(opt, f32(0), f32([9, 1, 9, jnp.inf]))
    found = eqx.filter_jit(eqopt.metrics)(opt, state)
    assert (found["skipped"], found["skipped_in_a_row"]) == (3, 2)
    assert state.skip_state["norm_squared"] == jnp.inf


def test_the_tools_import_no_algorithm():
    for path in Path(eqopt.__file__).with_name("_inspect").glob("*.py"):
        imports = (
            x
            for x in ast.walk(ast.parse(path.read_text()))
            if type(x) is ast.ImportFrom
        )
        folders = {(x.module or "").partition(".")[0] for x in imports}
        assert not folders & {
            "_optimizers",
            "_transforms",
            "_wrappers",
            "_combinators",
        }, path
