from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import nnls

import eqopt
from eqopt import SGD, Chain, ConFIG
from tests.helpers import assert_close

with np.load(Path(__file__).parents[1] / "references/torchjd.npz") as file:
    RECORD = dict(file)
CASES = [key.removeprefix("inputs/") for key in RECORD if key.startswith("inputs/")]


def combined(opt, jacobian, key=None):
    """With the columns split between two leaves."""
    grads = [jacobian[:, :2], jacobian[:, 2:].reshape(len(jacobian), 2, -1)]
    w = [jnp.zeros(g.shape[1:], g.dtype) for g in grads]
    a, b = opt.update(grads, opt.init(w, key=key), w)[0]
    return np.concatenate([a, np.ravel(b)])


@pytest.mark.parametrize("name", ["PCGrad", "ConFIG", "UPGrad"])
def test_a_combiner_gives_what_torchjd_gave(name, x64, monkeypatch):
    monkeypatch.setattr(jax.random, "permutation", lambda key, n: jnp.arange(n))
    # At these two scales TorchJD's UPGrad raises a loss. The next test has them.
    for case in set(CASES) - ({"scaled", "small"} if name == "UPGrad" else set()):
        found = combined(getattr(eqopt, name)(), RECORD[f"inputs/{case}"])
        np.testing.assert_allclose(found, RECORD[f"{name}/{case}"], 1e-9, err_msg=case)


@pytest.mark.parametrize("case", ["scaled", "small"])
def test_upgrad_is_the_mean_of_the_projections(case, x64):
    jacobian = RECORD[f"inputs/{case}"]
    mean = np.mean([g + nnls(jacobian.T, -g)[0] @ jacobian for g in jacobian], 0)
    error = combined(eqopt.UPGrad(), jacobian) - mean
    # A gradient below 1% of the rest, the root of `reg_eps`, is projected only roughly.
    assert np.linalg.norm(error) < 1e-2 * np.linalg.norm(mean)


def test_pcgrad_draws_its_orders_from_the_key():
    jacobian, keys = np.float32(RECORD["inputs/many"]), map(jax.random.key, (0, 0, 1))
    a, b, c = (combined(eqopt.PCGrad(), jacobian, key) for key in keys)
    assert np.array_equal(a, b) and not np.allclose(a, c)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_the_gradients_does_not_matter(scale):
    found = combined(ConFIG(), np.float32(scale * RECORD["inputs/three"]))
    assert_close(found / scale, RECORD["ConFIG/three"], 1e-4)


def losses(model, x):
    values = jnp.stack([x.mean() * model["w"][0], 9 * model["w"][1] * model["frozen"]])
    return values, x.max()


def start():
    return {"w": jnp.ones(2), "frozen": jnp.ones(())}


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_step_takes_a_vector_of_losses_through_wrappers(microbatches):
    opt = eqopt.LossScale(Chain(ConFIG(), SGD(1.0)))
    opt = eqopt.Freeze(opt, eqopt.select.path("frozen"))
    step = eqopt.make_step(losses, opt, has_aux=True, microbatches=microbatches)
    model, _, (values, aux) = step(start(), opt.init(start()), jnp.array([2.0, 4.0]))
    assert_close(model, {"w": jnp.full(2, 1 - 6), "frozen": jnp.ones(())})
    assert_close(values, [3, 9])
    assert aux == (4 if microbatches == 1 else 3)


def test_the_loops_log_each_loss_and_the_stages_see_their_sum():
    opt = Chain(ConFIG(), eqopt.PolyakSGD(10.0))
    for loop in eqopt.run, eqopt.fit:
        w, _, history = loop(lambda w: w, jnp.array([1.0, 3.0]), opt, steps=1)
        assert_close(w, [-1, 1])
        assert (history["loss"].tolist(), history["losses"].tolist()) == ([4], [[1, 3]])


@pytest.mark.parametrize(
    ("loss", "build", "words"),
    [
        (jnp.sum, lambda: Chain(ConFIG(), SGD(1.0)), "returns a vector"),
        (list, lambda: Chain(ConFIG(), SGD(1.0)), "jnp.stack"),
        (jnp.sin, lambda: SGD(1.0), "scalar.*ConFIG"),
        (jnp.sin, lambda: Chain(ConFIG(), eqopt.IVON(0.1, 9)), "gradient of its own"),
        (jnp.sin, lambda: Chain(ConFIG(), ConFIG(), SGD(1.0)), "first stage"),
        (
            jnp.sin,
            lambda: eqopt.MultiSteps(Chain(ConFIG(), SGD(1.0)), 2),
            "Put .* outside",
        ),
        (
            jnp.sin,
            lambda: Chain(eqopt.Trace(0.9), ConFIG(), SGD(1.0)),
            "Put .* outside",
        ),
        (jnp.sin, lambda: eqopt.Cautious(Chain(ConFIG(), SGD(1.0))), "Put .* outside"),
        (jnp.sin, lambda: eqopt.SAM(Chain(ConFIG(), SGD(1.0))), "Put .* outside"),
    ],
)
def test_what_cannot_be_right_is_refused(loss, build, words):
    with pytest.raises((TypeError, ValueError), match=words):
        eqopt.run(loss, jnp.ones(2), build(), steps=1)
