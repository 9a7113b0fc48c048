"""The bytes and the step time of AdamW in each low-precision scheme. Needs rollfast."""

import jax.numpy as jnp
import optax

import eqopt
import harness


def rounded(state_dtype):
    return lambda opt: eqopt.StochasticRounding(eqopt.CompressState(opt, state_dtype))


def loss_scaled(opt):
    return eqopt.LossScale(eqopt.MasterWeights(opt))


# The weights' dtype, and what goes around the optimizer.
SCHEMES = {
    "float32": (jnp.float32, lambda opt: opt),
    "RoundToNearest": (jnp.bfloat16, eqopt.RoundToNearest),
    "plain bfloat16": (jnp.bfloat16, lambda opt: opt),
    "MasterWeights": (jnp.bfloat16, eqopt.MasterWeights),
    "Kahan": (jnp.bfloat16, eqopt.Kahan),
    "StochasticRounding": (jnp.bfloat16, eqopt.StochasticRounding),
    "bfloat16 state": (jnp.bfloat16, rounded("bfloat16")),
    "int8 state": (jnp.bfloat16, rounded("int8")),
    "int4 state": (jnp.bfloat16, lambda opt: eqopt.CompressState(opt, "int4")),
    "float16, LossScale": (jnp.float16, loss_scaled),
}
RIVALS = {
    "plain bfloat16": "StochasticRounding",
    "bfloat16 state": "optax.adamw",
    "int8 state": "rollfast.adamw8",
}


def main(argv=None):
    quick = harness.is_quick(__doc__, argv)
    names = ["float32", "bfloat16 state", "int8 state"] if quick else SCHEMES
    groups = {SCHEMES[name][0]: {} for name in names}
    for name in names:
        dtype, wrap = SCHEMES[name]
        groups[dtype][name] = wrap(eqopt.AdamW(1e-3))
    groups[jnp.bfloat16]["optax.adamw"] = optax.adamw(1e-3)
    if not quick:
        from rollfast.optim.adam8 import adamw8

        groups[jnp.bfloat16]["rollfast.adamw8"] = adamw8(1e-3)

    rows = []
    for dtype, opts in groups.items():
        params = harness.transformer(quick, dtype)
        results = harness.measure(opts, params, calls=4, rounds=1 if quick else 11)
        for name, result in results.items():
            held = jnp.dtype(dtype).itemsize + result.state_bytes
            rival = results.get(RIVALS.get(name))
            ratio = f"{result.speed_over(rival):.2f}x {RIVALS[name]}" if rival else ""
            rows.append(
                (name, f"{held:.3f}", f"{result.temp_bytes:.2f}", result.ms, ratio)
            )
    columns = "scheme", "weights and state", "temporary", "ms", "speed"
    harness.show("AdamW: bytes a parameter, and step time", columns, rows)


if __name__ == "__main__":
    main()
