import dataclasses
import subprocess
import sys

import equinox as eqx
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optree
import optree.integrations.jax
import pytest

from eqopt.tree import ravel_pytree, tree_ravel
from tests.helpers import lenient

MANY = [np.full([(2, 3), (), (0,), (4,)][i % 4], i, "f4") for i in range(40)]
MIXED = [np.array([1, 2], "i4"), np.array(0.5, jnp.bfloat16), np.ones(2, "f4"), True]
TREES = {
    "bare": np.arange(6, dtype="f4").reshape(2, 3),
    "nested": {"b": (np.ones((2, 1), "f4"), None), "a": [np.zeros((0, 3), "f4"), 2.0]},
    "numbers": (1, 2.5),
    "integers": [x.astype("i4") for x in MANY],
    "mixed": MIXED,
    "complex": [np.array([1 + 2j], "c8"), np.array([3], "f2")],
    "many": MANY,
    "empty": {"a": None},
}


@dataclasses.dataclass
class Box:
    item: object


optree.register_pytree_node(
    Box, lambda box: ([box.item], None), lambda _, items: Box(*items), namespace="boxes"
)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
def test_matches_jax(tree, wrap):
    def round_trip(ravel):
        flat, unravel = ravel(tree)
        return flat, unravel(flat[::-1])

    ours = wrap(lambda: round_trip(tree_ravel))()
    theirs = jax.jit(lambda: lenient(round_trip)(jax.flatten_util.ravel_pytree))()
    assert eqx.tree_equal(ours, theirs)


def test_grad_and_vmap_of_many_leaves():
    flat, unravel = tree_ravel(MANY)

    def loss(flat):
        return sum(i * (x**2).sum() / 2 for i, x in enumerate(unravel(flat)))

    grads = jax.jit(jax.vmap(jax.grad(loss)))(jnp.stack([flat, -flat]))
    np.testing.assert_array_equal(grads, [flat**2, -(flat**2)])


def test_a_module_keeps_its_functions():
    mlp = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))
    flat, unravel = ravel_pytree(mlp)
    assert flat.shape == (13,)
    assert eqx.tree_equal(unravel(flat), mlp)


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit])
def test_equal_layouts_share_a_compilation(jit):
    traces = []

    @jit
    def first(flat, unravel):
        traces.append(None)
        return unravel(flat)["a"]

    for value in 1, 2:
        tree = {"a": np.full((2, 3), value, "f4"), "f": abs}
        np.testing.assert_array_equal(first(*tree_ravel(tree)), tree["a"])
    assert len(traces) == 1
    assert first(*tree_ravel({"a": np.ones((3, 2), "f4"), "f": abs})).shape == (3, 2)


def test_one_dtype_takes_any_vector():
    _, unravel = tree_ravel([jnp.ones(2), jnp.ones(())])
    assert [x.dtype for x in unravel(jnp.arange(3))] == [jnp.int32] * 2


def test_bad_input_is_refused():
    flat, unravel = tree_ravel(MIXED)
    with pytest.raises(ValueError, match="dtype float32, but got float16"):
        unravel(flat.astype("float16"))
    for wrong in flat[1:], flat[None]:
        with pytest.raises(ValueError, match=r"shape \(6,\)"):
            unravel(wrong)
    with pytest.raises(TypeError, match=r"tree\['key'\]"):
        tree_ravel({"key": jax.random.key(0)})


def test_is_leaf_and_none_is_leaf():
    tree = [1.0, None, (2.0, 3.0)]
    flat, unravel = tree_ravel(tree, lambda x: type(x) is tuple, none_is_leaf=True)
    assert flat.tolist() == [1]
    assert unravel(-flat) == [-1, None, (2, 3)]


def test_namespace_matches_optree():
    tree = {"a": Box([jnp.ones(1), Box(jnp.array([2.0])), None]), "b": jnp.zeros(1)}
    flat, unravel = tree_ravel(tree, namespace="boxes")
    expected, theirs = optree.integrations.jax.tree_ravel(tree, namespace="boxes")
    assert flat.tolist() == expected.tolist() == [1, 2, 0]
    assert unravel(-flat) == theirs(-flat)
    assert len({unravel, tree_ravel(tree, namespace="boxes")[1]}) == 1
    assert tree_ravel(tree)[0].tolist() == [0]


def test_modules_inside_optree_nodes_are_opened():
    linear = eqx.nn.Linear(2, 1, key=jax.random.key(0))
    flat, unravel = tree_ravel(Box(linear), namespace="boxes")
    assert flat.shape == (3,)
    assert eqx.tree_equal(unravel(flat).item, linear)


SHARDED = """
import contextlib, jax, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from eqopt.tree import tree_ravel

jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2)
specs = [P("x", "y"), P(None, "y"), P(None, None)]

def negate(tree):
    flat, unravel = tree_ravel([tree, 1.0, 2.0])
    return unravel(-jax.sharding.reshard(flat, NamedSharding(mesh, P("x"))))[0]

for copies, context in (1, contextlib.nullcontext), (11, lambda: jax.set_mesh(mesh)):
    tree = [
        jax.device_put(np.arange(8.0).reshape(2, 4) + i, NamedSharding(mesh, spec))
        for i, spec in enumerate(specs * copies)
    ]
    for f in negate, jax.jit(negate):
        with context():
            result = f(tree)
        for old, new in zip(tree, result, strict=True):
            assert new.sharding.is_equivalent_to(old.sharding, 2)
            np.testing.assert_array_equal(new, -np.asarray(old))
"""


def test_explicit_mesh_axes():
    # The number of devices is fixed when JAX starts.
    command = [sys.executable, "-W", "error", "-c", SHARDED]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
