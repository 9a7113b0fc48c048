"""What the benchmarks share: trees of weights, fair timing, and tables."""

import argparse
import dataclasses
import functools
import math
import statistics
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import rich
from rich.table import Table

import eqopt

GPT2_SMALL = 768, 12, 50257  # width, depth and vocabulary


def is_quick(description, argv=None):
    """Parse the command line, which can only ask for a tiny trial run."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a tiny trial run")
    return parser.parse_args(argv).quick


def randomized(tree, seed=0, scale=0.02):
    rng = np.random.default_rng(seed)

    def draw(x):
        return jnp.asarray(scale * rng.standard_normal(x.shape, np.float32), x.dtype)

    return jax.tree.map(draw, tree)


def shapes(width, depth, vocabulary, dtype=jnp.float32):
    """A transformer's weights, abstract."""

    def linear(n_out, n_in):
        return {"weight": (n_out, n_in), "bias": (n_out,)}

    block = {
        "qkv": linear(3 * width, width),
        "out": linear(width, width),
        "up": linear(4 * width, width),
        "down": linear(width, 4 * width),
        "norms": [(width,), (width,)],
    }
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, dtype),
        {"embed": (vocabulary, width), "blocks": [block] * depth},
        is_leaf=lambda x: isinstance(x, tuple),
    )


def transformer(quick=False, dtype=jnp.float32):
    """A transformer's weights: GPT-2 small on an accelerator, 7M numbers on a CPU."""
    sizes = (384, 4, 256) if jax.default_backend() == "cpu" else GPT2_SMALL
    return randomized(shapes(*(32, 1, 64) if quick else sizes, dtype))


def matrices(params):
    return [x for x in jax.tree.leaves(params["blocks"]) if x.ndim == 2]


def size(tree):
    return sum(x.size for x in jax.tree.leaves(tree))


def nbytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def stepper(opt, **extra):
    """`(grads, params, state) -> (params, state)`, for eqopt or for Optax."""
    if isinstance(opt, eqopt.AbstractOptimizer | HandWritten):
        return lambda grads, params, state: opt.step(grads, params, state, **extra)

    def step(grads, params, state):
        updates, state = opt.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return step


@dataclasses.dataclass
class Result:
    trace_seconds: float = math.nan
    compile_seconds: float = math.nan  # tracing included
    temp_bytes: float = math.nan  # for each parameter
    state_bytes: float = math.nan  # for each parameter
    samples: list[float] = dataclasses.field(default_factory=list)

    @property
    def ms(self):
        """The median time of a step."""
        return 1e3 * statistics.median(self.samples)

    def speed_over(self, other):
        """The median over the rounds, in each of which the two ran back to back."""
        pairs = zip(self.samples, other.samples, strict=True)
        return statistics.median(theirs / ours for ours, theirs in pairs)


def measure(opts, params, *, grads=None, foreign=None, calls=8, rounds=21, **extra):
    """Time a dict of optimizers' steps, jitted and donated. Returns their `Result`s.

    They take turns, so that a change in the machine's speed falls on all alike. Each
    sample is the mean of `calls` steps: make that a multiple of any cycle's length.
    `foreign` names functions of other libraries, which take `calls` steps and wait.
    """
    grads = randomized(params, seed=1) if grads is None else grads
    steps, carries, results = {}, {}, {}
    for name, opt in opts.items():
        # Copies, since some of Optax's states share buffers with the weights.
        carries[name] = jax.tree.map(jnp.copy, (params, opt.init(params)))
        start = time.perf_counter()
        step = jax.jit(stepper(opt, **extra), donate_argnums=(1, 2))
        lowered = step.lower(grads, *carries[name])
        trace_seconds = time.perf_counter() - start
        steps[name] = lowered.compile()
        results[name] = Result(
            trace_seconds,
            time.perf_counter() - start,
            steps[name].memory_analysis().temp_size_in_bytes / size(params),
            nbytes(carries[name][1]) / size(params),
        )

    def run(name, calls):
        for _ in range(calls):
            carries[name] = steps[name](grads, *carries[name])
        jax.block_until_ready(carries[name])

    runs = {name: functools.partial(run, name) for name in opts} | (foreign or {})
    results |= {name: Result() for name in runs if name not in opts}
    for _ in range(rounds + 1):
        for name, take_steps in runs.items():
            start = time.perf_counter()
            take_steps(calls)
            results[name].samples.append((time.perf_counter() - start) / calls)
    for result in results.values():
        del result.samples[0]  # the warm-up
    return results


class HandWritten(eqx.Module):
    """Lets `measure` take a plain function `(grads, params, state) -> both`."""

    init: object
    step: object


@functools.cache
def bandwidth(n):
    """Bytes read and written a second, rewriting four arrays of `n` floats in place."""
    shift = jax.jit(lambda xs: [x + 1 for x in xs], donate_argnums=0)
    xs, best = [jnp.zeros(n) for _ in range(4)], float("inf")
    for _ in range(20):
        start = time.perf_counter()
        xs = jax.block_until_ready(shift(xs))
        best = min(best, time.perf_counter() - start)
    return 2 * nbytes(xs) / best


def show(title, columns, rows, device=None):
    """Print a table. Floats get three significant digits."""
    device = device or jax.devices()[0].device_kind
    table = Table(*columns, title=title, caption=f"{device}, JAX {jax.__version__}")
    for row in rows:
        table.add_row(
            *(f"{float(f'{x:.3g}'):g}" if isinstance(x, float) else str(x) for x in row)
        )
    rich.print(table)
