"""Models with very many leaves: compile time, `Flatten`, and `describe`."""

import time

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import eqopt
import harness
from eqopt import select


def small_leaves(n):
    shapes = [(16, 16), (16,), (32, 16), (32,)]
    return harness.randomized(
        [jax.ShapeDtypeStruct(shapes[i % 4], jnp.float32) for i in range(n)]
    )


def flatten(n):
    opts = {
        "eqopt.AdamW": eqopt.AdamW(1e-3),
        "eqopt.Flatten": eqopt.Flatten(eqopt.AdamW(1e-3)),
        "optax.adamw": optax.adamw(1e-3),
        "optax.flatten": optax.flatten(optax.adamw(1e-3)),
    }
    results = harness.measure(opts, small_leaves(n))
    base = results["optax.adamw"]
    harness.show(
        f"AdamW on {n:,} small leaves",
        ["", "step ms", "speed", "trace and compile s", "over optax.adamw's"],
        [
            [name, r.ms, base.ms / r.ms, r.compile_seconds]
            + [r.compile_seconds / base.compile_seconds]
            for name, r in results.items()
        ],
    )


def growth(sizes):
    groups = eqopt.Route((select.matrices, eqopt.AdamW(1e-3)), default=eqopt.Adam(1e-3))
    opts = {"AdamW": eqopt.AdamW(1e-3), "two groups": groups}
    rows = []
    for name, opt in opts.items():
        for n in sizes:
            params = small_leaves(n)
            (r,) = harness.measure({name: opt}, params, calls=1, rounds=1).values()
            per_leaf = (r.temp_bytes + r.state_bytes) * harness.size(params) / n
            seconds = r.compile_seconds
            rows.append([name, n, seconds, 1e3 * seconds / n, round(per_leaf)])
    harness.show(
        "Growth with the number of leaves",
        ["", "leaves", "trace and compile s", "ms a leaf", "state and temp B a leaf"],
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


def main(argv=None):
    quick = harness.is_quick(__doc__, argv)
    flatten(4 if quick else 1000)
    growth([4] if quick else [300, 3000])
    describe(1 if quick else 80)


if __name__ == "__main__":
    main()
