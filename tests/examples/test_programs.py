"""The examples, at a small size, and under jaxtyping's import hook."""

import equinox as eqx
import jax
import numpy as np
import pytest
from jaxtyping import TypeCheckError

import finetune
import first_steps
import gpt
import hypergradient
import mup
import own_optimizer
import pinn
import sharded
import sweep
import train_gpt

TINY = ["--width=16", "--depth=1"]


def test_the_examples_types_are_checked():
    with pytest.raises(TypeCheckError):
        hypergradient.loss(jax.numpy.ones(3))


def test_first_steps():
    assert first_steps.main() < 0.01


def test_finetune():
    pretrained, tuned, history = finetune.main(steps=100)
    assert eqx.tree_equal(tuned.layers[:2], pretrained.layers[:2])
    assert not eqx.tree_equal(tuned.layers[2], pretrained.layers[2])
    assert history["loss"][-1] < history["loss"][0] / 4


def test_sweep(tmp_path):
    found = sweep.main(steps=100, plot=tmp_path / "sweep.png")
    assert 0 < np.argmin(found.scores) < 15
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_mup(tmp_path):
    results = mup.main(widths=(32, 256), steps=60, plot=tmp_path / "mup.png")
    (rate, size), (mup_rate, mup_size) = (x[1] / x[0] for x in results.values())
    assert rate < mup_rate == 1
    assert mup_size < 1.5 and size > 5


def test_hypergradient():
    losses = hypergradient.main(steps=60)
    assert losses[-1] < losses[0] / 10


def test_pinn(x64):
    errors = pinn.main(steps=400)
    assert errors["LBFGS"] < min(errors["Adam"] / 10, 1e-3)
    assert max(errors["SSBroyden"], errors["GaussNewton"]) < 1e-6


def test_own_optimizer(capsys):
    own_optimizer.main()
    assert "keeps the contract" in capsys.readouterr().out


def test_sharded():
    results = sharded.main(steps=3, depth=1)
    loss = results["FSDP"][0]
    assert results["FSDP"] == pytest.approx((loss, 0.25, 0.25), abs=1e-3)
    assert results["ZeRO-1"] == pytest.approx((loss, 1, 0.25), abs=1e-3)


def test_train_gpt_on_a_file_in_any_encoding(tmp_path, capsys):
    (tmp_path / "text").write_text("déjà vu, " * 200, encoding="latin-1")
    before, after = train_gpt.main([str(tmp_path / "text"), "--steps=40", *TINY])
    assert after < before / 2
    assert "Total:" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "words"), [("missing", "No such file"), ("short", "needs at least 650")]
)
def test_train_gpt_names_what_is_wrong_with_a_file(name, words, tmp_path, capsys):
    (tmp_path / "short").write_text("too short")
    with pytest.raises(SystemExit):
        train_gpt.main([str(tmp_path / name), *TINY])
    assert words in capsys.readouterr().err


def test_gpt_cannot_see_the_future():
    model, tokens = gpt.GPT(16, 1, key=jax.random.key(0)), jax.numpy.arange(8)
    a, b = (eqx.filter_jit(model)(x) for x in (tokens, tokens.at[5].set(99)))
    assert np.array_equal(a[:5], b[:5]) and not np.allclose(a[5], b[5])
