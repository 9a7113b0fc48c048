import contextlib
import functools
import gc
import os

import hypothesis
import jax
import jax.experimental
import jax.extend.backend
import jaxtyping
import pytest

from tests.platforms import as_on

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# The tests run tiny programs once or twice, so their time is all tracing and compiling.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
flags = "--xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__[:2] == (0, 10):  # whose newer emitters compile half as fast
    flags += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", flags)
gc.set_threshold(100_000)
if jax.__version_info__ < (0, 8):
    jax.enable_x64 = jax.experimental.enable_x64
else:  # before, this also forbade a Python complex or a power of a Python float
    jax.config.update("jax_numpy_dtype_promotion", "strict")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--whole", action="store_true", help="run the grids in full")
    parser.addoption(
        "--as-on", choices=["cuda", "tpu"], help="emulate its forms and its products"
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--whole"):
        items[:] = [item for item in items if not item.get_closest_marker("whole")]


def pytest_configure(config):
    config.addinivalue_line("markers", "whole: outside the sample of a grid")
    # A folder for each worker, since JAX's cache is not safe for two writers.
    folder = config.rootpath / ".pytest_cache" / f"jax-{jax.__version__}"
    worker = os.environ.get("PYTEST_XDIST_WORKER", "gw0")
    jax.config.update("jax_compilation_cache_dir", str(folder / worker))
    examples = [path.stem for path in config.rootpath.glob("examples/*.py")]
    jaxtyping.install_import_hook(examples, "beartype.beartype")


@pytest.fixture(autouse=True, scope="session")
def _platform(request):
    """With one GPU, meshes and the programs that tests start use the four CPUs."""
    platform = request.config.getoption("--as-on")
    with pytest.MonkeyPatch.context() as patch:
        if jax.device_count() < 4:
            on_cpus = functools.partial(jax.make_mesh, devices=jax.devices("cpu"))
            patch.setattr(jax, "make_mesh", on_cpus)
            patch.setenv("JAX_PLATFORMS", "cpu")
        with as_on(platform) if platform else contextlib.nullcontext():
            yield


@pytest.fixture
def usual_promotion():
    """For users' programs, which rely on JAX's defaults."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def _free_compiled_programs():
    """Each holds memory maps, and a process that has too many of those crashes."""
    yield
    if len(jax.extend.backend.get_backend().live_executables()) > 500:
        jax.clear_caches()
