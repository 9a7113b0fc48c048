"""Reading a traced program, on any version of JAX."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import Jaxpr


def opened(program: Any) -> Any:
    """The bare jaxpr. Older versions of JAX wrap one together with its constants."""
    return getattr(program, "jaxpr", program)


def equations(program: Any) -> Iterator[Any]:
    """Those of a jaxpr or a list of them, and of every program that they call."""
    if isinstance(program, tuple | list):
        yield from (eqn for x in program for eqn in equations(x))
    elif isinstance(jaxpr := opened(program), Jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn
            yield from equations([*eqn.params.values()])
