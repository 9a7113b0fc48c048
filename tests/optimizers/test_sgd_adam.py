import optax
import pytest

import eqopt
from eqopt import Chain
from tests.helpers import assert_close, needs, problem, run, run_optax

ADAM = dict(b1=0.5, b2=0.7, eps=1e-3, eps_root=1e-2, nesterov=True)
MASK = {"w": True, "b": False}


def rate(count):
    return 0.5 ** count.astype(float)


@pytest.mark.parametrize(
    ("name", "twin", "arguments"),
    [
        ("SGD", "sgd", dict(learning_rate=0.1)),
        ("SGD", "sgd", dict(learning_rate=rate, momentum=0.8, nesterov=True)),
        ("Adam", "adam", dict(learning_rate=0.1)),
        ("Adam", "adam", dict(learning_rate=0.1, b1=0.0)),
        ("AdamW", "adamw", dict(learning_rate=0.1)),
        pytest.param(
            "AdamW",
            "adamw",
            dict(learning_rate=rate, weight_decay=rate, mask=MASK, **ADAM),
            marks=needs(optax, "0.2.9", "a schedule of decay never advances"),
        ),
        ("ScaleByAdam", "scale_by_adam", ADAM),
        ("Trace", "trace", dict(decay=0.8)),
        ("Scale", "scale", dict(step_size=-2.0)),
        ("ScaleBySchedule", "scale_by_schedule", dict(step_size_fn=rate)),
        ("ScaleByLearningRate", "scale_by_learning_rate", dict()),
        ("ScaleByLearningRate", "scale_by_learning_rate", dict(learning_rate=rate)),
        (
            "ScaleByLearningRate",
            "scale_by_learning_rate",
            dict(learning_rate=0.1, flip_sign=False),
        ),
        ("AddDecayedWeights", "add_decayed_weights", dict(weight_decay=0.1, mask=MASK)),
        ("ClipByGlobalNorm", "clip_by_global_norm", dict(max_norm=3.7)),
    ],
)
def test_matches_optax(name, twin, arguments, x64):
    w, grads = problem()
    expected, _ = run_optax(getattr(optax, twin)(**arguments), w, grads)
    assert_close(run(getattr(eqopt, name)(**arguments), w, grads)[0], expected, 1e-10)


def test_complex_adam_matches_optax(x64):
    w, grads = problem()
    w, *grads = (
        {k: x.astype(complex) * (1 + 0.3j * i) for k, x in t.items()}
        for i, t in enumerate([w, *grads])
    )
    expected, _ = run_optax(optax.adamw(0.1), w, grads)
    assert_close(run(Chain(eqopt.AdamW(0.1)), w, grads)[0], expected, 1e-10)
