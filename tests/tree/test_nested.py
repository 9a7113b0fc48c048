import collections

import equinox as eqx
import jax

from eqopt.tree import nested_map

Pair = collections.namedtuple("Pair", "left right")


def test_containers_keep_their_types():
    tree = {"a": [1, (2, None)], "b": Pair(3, {"c": 4}), "d": ()}
    result = nested_map(str, tree)
    assert result == {"a": ["1", ("2", None)], "b": ("3", {"c": "4"}), "d": ()}
    assert type(result["b"]) is Pair
    assert tree["b"].right == {"c": 4}


def test_a_single_item():
    assert nested_map(len, "abc") == 3
    assert nested_map(len, None) is None


def test_dicts_keep_their_order_and_factory():
    result = nested_map(abs, collections.defaultdict(list, {"z": -1, 0: -2}))
    assert list(result.items()) == [("z", 1), (0, 2)]
    assert result["new"] == []


def test_a_module_keeps_its_functions():
    mlp = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))
    arrays, rest = eqx.partition(mlp, eqx.is_array)
    expected = eqx.combine(jax.tree.map(lambda x: -x, arrays), rest)
    assert eqx.tree_equal(nested_map(lambda x: -x, [mlp]), [expected])
