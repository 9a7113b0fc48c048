"""A run outlives its processes, its mesh and the release that saved it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file

import eqopt

from ..helpers import assert_close
from . import long_run
from .long_run import OPT, WINDOW, on_mesh, train, weights

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


@pytest.fixture
def checkpointer():
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        yield checkpointer


def run_jobs(*jobs, code=0):
    with contextlib.ExitStack() as stack:
        processes = []
        for job in jobs:
            command = [sys.executable, "-P", long_run.__file__, *map(str, job)]
            processes.append(subprocess.Popen(command, start_new_session=True))
            stack.callback(end, processes[-1])
        assert [process.wait(600) for process in processes] == [code] * len(jobs)


def end(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def unbroken(steps):
    model = jax.device_put(weights())
    return train(model, OPT.init(model), 0, steps)


def test_a_run_killed_20_times_ends_where_an_unbroken_one_does(tmp_path):
    run_jobs(("crash_often", tmp_path, 20))
    saved = [int(load_file(tmp_path / f"after-{i}")["step"]) for i in range(20)]
    assert saved == sorted(set(saved))
    assert any(step % WINDOW for step in saved)
    steps = saved[-1] + 2 * WINDOW
    resumed = long_run.fit(steps, checkpoint=tmp_path / "run")
    assert resumed[2]["step"].tolist() == list(range(1, steps + 1))
    assert eqx.tree_equal(resumed[:2], long_run.fit(steps)[:2])
    assert not list(tmp_path.glob(".run*"))


def test_a_signal_saves_the_step_and_epochs_resume_bit_for_bit(tmp_path):
    run_jobs(("interrupt", tmp_path))
    saved = [int(load_file(tmp_path / f"after-{i}")["step"]) for i in (5, 14, 17)]
    assert saved == [5, 14, 16]
    resumed = long_run.fit_epochs(checkpoint=tmp_path / "run")
    assert eqx.tree_equal(resumed, long_run.fit_epochs())


def test_two_processes_stop_and_resume_together(tmp_path):
    """Through files, and through Orbax, from which this one process goes on too."""
    stops = ("stop_together", -signal.SIGTERM), ("die_together", -signal.SIGKILL)
    for job, code in *stops, ("resume_together", 0):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        run_jobs(*((job, tmp_path, port, rank) for rank in range(2)), code=code)
    with long_run.manager(tmp_path) as manager:
        assert manager.all_steps() == [8, 11]
        *run, history = long_run.fit_together(P("x"), 15, checkpoint=manager)
    assert_close(run, list(unbroken(15)), 1e-5)
    assert history["step"].tolist() == list(range(1, 16))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_orbax_restores_onto_another_mesh(tmp_path, checkpointer, kind):
    model = on_mesh((4, 1), P("x"))
    saved = train(model, OPT.init(model), 0, 4)
    model = on_mesh((2, 2), P("y", "x"), kind)
    like = model, OPT.init(model)
    checkpointer.save(tmp_path / "orbax", saved)
    checkpointer.wait_until_finished()
    run = checkpointer.restore(tmp_path / "orbax", like)
    assert_close(run, saved, 0)
    for x, y in zip(jax.tree.leaves(run), jax.tree.leaves(like), strict=True):
        assert x.sharding == y.sharding
    grads = jax.tree.map(np.ones_like, weights())
    ends = []
    for model, state in run, saved:
        for _ in range(WINDOW):
            model, state = OPT.step(grads, model, state)
        ends.append(model)
    assert_close(*ends)


def test_orbax_keeps_a_migrated_and_compressed_state(tmp_path, checkpointer):
    opt = eqopt.CompressState(eqopt.Adam(0.1), "int8", 4, min_size=4)
    frozen, w = eqopt.Freeze(opt, eqopt.select.path("b")), jax.device_put(weights())
    w, state = frozen.step(w, w, frozen.init(w))
    state = eqopt.migrate(state, opt.init(w))
    like = eqopt.migrate(jax.tree.map(jnp.ones_like, frozen.init(w)), opt.init(w))
    checkpointer.save(tmp_path / "orbax", state)
    checkpointer.wait_until_finished()
    assert eqx.tree_equal(checkpointer.restore(tmp_path / "orbax", like), state)
    with pytest.raises(ValueError, match="start"):
        checkpointer.restore(tmp_path / "orbax", opt.init(w))


def test_a_file_of_format_version_1_is_loaded_and_stepped():
    """The file is from step 7, in mid-window, and `b` was frozen until step 3."""
    model = jax.device_put(weights())
    path = Path(__file__).parents[1] / "checkpoint" / "version_1.safetensors"
    loaded = eqopt.load(path, (model, OPT.init(model)))
    assert_close(train(*loaded, 7, 12), train(*long_run.unfrozen(), 7, 12), 1e-5)
