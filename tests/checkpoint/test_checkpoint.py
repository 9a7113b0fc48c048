import errno
import json
import os
import stat
import subprocess
import sys
import zlib
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from eqopt import Adam, Freeze, load, save
from eqopt._protocol.starts import with_starts
from eqopt._protocol.state import AbstractCountedState
from tests.helpers import lenient


class Fast(eqx.Module):
    mu: object


class Slow(eqx.Module):
    mu: object


class Counted(AbstractCountedState):
    inner: object


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@lenient
def build(seed):
    model = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(seed))
    arrays = eqx.filter(model, eqx.is_array)
    _, adam = optax.adam(0.1).update(arrays, optax.adam(0.1).init(arrays))
    return model, (Fast(arrays), adam, None)


@pytest.mark.parametrize("abstract", [False, True])
def test_round_trip(path, abstract):
    save(str(path), build(0))
    like = eqx.filter_eval_shape(build, 1) if abstract else build(1)
    assert eqx.tree_equal(load(path, like), build(0), typematch=True)


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@pytest.mark.parametrize(
    "dtype",
    [
        "int8",
        "uint32",
        "bfloat16",
        "float16",
        "float64",
        "complex64",
        "complex128",
        "float8_e4m3fn",
    ],
)
def test_every_bit_of_every_dtype(path, dtype, shape):
    dtype = jnp.dtype(dtype)
    bits = np.random.default_rng(0).bytes(dtype.itemsize * int(np.prod(shape)))
    with jax.enable_x64():
        x = jax.device_put(np.frombuffer(bits, dtype).reshape(shape))
        save(path, x)
        y = load(path, jax.ShapeDtypeStruct(shape, dtype))
    assert (y.dtype, y.shape, np.asarray(y).tobytes()) == (dtype, shape, bits)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys(path, impl):
    def keys(seed):
        return jax.random.split(jax.random.key(seed, impl=impl))

    save(path, keys(0))
    for like in keys(1), jax.eval_shape(keys, 1):
        assert (load(path, like) == keys(0)).all()


def test_numpy_stays_numpy_and_other_leaves_come_from_like(path):
    strided = np.arange(6.0).reshape(2, 3).T
    save(path, [strided, np.int64(4), np.array([True]), "old", 1.0])
    result = load(path, [np.zeros((3, 2)), np.int64(0), np.array([False]), "new", 2.0])
    expected = [strided, np.int64(4), np.array([True]), "new", 1.0]
    assert eqx.tree_equal(result, expected, typematch=True)


@pytest.mark.parametrize("tree", [None, {}, [None, "text"]])
def test_trees_without_arrays(path, tree):
    save(path, tree)
    assert load(path, tree) == tree


def test_loaded_arrays_can_be_donated(path):
    save(path, jnp.ones(1024))
    x = load(path, jnp.zeros(1024))
    assert (jax.jit(jnp.negative, donate_argnums=0)(x) == -1).all()
    assert (load(path, jnp.zeros(1024)) == 1).all()


@pytest.mark.parametrize("x", [500, -(10**30), True, -0.1, 1e300, np.inf, 1 - 2j])
def test_python_numbers_are_kept(path, x):
    save(path, {"step": x, "nan": np.nan, "unwanted": 1})
    found = load(path, {"step": 0, "nan": 0.0, "unwanted": None, "new": 7})
    assert np.isnan(found.pop("nan"))
    assert repr(found) == repr({"new": 7, "step": x, "unwanted": None})
    assert load(path, 0, prefix="step") == x


def test_no_flipped_bit_changes_what_is_loaded(path):
    tree, refused = {"w": np.arange(3, dtype="f4"), "step": 500}, 0
    save(path, tree)
    whole = path.read_bytes()
    for i in range(len(whole)):
        damaged = bytearray(whole)
        damaged[i] ^= 1 << i % 3
        path.write_bytes(damaged)
        try:
            assert eqx.tree_equal(load(path, tree | {"step": 0}), tree)
        except ValueError:
            refused += 1
    assert refused > 0.95 * len(whole)
    with pytest.raises(ValueError, match="`w` does not match its checksum"):
        load(path, tree)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    save("~/run", 5)
    assert os.listdir(tmp_path) == ["home"] and load("~/run", 0) == 5


def test_a_folder_that_cannot_be_flushed_is_saved_to(path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    save(path, 5)
    assert load(path, 0) == 5


def test_the_format_is_version_3(path):
    one, two, three, four, five = (np.array(i, "i4") for i in range(1, 6))
    tree = {"a.b": one, "a": {"b": two}, "c": {0: three}, "d": {"0": Fast([four])}}
    save(path, tree | {"__metadata__": five, "n": 0.5})
    expected = {"'a.b'": 1, "a.b": 2, "c.0": 3, "d.'0'.mu.0": 4, "'__metadata__'": 5}
    assert load_file(path) == expected
    with safe_open(path, "np") as file:
        metadata = {key: json.loads(text) for key, text in file.metadata().items()}
    del metadata["header_checksum"]
    assert metadata == {
        "eqopt_format": 3,
        "numbers": {"n": "0.5"},
        "checksums": {name: zlib.crc32(np.int32(x)) for name, x in expected.items()},
        "classes": {"d.'0'": "Fast"},
        "arrays": dict.fromkeys(expected, "int32[]"),
        "groups": {},
        "starts": {},
        "joined": {},
    }


def test_classes_are_compared_by_name(path):
    class Fast(eqx.Module):
        mu: object

    save(path, globals()["Fast"](jnp.ones(())))
    assert load(path, Fast(jnp.zeros(()))).mu == 1


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (Slow({"w": np.ones(2, "f4")}), "`0`: Fast in the file, Slow in `like`"),
        (Fast({"w": np.ones(3, "f4")}), r"`0.mu.w`: float32\[2\] .*, float32\[3\] in"),
        (Fast({"w": np.ones(2, "f2")}), r"`0.mu.w`: float32\[2\] .*, float16\[2\] in"),
        (Fast({"w": None}), r"`0.mu.w`: float32\[2\] in the file, nothing in"),
        (Fast([np.ones(2, "f4")] * 9), "(?s)`0.mu.0`: nothing in the.*and 5 more"),
    ],
)
def test_a_mismatch_names_the_path(path, like, message):
    save(path, [Fast({"w": jnp.ones(2)})])
    with pytest.raises(ValueError, match=message):
        load(path, [like])


def test_bad_files_are_refused(path):
    x = np.ones(100, "f4")
    with pytest.raises(FileNotFoundError, match=path.name):
        load(path, x)
    save(path, x)
    whole = path.read_bytes()
    for size in 0, 4, 20, len(whole) - 1:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="cut short"):
            load(path, x)
    save_file({"": x}, path)
    with pytest.raises(ValueError, match="not written by"):
        load(path, x)
    save_file({"": x}, path, {"eqopt_format": "4"})
    with pytest.raises(ValueError, match="format version 4"):
        load(path, x)


def test_bad_saves_are_refused(path):
    with pytest.raises(TypeError, match="`w` is abstract"):
        save(path, {"w": jax.ShapeDtypeStruct((2,), "float32")})
    with pytest.raises(IsADirectoryError, match="`path`"):
        save(path.parent, jnp.ones(2))
    assert os.listdir(path.parent) == []


def test_a_failed_write_leaves_the_old_file(path):
    resource = pytest.importorskip("resource")
    save(path, np.ones(2))
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    # As on a full disk, the write fails part of the way through.
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match="as it was"):
            save(path, np.ones(2**18))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == old
    assert os.listdir(path.parent) == [path.name]


def test_save_clears_what_a_kill_left_and_makes_an_ordinary_file(tmp_path):
    path = tmp_path / "new" / "run[1]"
    save(path, None)
    (path.parent / ".run[1].saving-abc").mkdir()
    save(path, None)
    assert os.listdir(path.parent) == [path.name]
    (tmp_path / "ordinary").touch()
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


STARTS = [None, {"layers.0.weight": 5, "b": 7}, {"c": 1}]


@pytest.mark.parametrize("saved", STARTS)
@pytest.mark.parametrize("fresh", STARTS)
def test_start_comes_from_the_file(path, saved, fresh):
    def state(count, start):
        count, start = jax.tree.map(jnp.int32, (count, start))
        inner = Counted(None, count=count, start=start)
        return {"opt": Fast(Counted([inner], count=count, start=start))}

    save(path, state(9, saved))
    assert eqx.tree_equal(load(path, state(0, fresh)), state(9, saved))


def test_an_earlier_state_gains_the_starts_of_frozen_rows(path):
    w = jnp.ones((3, 2))
    opt = Freeze(Adam(0.1), np.array([[True], [False], [False]]))
    fresh = opt.init(w)
    save(path, with_starts(fresh, lambda *_: None))
    with safe_open(path, "np") as file:
        metadata = {k: file.metadata()[k] for k in ("classes", "arrays", "starts")}
    save_file(load_file(path), path, metadata | {"eqopt_format": "2", "groups": "{}"})
    assert len(load_file(path)) < len(jax.tree.leaves(fresh))
    assert eqx.tree_equal(load(path, fresh), fresh)


PLACED = """
import sys, jax, jax.numpy as jnp, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from eqopt import load, save

jax.config.update("jax_num_cpu_devices", 4)
path, x = sys.argv[1], np.arange(16, dtype="f4").reshape(4, 4)
for kind in AxisType.Auto, AxisType.Explicit:
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    rows, columns = NamedSharding(mesh, P("x")), NamedSharding(mesh, P(None, "x"))
    save(path, jax.device_put(x, rows))
    for like in (
        jax.device_put(0 * x, columns),
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=columns),
        jax.device_put(0 * x, jax.devices()[1]),
    ):
        y = load(path, like)
        assert y.sharding == like.sharding and (np.asarray(y) == x).all()
assert not load(path, jnp.zeros((4, 4))).committed
with jax.set_mesh(mesh):
    like = jax.eval_shape(jnp.negative, jax.device_put(x, columns))
    assert load(path, like).sharding == columns
"""


def test_arrays_are_placed_as_like_is(path):
    # The number of devices is fixed when JAX starts.
    command = [sys.executable, "-W", "error", "-c", PLACED, path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_prefix_loads_one_part_without_what_falls_in_its_holes(tmp_path):
    model, path = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(1)), tmp_path / "run"
    state = Adam(0.1).init(model)
    save(path, {"model": model, "model_2": jnp.ones(2), "state": state})
    fresh = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(2))
    assert eqx.tree_equal(load(path, fresh, prefix="model"), model)
    assert load(path, jnp.zeros(2), prefix="model_2").tolist() == [1, 1]

    def adapter(model):
        return eqx.filter(model, lambda x: eqx.is_array(x) and x.ndim == 1)

    loaded = load(path, adapter(fresh), prefix="model")
    assert eqx.tree_equal(loaded, adapter(model))
    with pytest.raises(ValueError, match="begin with 'model', 'model_2', 'state'"):
        load(path, fresh, prefix="mod")
    with pytest.raises(ValueError, match="does not fit"):
        load(path, fresh, prefix="state")


@pytest.mark.parametrize("call", [save, load])
@pytest.mark.parametrize("kind", [str, Path])
def test_a_url_is_refused(call, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="Orbax"):
        call(kind("gs://bucket/run"), jnp.ones(2))
    assert not list(tmp_path.iterdir())


def test_no_array_is_loaded_in_another_dtype(tmp_path):
    save(path := tmp_path / "run", {"w": np.ones(2)})
    with pytest.raises(ValueError, match="`w` is float64.*jax_enable_x64"):
        load(path, {"w": jax.ShapeDtypeStruct((2,), np.float64)})
    save(path, like := {"w": jnp.ones(2)})
    path.write_bytes(path.read_bytes().replace(b'"F32"', b'"I32"'))
    with pytest.raises(ValueError, match=r"`w` holds int32\[2\]"):
        load(path, like)


def test_a_misfit_says_how_to_load_a_part(tmp_path):
    path, model = tmp_path / "run", {"base": jnp.ones(2), "head": jnp.ones(3)}
    save(path, {"model": {**model, "base": None}, "step": jnp.zeros(())})
    with pytest.raises(ValueError, match="pass `prefix='model'`"):
        load(path, model)
    with pytest.raises(ValueError, match="checkpoint_frozen=False.*eqx.combine"):
        load(path, model, prefix="model")
