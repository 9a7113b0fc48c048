"""Likely mistakes, and the words that tell the user what to change."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import eqopt
from eqopt import SGD, Adam, select
from tests.helpers import arrays, f32, mlp, run

MODEL, OPT = mlp(), Adam(0.1)
GRADS, STATE = arrays(MODEL), OPT.init(MODEL)
W = {"a": f32([1, 2, 3]), "b": f32(1)}


def step(opt, w=W, g=W):
    return run(opt, w, [g])


def with_dropout():
    w = {"x": f32(1), "drop": eqx.nn.Dropout(0.1)}
    return jax.jit(lambda w, state: OPT.step(arrays(w), w, state))(w, OPT.init(w))


MISTAKES = {
    r"swapped. `step` takes \(grads, params, state\)": lambda: OPT.step(
        GRADS, STATE, MODEL
    ),
    r"swapped. `update` takes \(grads, state, params\)": lambda: OPT.update(
        GRADS, MODEL, STATE
    ),
    "`params` and `state` are swapped": lambda: (
        opt := eqopt.from_optax(optax.adam(0.1))
    ).step(GRADS, opt.init(MODEL), MODEL),
    "`grads` is an optimizer state": lambda: OPT.step(STATE, MODEL, GRADS),
    "looks like the model": lambda: OPT.step(MODEL, GRADS, STATE),
    r"looks like `\(loss, grads\)`": lambda: OPT.step((f32(1), GRADS), MODEL, STATE),
    r"looks like `\(grads, aux\)`": lambda: OPT.step((GRADS, {}), MODEL, STATE),
    "`grads` does not match `params`": lambda: OPT.step(jnp.ones(2), MODEL, STATE),
    r"`a` the gradient has shape \(3, 1\) and the weight has shape \(3,\)": lambda: (
        step(OPT, g={**W, "a": jnp.ones((3, 1))})
    ),
    "nothing for `b`": lambda: step(OPT, g={"a": W["a"]}),
    "leaf at `c`": lambda: step(OPT, g={**W, "c": f32(1)}),
    "`b` the gradient is complex": lambda: step(OPT, g={**W, "b": jnp.array(1j)}),
    "`b` has a gradient, but is a Python number": lambda: step(OPT, w={**W, "b": 1.0}),
    "has TraceState, where AdamState": lambda: OPT.step(
        GRADS, MODEL, SGD(0.1).init(MODEL)
    ),
    r"`mu.a` it has an array of shape \(2,\)": lambda: OPT.step(
        W, W, OPT.init({**W, "a": jnp.ones(2)})
    ),
    "`state` does not belong": lambda: SGD(0.1, 0.9).update(W, SGD(0.1).init(W)),
    "`step` needs `params`": lambda: OPT.step(GRADS, None, STATE),
    "use `eqx.filter_jit`": with_dropout,
    "got Adam itself. Pass an instance": lambda: eqopt.MultiSteps(Adam, 2),
    "got adam itself": lambda: eqopt.Chain(optax.adam),
    "stages one by one": lambda: eqopt.Chain([OPT, OPT]),
    "first argument is its `inner`": lambda: eqopt.Freeze(select.matrices, OPT),
    "is the class MLP": lambda: OPT.init(eqx.nn.MLP),
    "filter_eval_shape": lambda: OPT.init(jax.ShapeDtypeStruct((2,), jnp.float32)),
    "`key` must be a JAX key": lambda: OPT.init(W, key=0),
    "`learning_rate` must be a number": lambda: Adam("1e-3"),
    "`learning_rate` is the class Cosine": lambda: Adam(eqopt.schedules.Cosine),
    "`learning_rate` must be at least 0": lambda: Adam(-0.1),
    r"`b1` must be in \[0, 1\)": lambda: Adam(0.1, b1=1.5),
    "`b1` must be a number": lambda: Adam(0.1, (0.9, 0.999)),
    "`nesterov` must be bool": lambda: SGD(0.1, 0.9, "yes"),
    "unexpected keyword argument 'lr'": lambda: Adam(lr=0.1),
    "`learning_rate` must return a scalar": lambda: step(Adam(lambda t: jnp.ones(2))),
    "`every_k_schedule` must be greater than 0": lambda: eqopt.MultiSteps(OPT, 0),
    "`every_k_schedule` must be a whole number": lambda: eqopt.MultiSteps(OPT, 2.5),
    "Did you mean 'layers'": lambda: eqopt.Freeze(OPT, select.path("layer")).init(
        MODEL
    ),
    r"Did you mean '\*.bias'": lambda: eqopt.Freeze(OPT, ~select.path("bias")).init(
        MODEL
    ),
    r"select.path\('b'\)": lambda: eqopt.Freeze(OPT, "b"),
    r"select.type\(Linear\)": lambda: eqopt.Freeze(OPT, eqx.nn.Linear),
    "Join selectors with": lambda: select.matrices and select.path("a"),
    "raw gradient to `b`.*use `Freeze`": lambda: step(
        eqopt.Masked(OPT, select.path("a"))
    ),
    "No selector of the Route picks `b`": lambda: step(
        eqopt.Route((select.path("a"), OPT))
    ),
    r"pairs `\(selector, optimizer\)`": lambda: eqopt.Route((OPT, select.matrices)),
    "`b` has the label 'y'": lambda: step(
        eqopt.Partition({"x": OPT}, {"a": "x", "b": "y"})
    ),
    "take their mean": lambda: eqopt.make_step(lambda w: w, OPT)(
        jnp.ones(2), OPT.init(jnp.ones(2))
    ),
    "has_aux=True": lambda: eqopt.make_step(lambda w: (w, 1), OPT)(
        f32(1), OPT.init(f32(1))
    ),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_the_message_is_short_and_says_what_to_change(words):
    with pytest.raises((TypeError, ValueError), match=words) as caught:
        MISTAKES[words]()
    assert len(str(caught.value)) < 420
