"""A fingerprint changes with whatever its function reads, and is otherwise cheap."""

import functools
import sys
import types

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

from eqopt._numerics.fingerprint import Fingerprint

SCALE = 1.0
X = np.ones(2, "f4")


def helper(x):
    return [SCALE * y for y in x]


class Layer(eqx.Module):
    shift = 0.0

    def __call__(self, x):
        return SCALE * x + self.shift


def set_global(patch):
    patch.setattr(sys.modules[__name__], "SCALE", 2.0)


def cases():
    """A function of one array and a model, and a change of what it reads."""
    config, array, space = {"a": [1.0]}, np.ones(2, "f4"), types.SimpleNamespace(a=1.0)
    held, module = [jnp.ones(2)], types.ModuleType("settings")
    module.a = 1.0

    def marked(x, model):
        return marked.a * x

    def importing(x, model):
        import settings

        return settings.a * x

    marked.a = 1.0
    yield lambda x, model: helper(x), set_global
    yield functools.partial(lambda f, x, model: f(x), helper), set_global
    yield lambda x, model: model(x), set_global
    yield lambda x, model: model(x), lambda p: p.setattr(Layer, "shift", 1.0)
    yield lambda x, model: config["a"][0] * x, lambda p: config["a"].insert(0, 2.0)
    yield lambda x, model: array * x, lambda p: array.fill(2)
    yield lambda x, model: held[0] * x, lambda p: held.insert(0, 2 * held.pop())
    yield lambda x, model: space.a * x, lambda p: p.setattr(space, "a", 2.0)
    yield lambda x, model: module.a * x, lambda p: p.setattr(module, "a", 2.0)
    yield marked, lambda p: p.setattr(marked, "a", 2.0)
    yield importing, lambda p: p.setattr(sys.modules["settings"], "a", 2.0)


@pytest.mark.parametrize(("fn", "change"), list(cases()))
def test_any_change_is_seen(fn, change, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", types.SimpleNamespace(a=1.0))
    before = Fingerprint(fn, X, Layer())
    assert Fingerprint(fn, X, Layer()) == before
    change(monkeypatch)
    assert Fingerprint(fn, X, Layer()) != before


def test_a_function_is_not_traced_again_if_nothing_has_changed(capsys):
    def fn(x, model):
        print("traced")
        return jnp.tanh(model(x))

    assert Fingerprint(fn, X, Layer()) == Fingerprint(fn, 2 * X, Layer())
    assert capsys.readouterr().out == "traced\n"
