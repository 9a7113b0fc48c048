"""The training job of `test_long_runs.py`, which also starts it as a program."""

import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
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
    return jnp.mean((jnp.tanh(x @ model["w"] + model["b"][None]) - 0.5) ** 2)


def fit(steps, **options):
    key = jax.random.key(0)
    options |= dict(steps=steps, key=key, log_every=1, progress=False)
    return eqopt.fit(loss, weights(), OPT, batch, **options)


class Shuffled:
    """A loader of 7 batches, in a new order each epoch."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return map(batch, self.rng.permutation(7))


def fit_epochs(**options):
    options |= dict(epochs=4, key=jax.random.key(0), progress=False)
    return eqopt.fit(loss, weights(), OPT, Shuffled(), **options)


def signal_at(step, number):
    """A callback that sends its own process a signal."""

    def send(model, state, logs):
        if logs["step"] == step:
            os.kill(os.getpid(), number)

    return send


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


def interrupt(folder):
    """Stop one run three times: within an epoch, at the end of one, and by a kill."""
    stops = (5, signal.SIGINT), (14, signal.SIGTERM), (17, signal.SIGKILL)
    for step, number in stops:
        if (pid := os.fork()) == 0:
            try:
                fit_epochs(
                    checkpoint=folder / "run",
                    checkpoint_every=8,
                    log_every=1,
                    callback=signal_at(step, number),
                )
            except KeyboardInterrupt:
                os._exit(130)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code == (130 if number == signal.SIGINT else -number)
        (folder / f"after-{step}").write_bytes((folder / "run").read_bytes())


def crash_often(folder, times):
    """Fork each run before JAX has started, which saves importing it again."""
    for seed in range(int(times)):
        if (pid := os.fork()) == 0:
            die_at_random(folder, seed)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
        (folder / f"after-{seed}").write_bytes((folder / "run").read_bytes())


def join(port, rank):
    jax.config.update("jax_num_cpu_devices", 1)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )


def fit_together(spec, steps=11, **options):
    """On two processes, with the rows and `aux` split between them."""
    model = on_mesh((2, 1), spec)
    rows = NamedSharding(model["w"].sharding.mesh, P("x"))
    return eqopt.fit(
        lambda model, x: (loss(model, x), 2 * x),
        model,
        OPT,
        lambda step: jax.device_put(batch(step), rows),
        steps=steps,
        has_aux=True,
        log_every=1,
        progress=False,
        **options,
    )


def stop_together(folder, port, rank):
    """One process gets each signal, and both must save and end."""
    join(port, rank)
    with contextlib.suppress(KeyboardInterrupt):
        callback = signal_at(4, signal.SIGINT) if rank == "1" else None
        fit_together(P(), checkpoint=folder / "replicated", callback=callback)
        raise AssertionError("Ctrl-C did not end the run")
    callback = signal_at(5, signal.SIGTERM) if rank == "0" else None
    fit_together(P("x"), checkpoint=folder / "split", callback=callback)


def manager(folder):
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    return ocp.CheckpointManager(folder / "orbax", options=options)


def die_together(folder, port, rank):
    """Both are killed at step 6, two steps after Orbax has saved."""

    def die(model, state, logs):
        if logs["step"] == 6:
            assert not state.inner_state.acc_grads["w"].is_fully_addressable
            while not (folder / "orbax" / "4").exists():
                time.sleep(0.01)
            multihost_utils.process_allgather(np.int32(0))
            os.kill(os.getpid(), signal.SIGKILL)

    join(port, rank)
    fit_together(P("x"), checkpoint=manager(folder), checkpoint_every=4, callback=die)


def resume_together(folder, port, rank):
    def note(model, state, logs):
        steps.append(logs["step"])

    join(port, rank)
    with manager(folder) as orbax:
        for checkpoint, spec, first in (
            (folder / "replicated", P(), 5),
            (folder / "split", P("x"), 6),
            (orbax, P("x"), 5),
        ):
            steps, saving = [], dict(checkpoint=checkpoint, checkpoint_every=4)
            *resumed, history = fit_together(spec, callback=note, **saving)
            *unbroken, whole = fit_together(spec)
            assert steps[0] == first and eqx.tree_equal(history, whole)
            for x, y in zip(*map(jax.tree.leaves, (resumed, unbroken)), strict=True):
                assert np.array_equal(x.addressable_data(0), y.addressable_data(0))


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)  # as in the tests
    job, folder, *arguments = sys.argv[1:]
    if job in ("crash_often", "interrupt"):  # one writer at a time
        jax.config.update("jax_compilation_cache_dir", f"{folder}/cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    globals()[job](Path(folder), *arguments)
