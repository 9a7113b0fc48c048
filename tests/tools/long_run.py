"""The training job of `test_long_runs.py`, which also starts it as a program."""

import os
import signal
import sys
import threading
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import eqopt

WINDOW = 3
OPT = eqopt.ApplyIfFinite(
    eqopt.MultiSteps(
        eqopt.Chain(
            eqopt.ClipByGlobalNorm(1.0),
            eqopt.Route(
                (eqopt.select.matrices, eqopt.AdamW(lambda n: 0.1 / (n + 5))),
                default=eqopt.SGD(0.1, 0.9),
            ),
        ),
        WINDOW,
    )
)


def weights():
    rng = np.random.default_rng(0)
    return {"w": rng.normal(size=(8, 4)).astype("f4"), "b": np.zeros(4, "f4")}


def batch(step):
    return np.random.default_rng(step).normal(size=(8, 8)).astype("f4")


def loss(model, x, key=None):
    x = x if key is None else eqx.nn.Dropout(0.1)(x, key=key)
    return jnp.mean((jnp.tanh(x @ model["w"] + model["b"]) - 0.5) ** 2)


def fit(steps, **options):
    key = jax.random.key(0)
    options |= dict(steps=steps, key=key, log_every=1, progress=False)
    return eqopt.fit(loss, weights(), OPT, batch, **options)


def train(model, state, start, stop, opt=OPT):
    step = eqopt.make_step(loss, opt)
    for i in range(start, stop):
        model, state, _ = step(model, state, batch(i))
    return model, state


def unfrozen():
    """What `version_1.safetensors` holds. Never write that file again."""
    model, opt = jax.device_put(weights()), eqopt.Freeze(OPT, eqopt.select.path("b"))
    model, state = train(model, opt.init(model), 0, 3, opt)
    return train(model, eqopt.migrate(state, OPT.init(model)), 3, 7)


def on_mesh(shape, spec, kind=AxisType.Auto):
    """The first weights, with the matrix split as `spec` says."""
    mesh = jax.make_mesh(shape, ("x", "y"), (kind, kind))
    specs = {"w": spec, "b": P()}
    return {
        name: jax.device_put(x, NamedSharding(mesh, specs[name]))
        for name, x in weights().items()
    }


def die_at_random(folder, seed):
    """Train with a checkpoint after each step, until a timer kills the process."""
    rng = np.random.default_rng(seed)
    kill = os.getpid(), signal.SIGKILL
    timer, calls = threading.Timer(rng.uniform(0, 0.02), os.kill, kill), []

    def arm(model, state, logs):
        calls.append(logs)
        if len(calls) == 2:  # everything is compiled, and one step has been saved
            timer.start()

    fit(10**6, checkpoint=folder / "run", checkpoint_every=1, callback=arm)


def crash_often(folder, times):
    """Fork each run before JAX has started, which saves importing it again."""
    jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    for seed in range(int(times)):
        if (pid := os.fork()) == 0:
            die_at_random(folder, seed)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
        (folder / f"after-{seed}").write_bytes((folder / "run").read_bytes())


def one_of_two(folder, port, rank):
    import orbax.checkpoint as ocp

    jax.config.update("jax_num_cpu_devices", 1)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    model = on_mesh((2, 1), P("x"))
    model, state = train(model, OPT.init(model), 0, 4)
    assert not state.inner_state.acc_grads["w"].is_fully_addressable
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", (model, state))


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)  # as in the tests
    jax.config.update("jax_default_matmul_precision", "highest")
    job, folder, *arguments = sys.argv[1:]
    {"crash": crash_often, "two": one_of_two}[job](Path(folder), *arguments)
