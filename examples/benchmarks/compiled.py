"""Count what steps compiled for an H100 do, beside Optax's. It needs no GPU.

Nothing runs, so these are counts and not times. A trial run compiles for the CPU.
"""

import functools
import importlib.metadata
import mmap
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import eqopt
import harness
import hlo
import memory
import steps
import zoo
from eqopt import select


@functools.cache
def h100s(n):
    """Devices that XLA can compile for, from a description inside its CUDA plugin."""
    files = importlib.metadata.files("jax-cuda13-pjrt")
    plugin = next(file for file in files if file.name == "xla_cuda_plugin.so")
    with plugin.locate().open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    named = data.find(b'device_description_str: "NVIDIA H100 80GB HBM3"')
    start = data.rfind(b"gpu_device_info {", 0, named)
    description = data[start : data.find(b"\0", start)].decode()
    jax.devices()  # which loads the plugin
    return topologies.get_topology_desc(
        platform="cuda", topology=f"1x1x{n}", target_config=description
    ).devices


def program(opt, params, devices):
    """The donated step. Several devices split each matrix by its last axis."""
    mesh = Mesh(np.array(devices), "devices")

    def place(x):
        spec = (None, "devices") if x.ndim == 2 and len(devices) > 1 else ()
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    params, state = jax.tree.map(place, (params, jax.eval_shape(opt.init, params)))
    step = jax.jit(
        lambda value, *args: harness.stepper(opt, value=value)(*args),
        donate_argnums=(2, 3),
        out_shardings=jax.tree.map(lambda x: x.sharding, (params, state)),
    )
    value = place(jax.ShapeDtypeStruct((), jnp.float32))
    lowered = step.lower(value, params, params, state)
    return hlo.Program(lowered.compile())


def figures(opt, params, devices, cycle=1):
    """Bytes a parameter at most and on average, kernels, branches, temporary bytes."""
    compiled, n = program(opt, params, devices), harness.size(params)
    most, least = compiled.counts(max), compiled.counts(min)
    mean = (most["bytes"] + (cycle - 1) * least["bytes"]) / cycle
    counts = most["kernels"], most["branches"]
    return most["bytes"] / n, mean / n, *counts, compiled.temp_bytes / n


def joined(sides):
    """One cell for each figure, with eqopt's first."""
    columns = zip(*sides, strict=True)
    return [" / ".join(f"{round(x, 2):g}" for x in column) for column in columns]


def recipes(params):
    """Each recipe in eqopt and, if it has it, in Optax, and the weights for it."""
    narrow = jax.tree.map(lambda x: x.update(dtype=jnp.bfloat16), params)
    adamw, clip = eqopt.AdamW(1e-3), eqopt.ClipByGlobalNorm(1.0)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    muons = eqopt.Muon(0.02), optax.contrib.muon(0.02, ns_steps=5)
    found = {name: (*pair, params) for name, (*pair, _) in steps.recipes().items()}
    found["clip, AdamW"] = eqopt.Chain(clip, adamw), clipped, params
    found["Muon"] = *muons, harness.matrices(params)
    found["accumulate 8, Muon"] = (
        eqopt.MultiSteps(muons[0], 8),
        optax.MultiSteps(muons[1], 8),
        harness.matrices(params),
    )
    found["Kahan(AdamW)"] = eqopt.Kahan(adamw), None, narrow
    for dtype, twin in ("bfloat16", optax.adamw(1e-3)), ("int8", None):
        opt = eqopt.StochasticRounding(eqopt.CompressState(adamw, dtype))
        found[f"AdamW, {dtype} state"] = opt, twin, narrow
    opt = eqopt.CompressState(adamw, "int8", group_size=64)
    found["the same, groups of 64"] = eqopt.StochasticRounding(opt), None, narrow
    return found


def multiplied(params):
    """The blocks stacked for `scan`, and AdamW on them with each kind of factor."""
    depth, adamw = len(params["blocks"]), eqopt.AdamW(1e-3)
    blocks = jax.tree.map(
        lambda x: x.update(shape=(depth, *x.shape)), params["blocks"][0]
    )
    groups = {select.path("embed"): 10.0, select.path("blocks"): 0.5}
    layers = {select.path("blocks"): 0.9 ** jnp.arange(float(depth))}
    return params | {"blocks": blocks}, {
        "none": adamw,
        "a number for each group": eqopt.Multiply(adamw, groups),
        "a rate for each layer": eqopt.Multiply(adamw, layers),
        "and a decay": eqopt.Multiply(adamw, layers, weight_decay=layers),
    }


def main(argv=None):
    quick = harness.is_quick(__doc__, argv)
    params = harness.shapes(*(8, 1, 8) if quick else harness.GPT2_SMALL)
    devices = (lambda n: jax.devices()[:n]) if quick else h100s
    show = functools.partial(harness.show, device="CPU" if quick else "H100, not run")
    cpu = jax.devices()[:1]
    first = slice(2, 3) if quick else slice(None)

    rows = []
    for name, (*opts, weights) in list(recipes(params).items())[first]:
        cycle = 8 if "accumulate 8" in name else 1
        sides = [figures(opt, weights, devices(1), cycle) for opt in opts if opt]
        rows.append([name, *joined(sides)])
    columns = "bytes", "mean bytes", "kernels", "branches", "temporary bytes"
    title = f"For each of {harness.size(params):,} parameters: eqopt / Optax"
    show(title, ["step", *columns], rows)

    rows, block = [], params["blocks"][0]
    for name, pair in list(zoo.twins().items())[first]:
        ours, theirs = (figures(opt, block, devices(1)) for opt in zoo.built(*pair))
        rows.append([name, ours[0] / theirs[0], *joined([ours, theirs])])
    show("One block: eqopt / Optax", ["optimizer", "ratio", *columns], rows)

    rows = []
    for name in ["DoG", "DoWG", "Prodigy"][first]:
        opts = zoo.built(*zoo.twins()[name])
        rows.append([name, *joined(figures(x, params, devices(1), 1000) for x in opts)])
    show("The whole model, over 1,000 steps: eqopt / Optax", ["step", *columns], rows)

    stacked, opts = multiplied(params)
    rows = [
        [name, *(f"{figures(opt, stacked, on)[0]:.2f}" for on in (cpu, devices(1)))]
        for name, opt in opts.items()
    ]
    show("Multiply(AdamW): bytes a parameter", ["factors", "CPU", "H100"], rows)

    rows = []
    for name in ["AdamW", "finite check, clip, AdamW", "Muon"][first]:
        *opts, weights = recipes(params)[name]
        counts = [program(opt, weights, devices(8)).counts() for opt in opts]
        n = harness.size(weights)
        sides = [(x["collectives"], x["received"] / n) for x in counts]
        rows.append([name, *joined(sides)])
    columns = "step", "collectives", "a device's bytes from them, a parameter"
    show("Split over eight devices: eqopt / Optax", columns, rows)

    if not quick:
        memory.show_peaks(memory.LARGE, memory.RECIPES, h100s(1)[0], "H100, not run")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"  # which would need the GPU
    main()
