"""Runs that come from Optax or PyTorch go on with the same step, or are refused."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import eqopt
from eqopt import migrate
from tests.helpers import assert_close, f32, problem, run, run_optax, sampled
from tests.optimizers.test_twins import TWINS, required

# Optax's states of these two have no count, and so cannot be carried over.
LOST = {"OptimisticAdam", "OptimisticGradientDescent", "ScaleByOptimisticGradient"}
STATELESS = ("Sign", "SignSGD", "Fromage", "Norm", "BlockRms", "Ratio")
FACTORED = dict(learning_rate=0.1, momentum=0.5, min_dim_size_to_factor=2)
PAIRS = {
    name: (twin(**required(name)), getattr(eqopt, name)(**required(name)))
    for name, (twin, *_) in TWINS.items()
    if name not in LOST and not name.endswith(STATELESS)
} | {
    "centred": (
        optax.rmsprop(0.1, centered=True, momentum=0.5),
        eqopt.RMSProp(0.1, centered=True, momentum=0.5),
    ),
    "factored": (optax.adafactor(**FACTORED), eqopt.Adafactor(**FACTORED)),
    "Prodigy": (contrib.prodigy(estim_lr0=0.01), eqopt.Prodigy(estim_lr0=0.01)),
    "D-Adapt": (
        contrib.dadapt_adamw(estim_lr0=0.01),
        eqopt.DAdaptAdamW(estim_lr0=0.01),
    ),
}
ALWAYS = ["Adagrad", "RMSProp", "centred", "MADGRAD"]
OTHERS = sampled([(name,) for name in PAIRS if name not in ALWAYS], 3)


@pytest.mark.parametrize(("name",), [*zip(ALWAYS), *OTHERS])
def test_a_run_of_optax_goes_on_in_its_twin(name):
    tx, opt = optax.MultiSteps(PAIRS[name][0], 2), eqopt.MultiSteps(PAIRS[name][1], 2)
    start, grads = problem(10)
    w, state = run_optax(tx, start, grads[:5])
    w, _ = run(opt, w, grads[5:], migrate(state, opt.init(w)))
    assert_close(w, run_optax(tx, start, grads)[0], 1e-5)


def test_moments_that_are_dropped_inside_a_wrapper_are_reported():
    w, _ = problem(0)
    state = optax.MultiSteps(optax.adagrad(0.1), 2).init(w)
    with pytest.warns(UserWarning, match="afresh in AdamState"):
        migrate(state, eqopt.MultiSteps(eqopt.Adam(0.1), 2).init(w))


def torch_state(entries, **group):
    groups = [{"params": list(range(len(entries))), **group}]
    return {"state": {i: x for i, x in enumerate(entries) if x}, "param_groups": groups}


def adam_after(steps):
    """PyTorch's entry after so many gradients of 1."""
    mu, nu = (np.full((2, 2), 1 - beta**steps) for beta in (0.9, 0.999))
    return {"step": steps, "exp_avg": mu, "exp_avg_sq": nu} if steps else {}


@pytest.mark.parametrize("ages", [(5000, 3), (0, 7, 5000)])
def test_stacked_layers_keep_their_ages_from_pytorch(ages):
    opt, w = eqopt.Adam(1.0), {"w": jnp.zeros((len(ages), 2, 2))}
    saved = torch_state([*map(adam_after, ages)])
    state = migrate(saved, opt.init(w), names=["w"] * len(ages))
    w, _ = run(opt, w, [{"w": w["w"] + 1}] * 3, state)
    assert_close(w["w"], np.full((len(ages), 2, 2), -3), 1e-4)


@pytest.mark.parametrize(
    ("group", "message"), [({"dampening": 0.9}, "dampening"), ({"ns_steps": 5}, "Muon")]
)
def test_another_kind_of_momentum_from_pytorch_is_refused(group, message):
    saved = torch_state([{"momentum_buffer": np.ones(2)}], **group)
    with pytest.raises(ValueError, match=message):
        migrate(saved, eqopt.SGD(0.1, 0.9).init({"w": jnp.ones(2)}), names=["w"])


@pytest.mark.parametrize("inner", [optax.sgd(1.0), eqopt.SGD(1.0)])
def test_compat_multi_steps_refuses_a_weight(inner):
    tx = eqopt.compat.MultiSteps(inner, 2)
    with pytest.raises(ValueError, match=r"Use `eqopt\.MultiSteps`"):
        tx.update(f32(1), tx.init(f32(0)), weight=30.0)
