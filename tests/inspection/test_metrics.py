import equinox as eqx
import jax.numpy as jnp
import optax
import pytest

import eqopt
from eqopt import select
from tests.catalog import OPTIMIZERS
from tests.helpers import assert_close, f32, mlp, run

W = {"a": f32([[3]]), "b": f32(4)}


def test_through_wrappers_and_groups_inside_jit():
    schedule = optax.linear_schedule(1.0, 0.0, 4)
    opt = eqopt.Route((select.path("a"), eqopt.Adam(schedule)), default=eqopt.SGD(0.1))
    opt = eqopt.MultiSteps(eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), opt), 2)
    opt = eqopt.Freeze(eqopt.ApplyIfFinite(opt), False)
    _, state = run(opt, W, [W] * 5 + [{**W, "b": f32(jnp.nan)}])
    expected = {
        "learning_rate/0": 0.75,
        "learning_rate/default": 0.1,
        "grad_norm": 5,
        "steps": 2,
        "skipped": 1,
        "skipped_in_a_row": 1,
    }
    assert_close(eqx.filter_jit(eqopt.metrics)(opt, state), expected)


def test_repeated_keys_are_numbered():
    clip = eqopt.ClipByGlobalNorm
    opt = eqopt.LossScale(eqopt.Chain(clip(2.0), clip(1.0), clip(1.0)), init_scale=1.0)
    found = eqopt.metrics(opt, run(opt, W, [W])[1])
    keys = "grad_norm", "grad_norm_2", "grad_norm_3", "loss_scale"
    assert_close([found[key] for key in keys], [5, 2, 1, 1])


def test_every_optimizer_reports_scalars():
    for name, opt in OPTIMIZERS.items():
        found = eqx.filter_eval_shape(lambda o=opt: eqopt.metrics(o, o.init(mlp())))
        assert all(x.shape == () for x in found.values()), name
        assert "steps" in found or name == "from_optax", name


def test_another_optimizers_state_is_an_error():
    with pytest.raises(ValueError, match="does not belong"):
        eqopt.metrics(eqopt.ApplyIfFinite(eqopt.SGD(0.1)), eqopt.SGD(0.1).init(W))
