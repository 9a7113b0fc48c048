"""The peak memory of whole training steps, and the time of the steps that lower it.

Peaks are XLA's plans for abstract arrays, so no large model is allocated.
"""

import statistics
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import eqopt
import harness
import leaves
from eqopt import select

LARGE = 2048, 20, 32_000  # width, depth and vocabulary
TOKENS = 256


class Block(eqx.Module):
    norms: list[eqx.nn.RMSNorm]
    qkv: eqx.nn.Linear
    out: eqx.nn.Linear
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, width, dtype, key):
        sizes = (1, 3), (1, 1), (1, 4), (4, 1)
        self.norms = [eqx.nn.RMSNorm(width, use_bias=False, dtype=dtype) for _ in "ab"]
        self.qkv, self.out, self.up, self.down = (
            eqx.nn.Linear(m * width, n * width, False, dtype, key=key)
            for (m, n), key in zip(sizes, jax.random.split(key, 4), strict=True)
        )

    def __call__(self, x):
        qkv = jax.vmap(self.norms[0])(x) @ self.qkv.weight.T
        q, k, v = qkv.reshape(len(x), 3, -1, min(x.shape[1], 64)).swapaxes(0, 1)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += mixed.reshape(x.shape) @ self.out.weight.T
        hidden = jax.vmap(self.norms[1])(x) @ self.up.weight.T
        return x + jax.nn.gelu(hidden) @ self.down.weight.T


def transformer(width, depth, vocabulary, dtype):
    first, last, *keys = jax.random.split(jax.random.key(0), depth + 2)
    return {
        "embed": eqx.nn.Embedding(vocabulary, width, dtype=dtype, key=first),
        "blocks": eqx.filter_vmap(lambda k: Block(width, dtype, k))(jnp.stack(keys)),
        "head": eqx.nn.Linear(width, vocabulary, False, dtype, key=last),
    }


def cross_entropy(model, x, ids):
    logits = (x @ model["head"].weight.T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[1:]).mean()


LOSS = eqopt.Layerwise(
    select.path("blocks"),
    before=lambda model, ids: model["embed"].weight[ids[:-1]],
    layer=lambda block, x, ids: block(x),
    after=cross_entropy,
)
ADAMW = eqopt.AdamW(1e-3)


def clipped(opt):
    return eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), opt)


def compressed(dtype):
    return eqopt.CompressState(ADAMW, dtype)


RECIPES = {
    "float32 AdamW": (jnp.float32, ADAMW),
    "bfloat16, int8 AdamW, guard and clip": (
        jnp.bfloat16,
        eqopt.ApplyIfFinite(clipped(compressed("int8"))),
    ),
    "bfloat16, int4 AdamW": (jnp.bfloat16, compressed("int4")),
    "bfloat16 Adafactor": (jnp.bfloat16, eqopt.Adafactor(1e-3)),
}


def peaks(sizes, recipes, device):
    """For each recipe, the bytes a parameter that are held, and each step's peak."""
    home = NamedSharding(Mesh(np.array([device]), "device"), PartitionSpec())
    ids = jax.ShapeDtypeStruct((TOKENS + 1,), jnp.int32, sharding=home)
    for name, (dtype, opt) in recipes.items():
        model = eqx.filter_eval_shape(transformer, *sizes, dtype)
        model = jax.tree.map(lambda x: x.update(sharding=home), model)
        ordinary, backward = (
            eqopt.step_memory(LOSS, opt, model, ids, in_backward=in_backward)
            for in_backward in (False, True)
        )
        figures = ordinary.weights + ordinary.state, ordinary.peak, backward.peak
        yield [name, *(f"{x / harness.size(model):.2f}" for x in figures)]


def show_peaks(sizes, recipes, device, label=None):
    count = harness.size(eqx.filter_eval_shape(transformer, *sizes, jnp.float32))
    harness.show(
        f"Peak bytes for each of {count:,} parameters",
        ["recipe", "weights and state", "ordinary step", "in backward"],
        list(peaks(sizes, recipes, device)),
        label,
    )


def race(steps, model, opt, batch, rounds):
    """The median time of two steps that take turns, and the median of their ratio."""
    carries = [jax.tree.map(jnp.copy, (model, opt.init(model))) for _ in steps]
    times = [[] for _ in steps]
    for _ in range(rounds + 1):
        for i, step in enumerate(steps):
            start = time.perf_counter()
            carries[i] = jax.block_until_ready(step(*carries[i], batch))[:2]
            times[i].append(1e3 * (time.perf_counter() - start))
    first, second = (np.array(x[1:]) for x in times)  # without the compilation
    return [float(statistics.median(x)) for x in (first, second, second / first)]


def in_backward(sizes, rounds):
    model, rows = transformer(*sizes, jnp.float32), []
    ids = jax.random.randint(jax.random.key(0), (TOKENS + 1,), 0, sizes[2])
    for name, opt in {"AdamW": ADAMW, "clip, AdamW": clipped(ADAMW)}.items():
        steps = [eqopt.make_step(LOSS, opt, in_backward=x) for x in (False, True)]
        rows.append([name, *race(steps, model, opt, ids, rounds)])
    harness.show(
        f"Steps with recomputation, on {harness.size(model):,} parameters",
        ["recipe", "ordinary ms", "in backward ms", "time over ordinary"],
        rows,
    )


def sparse_rows(size, width, count, rounds):
    def loss(model, ids):
        return jnp.mean((model["table"][ids] @ model["head"] - 1) ** 2)

    model = {"table": jnp.full((size, width), 0.1), "head": jnp.ones(width)}
    ids = jax.random.randint(jax.random.key(0), (count,), 0, size)
    options, opt = ({select.path("table"): lambda ids: ids}, None), eqopt.Adam(1e-3)
    steps = [eqopt.make_step(loss, opt, rows=rows) for rows in options]
    harness.show(
        f"Adam on a table of {size:,} x {width}, with {count:,} ids",
        ["with rows ms", "dense ms", "speed of rows"],
        [race(steps, model, opt, ids, rounds)],
    )


def codecs(rounds):
    opts = {"float32": ADAMW} | {name: compressed(name) for name in ("int8", "int4")}
    results = harness.measure(opts, harness.transformer(), calls=4, rounds=rounds)
    harness.show(
        "AdamW's own step on float32 weights",
        ["state", "ms", "time over float32"],
        [[name, x.ms, results["float32"].speed_over(x)] for name, x in results.items()],
    )


def compiling(sizes):
    def seconds(opt, n):
        jax.clear_caches()
        params = leaves.small_leaves(n)
        state, start = jax.eval_shape(opt.init, params), time.process_time()
        step = jax.jit(harness.stepper(opt), donate_argnums=(1, 2))
        step.lower(params, params, state).compile()
        return time.process_time() - start

    opts = {
        "AdamW": ADAMW,
        "optax.adamw": optax.adamw(1e-3),
        "Muon": eqopt.Muon(0.02),
        "optax.contrib.muon": optax.contrib.muon(0.02),
        "SOAP": eqopt.SOAP(0.02),
        "Monitor(AdamW)": eqopt.Monitor(ADAMW),
    }
    harness.show(
        "Processor seconds to trace and compile a step",
        ["optimizer", *(f"{n:,} leaves" for n in sizes)],
        [[name, *(seconds(opt, n) for n in sizes)] for name, opt in opts.items()],
    )


def main(argv=None):
    if harness.is_quick(__doc__, argv):
        show_peaks((8, 2, 8), dict([*RECIPES.items()][:1]), jax.devices()[0])
        sparse_rows(64, 4, 8, 1)
        return
    show_peaks(LARGE, RECIPES, jax.devices()[0])
    in_backward((384, 8, 2048), 11)
    sparse_rows(1_000_000, 64, 4096, 11)
    codecs(11)
    compiling((100, 1000))


if __name__ == "__main__":
    main()
