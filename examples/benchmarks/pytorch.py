"""Time AdamW and Muon beside Optax's and PyTorch's. Needs PyTorch."""

import jax
import numpy as np
import optax
import torch

import eqopt
import harness


def torch_steps(build, params, grads, clips=False):
    """A function that takes `calls` steps, on the kind of device that JAX is on."""
    device = torch.device("cpu" if jax.default_backend() == "cpu" else "cuda")
    weights, grads = (
        [torch.tensor(np.asarray(x), device=device) for x in jax.tree.leaves(tree)]
        for tree in (params, grads)
    )
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad
    opt = build(weights)

    def run(calls):
        for _ in range(calls):
            if clips:
                torch.nn.utils.clip_grad_norm_(weights, 1.0)
            opt.step()
        torch.get_device_module(device).synchronize()

    return run


def fused_adamw(weights):
    return torch.optim.AdamW(weights, 1e-3, weight_decay=1e-4, fused=True)


def muon(weights):
    return torch.optim.Muon(weights, 0.02, weight_decay=0, ns_steps=5)


def main(argv=None):
    quick = harness.is_quick(__doc__, argv)
    params = harness.transformer(quick)
    adamw, optax_adamw = eqopt.AdamW(1e-3), optax.adamw(1e-3)
    recipes = {
        "AdamW": (adamw, optax_adamw, fused_adamw, params),
        "clip, AdamW": (
            eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), adamw),
            optax.chain(optax.clip_by_global_norm(1.0), optax_adamw),
            fused_adamw,
            params,
        ),
        "Muon": (
            eqopt.Muon(0.02),
            optax.contrib.muon(0.02, ns_steps=5),
            muon,
            harness.matrices(params),
        ),
    }
    if jax.default_backend() == "cpu" and not quick:
        del recipes["Muon"]  # with PyTorch's, the run takes over ten minutes
    rows = []
    for name, (ours, theirs, build, weights) in recipes.items():
        grads = harness.randomized(weights, seed=1)
        peer = torch_steps(build, weights, grads, clips="clip" in name)
        opts = {"eqopt": ours, "Optax": theirs}
        a, b, c = harness.measure(
            opts, weights, grads=grads, foreign={"PyTorch": peer}, calls=4, rounds=11
        ).values()
        rows.append([name, a.ms, b.ms, c.ms, a.speed_over(b), a.speed_over(c)])
    harness.show(
        f"Steps on {harness.size(params):,} parameters, PyTorch {torch.__version__}",
        ["step", "eqopt ms", "Optax ms", "PyTorch ms", "over Optax", "over PyTorch"],
        rows,
    )


if __name__ == "__main__":
    main()
