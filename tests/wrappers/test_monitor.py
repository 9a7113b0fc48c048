import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import SGD, Monitor
from tests.helpers import assert_close, f32, random_like


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_each_layer_of_a_stack_has_its_norms(dtype):
    def layer(key):
        return eqx.nn.Linear(4, 2, dtype=dtype, key=key)

    keys = jax.random.split(jax.random.key(0), 3)
    model = {"blocks": eqx.filter_vmap(layer)(keys), "head": layer(keys[0])}
    inner = eqopt.Freeze(eqopt.Adam(0.1), eqopt.select.path("head.bias"))
    opt, grads = Monitor(inner), random_like(model, 0)
    new, state = opt.step(grads, model, opt.init(model))
    assert eqx.tree_equal(new, inner.step(grads, model, inner.init(model))[0])

    found = eqopt.metrics(opt, state)
    g, w, after = (
        np.asarray(x["blocks"].weight).astype(float) for x in (grads, model, new)
    )
    for name, x in ("grad", g), ("weight", w), ("update", after - w):
        expected = np.linalg.norm(x, axis=(1, 2))
        assert_close(found[f"monitor/{name}_norm/blocks.weight"], expected)
    assert found["monitor/grad_norm/blocks.bias"].shape == (3,)
    assert found["monitor/grad_norm/head.weight"].shape == ()
    assert "monitor/grad_norm/head.bias" not in found


def test_fit_logs_norms_that_are_renewed_now_and_then(capsys):
    opt, grads = Monitor(SGD(0.0), 3), [1e30, 2, 3, 4, 5, 1e-30]
    history = eqopt.fit(jnp.multiply, f32(0), opt, map(f32, grads))[2]
    assert (
        history["monitor/grad_norm"].tolist()
        == f32([1e30, 1e30, 3, 3, 3, 1e-30]).tolist()
    )
    assert "monitor" not in capsys.readouterr().out


def test_it_refuses_to_see_scaled_gradients():
    with pytest.raises(ValueError, match="Put LossScale around"):
        Monitor(eqopt.LossScale(SGD(0.1)))
