"""Assertions about trees, whose messages name the leaf."""

import contextlib
import dis
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.trees import leaves, quoted
from .._protocol.optimizer import AbstractOptimizer
from .._protocol.traits import within
from .._typing import PyTree

_REPORTERS = {"beartype", "equinox", "jax", "jaxtyping", "numpy", "optax"}


def expect(condition: Any, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def values(tree: PyTree) -> dict[Any, np.ndarray]:
    """Each array by path, in a dtype that NumPy can compute with."""

    def convert(x: Any) -> np.ndarray:
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)
        return np.asarray(x).astype(np.complex128)

    return {path: convert(x) for path, x in leaves(tree).items() if eqx.is_array(x)}


def expect_finite(tree: PyTree, what: str) -> None:
    for path, x in values(tree).items():
        expect(np.isfinite(x).all(), f"{what} is not finite at {quoted(path)}")


def expect_close(got: PyTree, want: PyTree, what: str, tol: float = 1e-4) -> None:
    got, want = values(got), values(want)
    expect(got.keys() == want.keys(), f"{what} in their structure")
    for path, x in got.items():
        is_close = x.shape == want[path].shape and np.allclose(x, want[path], tol, tol)
        expect(is_close, f"{what} at {quoted(path)}")


def is_same(x: PyTree, y: PyTree) -> bool:
    return all(map(np.array_equal, values(x).values(), values(y).values()))


def expect_alike(got: PyTree, want: PyTree, what: str) -> None:
    """The same structure, shapes and dtypes."""
    same = jax.tree.structure(got) == jax.tree.structure(want)
    expect(same, f"{what} changes its structure")
    for (path, x), y in zip(leaves(got).items(), jax.tree.leaves(want), strict=True):
        if eqx.is_array(y):
            x, y = ((z.dtype, z.shape) for z in (x, y))
        expect(x == y, f"{what} changes from {y} to {x} at {quoted(path)}")


def expect_error(call: Callable[[], Any], word: str, what: str) -> None:
    try:
        call()
    except (TypeError, ValueError) as error:
        expect(word in str(error), f"the error for {what} does not name {word}")
    else:
        raise AssertionError(f"{what} is accepted")


class Refusals:
    """The inputs that an optimizer has refused."""

    def __init__(self, opt: AbstractOptimizer[Any]):
        self.names = {type(stage).__name__ for stage in within(opt)}
        self.inputs: list[str] = []

    @contextlib.contextmanager
    def allowing(self, what: str) -> Iterator[None]:
        """A refusal names its optimizer, and unlike a crash is raised on purpose."""
        try:
            yield
        except (TypeError, ValueError, NotImplementedError) as error:
            is_named = self.names & set(re.findall(r"\w+", str(error)))
            if not is_named or not _is_deliberate(error):
                raise
            self.inputs += [] if what in self.inputs else [what]


def _is_deliberate(error: Exception) -> bool:
    """Whether a `raise` made it, outside the libraries that report crashes."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    raises = (
        x for x in dis.get_instructions(frame.f_code) if x.opname == "RAISE_VARARGS"
    )
    return package not in _REPORTERS and any(
        x.positions and x.positions.lineno == line for x in raises
    )
