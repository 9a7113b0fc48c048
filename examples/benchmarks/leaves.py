"""What is paid before the first step, and on models with very many leaves."""

import statistics
import subprocess
import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import eqopt
import harness
from eqopt import select


def small_leaves(n):
    shapes = [(16, 16), (16,), (32, 16), (32,)]
    return harness.randomized(
        [jax.ShapeDtypeStruct(shapes[i % 4], jnp.float32) for i in range(n)]
    )


OPTIMIZERS = {
    "eqopt.AdamW": eqopt.AdamW(1e-3),
    "optax.adamw": optax.adamw(1e-3),
    "eqopt.Flatten": eqopt.Flatten(eqopt.AdamW(1e-3)),
    "optax.flatten": optax.flatten(optax.adamw(1e-3)),
}
# What XLA takes for a step's arguments alone, with next to no arithmetic.
ADD_ONE = harness.HandWritten(
    lambda params: (params, params),
    lambda grads, *carry: jax.tree.map(lambda x: x + 1, carry),
)


def afresh(opts, params, **options):
    jax.clear_caches()
    return harness.measure(opts, params, **options)


def flatten(n, repeats):
    runs = [afresh(OPTIMIZERS, small_leaves(n), rounds=5) for _ in range(repeats)]

    def figures(ours, base):
        seconds = ours.compile_seconds
        return ours.ms, ours.speed_over(base), seconds, seconds / base.compile_seconds

    harness.show(
        f"AdamW on {n:,} small leaves",
        ["", "step ms", "speed", "trace and compile s", "over optax.adamw's"],
        [
            [name, *np.median([figures(r[name], r["optax.adamw"]) for r in runs], 0)]
            for name in OPTIMIZERS
        ],
    )


def growth(sizes):
    """`sizes` says how often to compile for each number of leaves."""
    opts = {**OPTIMIZERS, "x + 1": ADD_ONE}
    del opts["optax.flatten"]
    rows = []
    for n, repeats in sizes.items():
        params = small_leaves(n)
        runs = [afresh(opts, params, calls=1, rounds=1) for _ in range(repeats)]
        for name in opts:
            times = [
                (
                    1e3 * r[name].trace_seconds / n,
                    1e3 * (r[name].compile_seconds - r[name].trace_seconds) / n,
                    r[name].compile_seconds / r["optax.adamw"].compile_seconds,
                )
                for r in runs
            ]
            held = runs[0][name].temp_bytes + runs[0][name].state_bytes
            held *= harness.size(params) / n
            rows.append([name, n, *np.median(times, 0), round(held)])
    harness.show(
        "The cost of a leaf, as their number grows",
        ["", "leaves", "tracing ms", "XLA ms", "over optax.adamw's", "state, temp B"],
        rows,
    )


def llama(depth, width=8192, hidden=28672, shared=1024, vocabulary=128256):
    """The layers of a 70B-parameter transformer, at a depth of 80."""
    key = jax.random.key(0)

    def linear(n_in, n_out):
        return eqx.nn.Linear(n_in, n_out, use_bias=False, key=key)

    def block():
        return {
            "attention": [linear(width, n) for n in (width, shared, shared, width)],
            "mlp": [
                linear(width, hidden),
                linear(width, hidden),
                linear(hidden, width),
            ],
            "norms": [eqx.nn.RMSNorm(width, use_bias=False) for _ in range(2)],
        }

    return {
        "embed": eqx.nn.Embedding(vocabulary, width, key=key),
        "blocks": [block() for _ in range(depth)],
        "head": linear(width, vocabulary),
    }


def describe(depth):
    model = eqx.filter_eval_shape(llama, depth)
    adamw = eqopt.AdamW(1e-3, mask=select.matrices)
    opt = eqopt.MultiSteps(eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), adamw), 8)
    start = time.perf_counter()
    str(eqopt.describe(opt, model))
    seconds = time.perf_counter() - start
    harness.show(
        "describe on an abstract model",
        ["parameters", "leaves", "seconds"],
        [[f"{harness.size(model):,}", len(jax.tree.leaves(model)), seconds]],
    )


def importing(runs):
    rows = []
    for line in "import eqopt", "from eqopt import AdamW", "from eqopt import *":
        code = "import equinox, optax, time; start = time.perf_counter(); "
        code += f"{line}; print(time.perf_counter() - start)"
        command = sys.executable, "-E", "-c", code  # -E, so that bytecode is kept
        seconds = [float(subprocess.check_output(command)) for _ in range(runs)]
        rows.append([line, statistics.median(seconds)])
    harness.show("After equinox and optax", ["", "seconds"], rows)


def main(argv=None):
    quick = harness.is_quick(__doc__, argv)
    flatten(*(4, 1) if quick else (1000, 3))
    growth({4: 1} if quick else {300: 3, 3000: 1})
    describe(1 if quick else 80)
    if not quick:
        importing(7)


if __name__ == "__main__":
    main()
