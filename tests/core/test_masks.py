import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import select
from eqopt._numerics.trees import dotted, leaves
from tests.helpers import arrays, assert_close, f32, mlp, run

KEY = jax.random.key(0)
MODEL = mlp()
FIRST = ["layers.0.weight", "layers.0.bias"]
WEIGHTS = ["layers.0.weight", "layers.1.weight"]


def picked(mask, model=MODEL):
    """The leaves that have a state under the mask."""
    state = eqopt.Masked(eqopt.Trace(0.9), mask).init(model)
    return [dotted(path) for path in leaves(state.inner_state.trace)]


def is_matrix(x):
    return eqx.is_array(x) and x.ndim == 2


class ByRank(eqx.Module):
    rank: int

    def __call__(self, params):
        return jax.tree.map(lambda x: x.ndim == self.rank, params)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (select.path("layers.0"), FIRST),
        (select.path("*.weight"), WEIGHTS),
        (select.where(lambda m: m.layers[0]), FIRST),
        (select.where(lambda m: [layer.weight for layer in m.layers]), WEIGHTS),
        (select.leaf(is_matrix), WEIGHTS),
        (select.type(eqx.nn.Linear) & select.matrices, WEIGHTS),
        (~(select.path("layers.1") | select.matrices), ["layers.0.bias"]),
        (jax.tree.map(is_matrix, MODEL), WEIGHTS),
        (jax.tree.map(is_matrix, arrays(MODEL)), WEIGHTS),
        (jax.tree.map(lambda x: np.bool_(is_matrix(x)), MODEL), WEIGHTS),
        (eqx.tree_at(lambda m: m.layers, arrays(MODEL), (True, False)), FIRST),
        (lambda params: jax.tree.map(is_matrix, params), WEIGHTS),
        (ByRank(2), WEIGHTS),
        (False, []),
    ],
)
def test_every_form(mask, expected):
    assert picked(mask) == expected
    opt = eqopt.Masked(eqopt.Scale(2.0), mask)
    hash(opt)
    updates, _ = opt.update(arrays(MODEL), opt.init(MODEL))
    for (path, new), old in zip(
        leaves(updates).items(), leaves(arrays(MODEL)).values(), strict=False
    ):
        assert_close(new, old * (2 if dotted(path) in expected else 1))


def test_empty_containers():
    w = {"a": f32(1), "b": [], "c": {}}
    assert picked({"a": True, "b": [], "c": True}, w) == ["a"]
    assert picked({}, {}) == picked([], []) == picked(True, ()) == []


def test_masks_inside_masks_are_read_against_the_whole_model():
    w = {"a": f32(1), "b": [f32(1), f32(1)], "c": f32(1)}
    tree = {"a": True, "b": [True, False], "c": False}
    for inner in tree, lambda p: tree, select.path("a") | select.path("b.0"):
        scaled = eqopt.Chain(eqopt.Masked(eqopt.Scale(2.0), inner), eqopt.SGD(0.25))
        new, _ = run(eqopt.Freeze(scaled, select.path("a")), w, [w])
        assert_close(new, {"a": 1, "b": [0.5, 0.75], "c": 0.75})


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        ({"a": True}, "no entry for `b.0`"),
        ({"a": True, "b": True, "c": True}, "entry at `c`"),
        ({"a": [True], "b": True}, "entry at `a.0`"),
        ({"a": True, "b": [True, True]}, "entry at `b.1`"),
        ({"a": True, "b": None}, "no entry for `b.0`"),
        ({"a": 1, "b": 0}, "1 at `a`"),
        ({"a": jnp.array([True, False, True]), "b": True}, "`a`"),
        (lambda p: {"a": "yes", "b": True}, "'yes' for `a`"),
        (lambda p: jax.tree.map(lambda x: x.sum() > 0, p), "not at values"),
        (select.leaf(lambda x: x.sum() > 0), "not at its values"),
        (select.path("c"), "finds nothing"),
        (~select.type(eqx.nn.Linear), "finds nothing"),
        (select.matrices & select.where(lambda m: m["c"]), "finds nothing"),
        (select.where(lambda m: []), "finds nothing"),
    ],
)
@pytest.mark.parametrize(
    "build",
    [
        lambda mask: eqopt.Masked(eqopt.SGD(0.1), mask),
        lambda mask: eqopt.Freeze(eqopt.SGD(0.1), mask),
        lambda mask: eqopt.AdamW(0.1, mask=mask),
        lambda mask: eqopt.AddDecayedWeights(0.0, mask),
    ],
)
def test_a_mask_that_does_not_fit_fails_at_init(build, mask, words):
    with pytest.raises(ValueError, match=words):
        build(mask).init({"a": f32([1, 2]), "b": [f32(1)]})


def test_matrices_reads_stacked_layers():
    def block(key):
        return {
            "conv": eqx.nn.Conv1d(2, 3, 3, key=key),
            "gru": eqx.nn.GRUCell(2, 2, key=key),
            "linear": eqx.nn.Linear(2, 2, key=key),
            "norm": eqx.nn.LayerNorm(2),
        }

    expected = ["conv.weight", "gru.weight_ih", "gru.weight_hh", "linear.weight"]
    stacked = eqx.filter_vmap(block)(jax.random.split(KEY, 3))
    assert picked(select.matrices, block(KEY)) == expected
    assert picked(select.matrices, stacked) == expected


def test_a_selector_prints_as_it_was_written():
    opt = eqopt.AdamW(0.1, mask=select.path("a") & ~select.matrices)
    assert "(select.path('a') & ~select.matrices)" in repr(opt)


def test_where_opens_a_slice_inside_a_tuple():
    model = {"layers": [jnp.ones(2), jnp.ones(2), jnp.ones(2)], "embed": jnp.ones(2)}
    lower = select.where(lambda m: (m["embed"], m["layers"][:2]))
    assert lower.mask(model) == {"layers": [True, True, False], "embed": True}
