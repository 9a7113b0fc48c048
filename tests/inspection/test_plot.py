"""What `plot` and `Sweep.plot` draw. Each figure is rendered, which parses its text."""

import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot

import eqopt

ODD = r"_cost $\nope{$ <b>"


@pytest.fixture(autouse=True)
def _closing():
    yield
    pyplot.close("all")


def rendered(figure):
    figure.savefig(io.BytesIO(), dpi=40)
    return {axes.get_title() or axes.get_xlabel(): axes for axes in figure.axes}


def test_all_that_fit_records():
    def loss(w, x):
        return x * jnp.sum(w[ODD] ** 2) + w["b"] ** 2

    def validate(w):
        return {"loss": loss(w, 1.0), ODD: 0.5, "note": "text"}

    inner = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.SGD(0.1))
    *_, history = eqopt.fit(
        loss,
        {ODD: jnp.ones(2), "b": jnp.ones(())},
        eqopt.ApplyIfFinite(eqopt.Monitor(inner)),
        np.array([1, 1, np.nan, 1], "float32"),
        validate=validate,
        validate_every=2,
        progress=False,
    )
    found, odd = rendered(eqopt.plot(history)), ODD.replace("$", r"\$")
    raw, _, checks, lost = found["loss"].lines
    np.testing.assert_array_equal(raw.get_ydata(), history["loss"])
    assert checks.get_xdata().tolist() == [2, 4] and lost.get_xdata().tolist() == [3]
    assert found[f"validation {odd}"].lines[0].get_ydata().tolist() == [0.5, 0.5]
    assert found["skipped steps, in all"].lines[0].get_ydata().tolist() == [0, 0, 1, 1]
    assert {"learning rate", "gradient norm", "update norm by layer"} < found.keys()
    layers = found["weight norm by layer"]
    assert [x.get_text() for x in layers.get_yticklabels()] == [odd, "b"]
    assert np.allclose(layers.images[0].get_array()[:, 0], [2**0.5, 1])


def test_a_run_that_ends_early_in_bfloat16():
    *_, history = eqopt.run(
        jnp.square,
        jnp.ones((), jnp.bfloat16),
        eqopt.SGD(0.25),
        steps=9,
        until=lambda logs: logs["loss"] < 0.1,
    )
    found = rendered(eqopt.plot(history))
    assert list(found) == ["loss", "learning rate", "gradient norm"]
    assert found["loss"].lines[0].get_ydata().tolist() == [1, 0.25, 0.0625]
    with pytest.raises(ValueError, match="several runs"):
        eqopt.plot(jax.tree.map(lambda x: x[None], history))


@pytest.mark.parametrize(
    ("loss", "scale"),
    [
        ([1.0], "linear"),
        ([9, 0.1, 0], "log"),
        ([9, -9], "linear"),
        ([np.nan], "linear"),
    ],
)
def test_the_scale_suits_the_loss(loss, scale):
    assert rendered(eqopt.plot({"loss": loss}))["loss"].get_yscale() == scale


def test_a_sweep():
    rates = [1e-3, 1e-2, 0.1, 1.0, 10.0, 1e30]
    found = eqopt.sweep(
        lambda w: w**2 / 2,
        jnp.ones(()),
        lambda rate, **_: eqopt.SGD(rate),
        grid={"rate": rates, ODD: [ODD, None]},
        steps=5,
        progress=False,
    )
    drawn = rendered(found.plot())
    _, lowest, best, lost = drawn["rate"].lines
    assert drawn["rate"].get_xscale() == "log"
    np.testing.assert_array_equal(lowest.get_ydata(), found.scores[:, 0])
    assert (best.get_xdata(), lost.get_xdata()) == (1.0, 1e30)
    assert "1 (best)" in [x.get_text() for x in drawn["step"].get_legend().get_texts()]


def test_refusals(monkeypatch):
    with pytest.raises(ValueError, match="third result of `fit`"):
        eqopt.plot({"accuracy": [1.0]})
    with pytest.raises(ValueError, match="no steps"):
        eqopt.plot({"loss": []})
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"eqopt\[plot\]"):
        eqopt.plot({"loss": [1.0]})
