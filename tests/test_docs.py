"""Every example in the README, the manual and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [m.name for m in pkgutil.walk_packages(eqopt.__path__, "eqopt.")]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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


def test_the_reference_has_every_export():
    text = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    assert sorted(re.findall(r"::: eqopt\.(\w+)", text)) == sorted(eqopt.__all__)


def moved(run, i):
    return abs(run["trained"].layers[i].weight - run["model"].layers[i].weight).max()


def decays_only_matrices(run):
    model, opt = run["model"], run["opt"]
    zeros = eqx.filter_grad(lambda _: jnp.zeros(()))(model)
    old, new = model.layers[0], opt.step(zeros, model, opt.init(model))[0].layers[0]
    return np.allclose(new.weight, 0.999 * old.weight) and all(new.bias == old.bias)


# What shows that each recipe did what its title says.
OUTCOMES = {
    "Decay on matrices only": decays_only_matrices,
    "A frozen backbone with a new head": lambda run: (
        moved(run, 0) == moved(run, 1) == 0
    ),
    "Layer-wise rates": lambda run: np.allclose(
        [run["history"][f"learning_rate/{i}"][-1] for i in range(3)],
        [0.0025, 0.005, 0.01],
    ),
    "Accumulation with clipping and NaN skipping": lambda run: (
        run["history"]["steps"][-1] == 10
        and {"grad_norm", "skipped"} <= run["history"].keys()
    ),
    "Muon with AdamW": lambda run: (
        [layer.weight is None for layer in run["state"].mu.layers] == [0, 0, 1]
    ),
    "bfloat16 with 8-bit state": lambda run: (
        run["trained"].layers[1].weight.dtype == jnp.bfloat16
        and run["state"].inner_state.inner_state.mu.layers[1].weight.codes.itemsize == 1
    ),
    "EMA weights for evaluation": lambda run: (
        not eqx.tree_equal(run["averaged"], run["trained"])
    ),
    "Logging the learning rate": lambda run: np.allclose(
        run["history"]["learning_rate"][:11], np.linspace(0, 0.01, 11)
    ),
    "Resuming": lambda run: run["history"]["step"][0] == 11,
}
RECIPES = ROOT / "docs/recipes.md"
TITLES = re.findall(r"^## (.*)", RECIPES.read_text(), re.M)


@pytest.mark.parametrize("title", TITLES)
def test_a_recipe_is_short_and_works_alone(title):
    setup, *recipes = blocks(RECIPES)
    recipe, run = recipes[TITLES.index(title)], {}
    exec(setup + recipe, run)
    assert recipe.count("\n") <= 5
    assert OUTCOMES[title](run)
    before, after = (
        run["loss"](run[m], run["batches"][0]) for m in ("model", "trained")
    )
    assert after < 0.75 * before
