"""Every example in the README, the manual and the docstrings runs."""

import ast
import doctest
import importlib
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import select

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [m.name for m in pkgutil.walk_packages(eqopt.__path__, "eqopt.")]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture(autouse=True)
def _as_a_reader_runs_it(tmp_path, monkeypatch, usual_promotion):
    monkeypatch.chdir(tmp_path)
    yield
    jax.config.update("jax_enable_x64", False)  # which a page may turn on


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if blocks(p) and p.stem != "recipes"],
    ids=lambda p: p.stem,
)
def test_a_page_runs_from_top_to_bottom(page):
    exec(compile("\n".join(blocks(page)), page.name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize(
    "name", [m for m in MODULES if ">>>" in Path(find_spec(m).origin).read_text()]
)
def test_docstrings(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed


def test_the_linen_example():
    pytest.importorskip("flax")
    (block,) = blocks(ROOT / "docs/layouts.md", 'python title="train_linen.py"')
    exec(block, run := {})
    assert run["history"]["loss"][-1] < run["history"]["loss"][0] / 2


def test_the_linen_example_updates_its_batch_statistics():
    pytest.importorskip("flax")
    (block,) = blocks(ROOT / "docs/layouts.md", 'python title="batch_norm_linen.py"')
    exec(block, run := {})
    (found,), x, old = run["variables"]["batch_stats"].values(), run["x"], 0.99**20
    assert np.allclose(found["mean"], (1 - old) * x.mean(0), rtol=1e-4)
    assert np.allclose(found["var"], old + (1 - old) * x.var(0), rtol=1e-4)
    assert run["history"]["loss"][-1] < run["history"]["loss"][0] / 2


def test_the_reference_has_every_export():
    text = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    assert sorted(re.findall(r"::: eqopt\.(\w+)", text)) == sorted(eqopt.__all__)


def test_troubleshooting_quotes_real_messages():
    strings = "\n".join(
        node.value
        for file in ROOT.glob("eqopt/**/*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    page = (ROOT / "docs/troubleshooting.md").read_text()
    quoted = re.findall(r'^\*\*"(.*?)"', page, re.M)
    assert quoted and [phrase for phrase in quoted if phrase not in strings] == []


def moved(run, i):
    return abs(run["trained"].layers[i].weight - run["model"].layers[i].weight).max()


def decays_only_matrices(run):
    model, opt = run["model"], run["opt"]
    zeros = eqx.filter_grad(lambda _: jnp.zeros(()))(model)
    old, new = model.layers[0], opt.step(zeros, model, opt.init(model))[0].layers[0]
    return np.allclose(new.weight, 0.999 * old.weight) and all(new.bias == old.bias)


def first_steps(run):
    """Adam's first step is as long as its rate."""
    model, opt = run["model"], run["opt"]
    grads = eqx.filter_grad(run["loss"])(model, run["batches"][0])
    updates, _ = opt.update(grads, opt.init(model), model)
    return [abs(layer.weight).max() for layer in updates.layers]


# What shows that each recipe did what its title says.
OUTCOMES = {
    "No weight decay on biases and norms": decays_only_matrices,
    "A frozen backbone with a new head": lambda run: (
        moved(run, 0) == moved(run, 1) == 0
    ),
    "Layer-wise learning rates": lambda run: np.allclose(
        first_steps(run), [0.0025, 0.005, 0.01], rtol=1e-3
    ),
    "Gradient accumulation with clipping and NaN skipping": lambda run: (
        run["history"]["steps"][-1] == 10
        and {"grad_norm", "skipped"} <= run["history"].keys()
    ),
    "Muon with AdamW": lambda run: (
        [layer.weight is None for layer in run["state"].mu.layers] == [0, 0, 1]
    ),
    "Mixed precision: float32 weights with bfloat16 compute": lambda run: (
        run["trained"].layers[1].weight.dtype == jnp.float32
        and run["mixed"](run["model"], run["batches"][0]).dtype == jnp.bfloat16
        and run["history"]["loss"].dtype == np.float32
    ),
    "bfloat16 weights with 8-bit optimizer state": lambda run: (
        run["trained"].layers[1].weight.dtype == jnp.bfloat16
        and run["state"].inner_state.mu.layers[1].weight.codes.itemsize == 1
    ),
    "EMA weights for evaluation": lambda run: (
        not eqx.tree_equal(run["averaged"], run["trained"])
    ),
    "Logging the learning rate": lambda run: np.allclose(
        run["history"]["learning_rate"][:11], np.linspace(0, 0.01, 11)
    ),
    "Logging to TensorBoard": lambda run: (
        next(Path("logs").iterdir()).read_bytes().count(b"learning_rate") == 4
    ),
    "Resuming from a checkpoint": lambda run: (
        run["history"]["step"].tolist() == list(range(1, 41))
    ),
    "Branching a cooldown from a checkpoint": lambda run: (
        np.allclose(run["history"]["learning_rate"][30:], np.linspace(1e-2, 1e-3, 10))
        and eqopt.load("stable", np.int64(0), prefix="step") == 30
    ),
    "An optimizer from a YAML file": lambda run: eqx.tree_equal(
        run["opt"],
        eqopt.Chain(
            eqopt.ClipByGlobalNorm(1.0),
            eqopt.Multiply(
                eqopt.AdamW(eqopt.schedules.Cosine(1e-2, 80), mask=select.matrices),
                {select.path("layers.2"): 0.5},
            ),
        ),
    ),
}
RECIPES = ROOT / "docs/recipes.md"
TITLES = re.findall(r"^## (.*)", RECIPES.read_text(), re.M)


@pytest.mark.parametrize("title", TITLES)
def test_a_recipe_works_alone(title):
    setup, *recipes = blocks(RECIPES)
    recipe, run = recipes[TITLES.index(title)], {}
    Path("opt.yaml").write_text(*blocks(RECIPES, "yaml"))
    exec(setup + recipe, run)
    assert OUTCOMES[title](run)
    before, after = (
        run["loss"](run[m], run["batches"][0]) for m in ("model", "trained")
    )
    assert after < 0.75 * before
