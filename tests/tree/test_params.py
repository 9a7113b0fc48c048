import jax
import jax.numpy as jnp
import optax
import pytest

import eqopt
from eqopt import select
from eqopt.tree import output_shape, tree_map_params
from tests.helpers import arrays, assert_close, mlp

W = {"a": jnp.ones((2, 2)), "b": [jnp.ones(3), jnp.ones(())]}
NAMES = {"a": "a", "b": ["b0", "b1"]}


def names(opt):
    """For each array of the state, its weight's name or a dash."""
    named = tree_map_params(
        opt,
        lambda _, name: name,
        opt.init(W),
        NAMES,
        transform_non_params=lambda _: "-",
    )
    return " ".join(jax.tree.leaves(named))


@pytest.mark.parametrize(
    ("opt", "expected"),
    [
        (eqopt.Adam(0.1), "- a b0 b1 a b0 b1"),
        (eqopt.Freeze(eqopt.SGD(0.1, 0.9), select.path("b.0")), "- a b1"),
        (
            eqopt.MultiSteps(eqopt.Masked(optax.trace(0.9), select.matrices), 2),
            "- - a a b0 b1 - - - - -",
        ),
        (
            eqopt.Route((select.matrices, eqopt.Trace(0.9)), default=optax.trace(0.9)),
            "- a b0 b1",
        ),
        (
            eqopt.from_optax(optax.masked(optax.trace(0.9), {"a": False, "b": True})),
            "b0 b1",
        ),
        (eqopt.Flatten(eqopt.Trace(0.9)), "- -"),
    ],
)
def test_through_wrappers(opt, expected):
    assert names(opt) == expected


def test_matches_optax_and_takes_a_bare_init():
    tx = optax.chain(optax.clip(1.0), optax.adam(0.1))
    state = tx.init(W)
    expected = optax.tree_map_params(tx, jnp.add, state, W)
    assert_close(tree_map_params(tx.init, jnp.add, state, W), expected)


def test_an_unfiltered_model_as_the_extra_tree():
    model, opt = mlp(), eqopt.Adam(0.1)
    assert_close(
        tree_map_params(opt, jnp.add, opt.init(model), model).nu, arrays(model)
    )


def test_output_shape_is_that_of_the_updates():
    model, opt = mlp(), eqopt.Graft(eqopt.Adam(0.1), eqopt.SGD(0.1))
    updates, _ = opt.update(arrays(model), opt.init(model))
    assert output_shape(opt, model) == jax.eval_shape(lambda: updates)
