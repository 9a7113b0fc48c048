import jax.numpy as jnp
import pytest

import eqopt
from eqopt import select
from tests.helpers import arrays, assert_close, f32, mlp, random_like, run


def test_it_equals_the_plain_optimizer_on_a_module():
    model = mlp()
    grads = [random_like(model, seed) for seed in range(3)]
    opt = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.AdamW(0.1))
    new, state = run(eqopt.Flatten(opt), model, grads)
    assert_close(arrays(new), arrays(run(opt, model, grads)[0]))
    assert state[1].mu.shape == (13,)


def test_mixed_dtypes_come_back():
    w = [jnp.ones(2, jnp.bfloat16), jnp.ones(1, jnp.float16), f32(1)]
    new, _ = run(eqopt.Flatten(eqopt.SGD(0.5)), w, [w])
    assert [x.dtype for x in new] == [x.dtype for x in w]
    assert_close(new, [x / 2 for x in w], 0)


def test_a_missing_gradient_is_an_error():
    w = {"a": f32(1), "b": f32(1)}
    with pytest.raises(ValueError, match="`b` has None"):
        run(eqopt.Flatten(eqopt.SGD(0.5)), w, [{**w, "b": None}])


@pytest.mark.parametrize(
    "inner",
    [
        eqopt.AdamW(0.1, mask=select.matrices),
        eqopt.MultiSteps(eqopt.Freeze(eqopt.SGD(0.1), select.matrices), 2),
        eqopt.Graft(eqopt.Adam(0.1), eqopt.SGD(0.1)),
        eqopt.Muon(0.1),
    ],
)
def test_it_refuses_what_needs_the_leaves(inner):
    with pytest.raises(ValueError, match="Flatten hides the leaves"):
        eqopt.Flatten(inner)
