"""The manual's recipes for a scanned model, against plain Optax on a list of blocks."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

from tests.helpers import lenient, random_like
from tests.layout.models import stacked
from tests.test_docs import ROOT, blocks

BLOCKS = blocks(ROOT / "docs/layouts.md")
FIRST = next(i for i, block in enumerate(BLOCKS) if "class Block" in block)
SETUP, *RECIPES = BLOCKS[FIRST : FIRST + 5]
NEW_ROWS = (np.arange(12) >= 10)[:, None]

# The rate of a leaf, from its block, or `None` for the embedding, and from its name.
RATES = {
    "freeze": lambda i, name: 1e-2 * (i is None or i >= 4),
    "layer-wise": lambda i, name: 1e-2 * (1 if i is None else 0.8 ** (5 - i)),
    "new rows": lambda i, name: 1e-2 * NEW_ROWS if i is None else 0,
    "LoRA+": lambda i, name: {"lora_a": 1e-3, "lora_b": 16e-3}.get(name, 0),
}


@pytest.mark.parametrize("name", RATES)
def test_a_recipe_is_short_and_the_same_stacked_or_not(name):
    recipe = RECIPES[list(RATES).index(name)]
    exec(SETUP + recipe, run := {})
    assert recipe.count("\n") <= 3
    like = run["model"] | {"blocks": [run["Block"](key) for key in run["keys"]]}
    model, *grads = (random_like(like, seed) for seed in range(4))

    def scaled(path, update):
        return RATES[name](getattr(path[1], "idx", None), path[-1].name) * update

    tx, expected = optax.adamw(1.0), model
    state = tx.init(model)
    for grad in grads:
        updates, state = jax.jit(lenient(tx.update))(grad, state, expected)
        expected = eqx.apply_updates(expected, jax.tree.map_with_path(scaled, updates))

    for arrange in stacked, dict:
        weights, state = arrange(model), run["opt"].init(arrange(model))
        for grad in grads:
            weights, state = run["opt"].step(arrange(grad), weights, state)
        assert eqx.tree_equal(weights, arrange(expected), rtol=1e-5, atol=1e-6)
