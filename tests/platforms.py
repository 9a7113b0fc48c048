"""Run an accelerator's forms, and its arithmetic, on the CPU."""

import contextlib
import re
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core.primitives import dot_general_p

# The bits of a float32 operand's mantissa that a product keeps at default precision.
_MANTISSA = {"cuda": 10, "tpu": 7}


@contextlib.contextmanager
def as_on(platform):
    """Trace as for `"cuda"` or `"tpu"`, and round operands as its products do."""
    bind = dot_general_p.bind

    def choose(*args, default=None, **forms):
        return forms.get(platform, default)(*args)

    def rounded(x):
        if jnp.iscomplexobj(x):
            return lax.complex(rounded(x.real), rounded(x.imag))
        if x.dtype not in (jnp.float32, jnp.float16):
            return x
        return lax.reduce_precision(x, 8, _MANTISSA[platform])

    def product(*operands, precision, **params):
        if precision is None or lax.Precision.HIGHEST not in precision:
            operands = [rounded(jnp.asarray(x)) for x in operands]
        return bind(*operands, precision=precision, **params)

    jax.clear_caches()  # JAX does not know that its traces depend on these
    try:
        with (
            mock.patch.object(lax, "platform_dependent", choose),
            mock.patch.object(dot_general_p, "bind", product),
            jax.default_matmul_precision(None),
        ):
            yield
    finally:
        jax.clear_caches()


def lowered(fn, *args, platform):
    """The StableHLO that `platform` would be given. It needs no such device."""
    with jax.default_matmul_precision(None):
        traced = jax.jit(lambda *args: fn(*args)).trace(*args)
        return traced.lower(lowering_platforms=(platform,)).as_text()


def branches(text):
    """How many conditionals choose between several sides as the program runs.

    Older versions of JAX write a platform's form as two conditionals that choose
    nothing: one whose index is a constant, and one that has a single side.
    """
    pattern = r'^( *)\S.*"stablehlo\.case"\(%(?!c(?:_\d+)?\)).*$'
    cases = re.finditer(pattern, text, re.MULTILINE)
    ends = (re.search(rf"^{case[1]}\}}(.)", text[case.end() :], re.M) for case in cases)
    return sum(end[1] == "," for end in ends)


def products(text):
    """The operand dtype and the precision of each matrix product."""
    lines = (line for line in text.splitlines() if "stablehlo.dot_general" in line)
    return [
        (re.search(r": \(tensor<(?:\d+x)*([^>]+)", line)[1], "HIGHEST" in line)
        for line in lines
    ]
