"""Everything that a contributor runs. `nox -l` lists it."""

import sys
import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.error_on_missing_interpreters = True
nox.options.sessions = ["lint", "typecheck", "tests"]

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
PYTEST = "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal", "-q"
BENCHMARKS = [
    "steps",
    "leaves",
    "zoo",
    "matrix",
    "precision",
    "precision_loss",
    "memory",
    "race",
    "race_transformer",
    "sweep_speed",
    "loops",
    "watching",
    "solvers",
]
CORE = [
    "tests/clients/test_diffrax.py",
    "tests/clients/test_flax.py",
    "tests/clients/test_numpyro.py",
    "tests/clients/test_optimistix.py",
    "tests/combinators",
    "tests/defaults/test_rounding.py",
    "tests/defaults/test_shards.py",
    "tests/core",
    "tests/optimizers/test_sgd_adam.py",
    "tests/test_compat.py",
    "tests/test_control.py",
    "tests/test_sharding.py",
    "tests/checkpoint/test_checkpoint.py",
    "tests/train/test_make_step.py",
    "tests/wrappers/test_freeze.py",
    "tests/wrappers/test_offload.py",
    "tests/wrappers/test_skipping.py",
    "tests/test_platforms.py::test_the_forms_agree_on_runs_with_dropped_steps",
    *(
        f"tests/test_contract.py::test_contract[{name}-{point}]"
        for name, points in {"AdamW": range(1, 14), "Muon": (1, 3, 7)}.items()
        for point in points
    ),
]


def install(session: nox.Session, *groups: str, pins: tuple[str, ...] = ()) -> None:
    session.install("-e", ".", *nox.project.dependency_groups(PROJECT, *groups), *pins)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, on the newest JAX that this Python takes."""
    install(session, "test")
    session.run(*PYTEST, *session.posargs)


@nox.session
def whole(session: nox.Session) -> None:
    """Run the tests, with every cell of the grids that `tests` samples."""
    install(session, "test")
    session.run(*PYTEST, "--whole", *session.posargs)


@nox.session(python="3.11")
def oldest(session: nox.Session) -> None:
    """Run the core tests and the Optax clients at the lower bounds."""
    pins = tuple(x.replace(">=", "==") for x in PROJECT["project"]["dependencies"])
    install(session, "test", "clients", pins=pins)
    session.run(*PYTEST, *(session.posargs or CORE))


@nox.session(python="3.11")
def clients(session: nox.Session) -> None:
    """Run the tests with Flax, Haliax and other libraries, on a JAX that they take."""
    install(session, "test", "clients", "haliax")
    session.run(*PYTEST, "tests/clients", *session.posargs)


@nox.session(python="3.11", venv_backend="virtualenv")
def loaders(session: nox.Session) -> None:
    """Resume `fit` on real loaders of PyTorch, torchdata and Grain."""
    install(session, "test", "loaders")
    session.run("pytest", "-q", "tests/loaders", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code."""
    session.install(*nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def typecheck(session: nox.Session) -> None:
    """Run pyright on the source, and check that the public API is fully typed."""
    install(session, "typecheck")
    session.run("pyright")
    session.run("pyright", "--verifytypes", "eqopt", "--ignoreexternal", silent=True)


@nox.session
def demo(session: nox.Session) -> None:
    """Train the example transformer. Arguments go after `--`."""
    install(session)
    session.run("python", "examples/train_gpt.py", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Print every figure in the docs, or those of the benchmarks named after `--`."""
    install(session, "bench")
    for name in session.posargs or BENCHMARKS:
        session.run("python", f"examples/benchmarks/{name}.py")


@nox.session(python="3.13")
def compiled(session: nox.Session) -> None:
    """Count the bytes, kernels and branches of steps compiled for an absent H100."""
    install(session, "compiled")
    session.run("python", "examples/benchmarks/compiled.py")


@nox.session
def gpu(session: nox.Session) -> None:
    """On an NVIDIA GPU, print the timed tables, with PyTorch's, and run the tests."""
    install(session, "test", "bench", "gpu")
    # JAX must fail if it finds no GPU, and leave memory for PyTorch and the workers.
    session.env.update(JAX_PLATFORMS="cuda,cpu", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    for name in "steps", "pytorch", "zoo", "matrix", "precision":
        session.run("python", f"examples/benchmarks/{name}.py")
    session.run(*PYTEST, *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/."""
    install(session, "docs")
    session.run("mkdocs", "build", "--strict", env={"NO_MKDOCS_2_WARNING": "1"})


@nox.session
def package(session: nox.Session) -> None:
    """Install the wheel, the sdist and the last commit, and train with each."""
    session.install("uv")
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run("uv", "build", "--quiet", "--out-dir", "dist", ROOT)
        sources = [*Path("dist").glob("eqopt-*"), f"eqopt @ git+{ROOT.as_uri()}"]
        for i, source in enumerate(sources):
            python = Path(f"env{i}", "bin", "python")
            session.run("uv", "venv", "--quiet", "-p", sys.executable, f"env{i}")
            session.run("uv", "pip", "install", "--quiet", "-p", python, source)
            session.run(python, "-I", ROOT / "examples/first_steps.py", external=True)


@nox.session(python="3.11", venv_backend="virtualenv")
def references(session: nox.Session) -> None:
    """Record the PyTorch optimizers' trajectories that the tests compare with."""
    session.install(*nox.project.dependency_groups(PROJECT, "references"))
    session.install(
        "--no-deps",
        "--ignore-requires-python",
        "-r",
        "tests/references/requirements.txt",
    )
    session.run("python", "tests/references/record.py")
    session.run("python", "tests/references/record_torchjd.py")
    session.run("python", "tests/references/record_pytorch.py")
    clones = session.posargs or [session.create_tmp()]
    session.run("python", "tests/references/record_pretraining.py", *clones)
