"""The package as a whole: its layers, its import, and its types in a user's file."""

import ast
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "_typing",
    "_numerics",
    "_fields",
    "_optax.states",
    "_model",
    "_protocol",
    "control",
    "_optax",
    "_bases",
    "extend select schedules",
    "_precision",
    "tree",
    "_inspect _surgery _checkpoint",
    "_combinators _transforms _wrappers",
    "_optimizers",
    "_recipe",
    "_solve",
    "_train",
    "compat testing",
    "__init__",
]
RANKS = {name: i for i, names in enumerate(LAYERS) for name in names.split()}
UPWARD = {
    # A matrix optimizer's default fallback is AdamW, which is written on these bases.
    # It is looked up when it is first used, so the import makes no cycle.
    ("_bases.matrix", "__init__"),
}
ALGORITHMS = "_optimizers", "_transforms", "_wrappers"
MATHS = "_numerics", "_fields"
# Five choose leaves or their places, and MultiSteps codes its own accumulator.
EXCEPTIONS = (
    "flatten",
    "freeze",
    "masked",
    "offload",
    "shard_state",
    "multi_steps",
    "proximal",
)

USER = """
import equinox as eqx
import jax
import eqopt

model = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))
opt = eqopt.AdamW(1e-3, b2=0.95, weight_decay=0.1, mask=eqopt.select.matrices)
reveal_type(opt.step(model, model, opt.init(model)))
frozen = eqopt.Freeze(opt, eqopt.select.path("layers.0"))
reveal_type(frozen.init(model))
outer = eqopt.MultiSteps(eqopt.Chain(eqopt.Clip(1.0), eqopt.Muon(0.02)), 4)
reveal_type(outer.update(model, outer.init(model), model)[1])
reveal_type(eqopt.eval_params(opt, opt.init(model), model))
reveal_type(eqopt.load("file", model))
eqopt.AdamW(eqopt.schedules.WarmupCosine(1e-3, 10, 100), weight_dcay=0.1)
"""


def imported(source, package):
    """The modules of eqopt that `source` imports. The package itself is `__init__`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            origin = importlib.util.resolve_name(relative, package)
            names = [f"{origin}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            top, *parts = name.split(".")
            if top == "eqopt":
                yield ".".join(parts) if parts and is_module(parts[0]) else "__init__"


def is_module(name):
    return any((ROOT / "eqopt" / file).exists() for file in (name, f"{name}.py"))


def imports():
    """Each module of the package, and each name that it imports, without `eqopt.`."""
    for path in ROOT.glob("eqopt/**/*.py"):
        *package, _ = parts = path.relative_to(ROOT).with_suffix("").parts
        for target in imported(path.read_text(), ".".join(package)):
            yield ".".join(parts[1:]), target


def rank(module):
    folder, *rest = module.split(".")
    return RANKS.get(".".join([folder, *rest[:1]]), RANKS[folder])


def test_imports_point_one_way():
    upward = {pair for pair in imports() if rank(pair[1]) > rank(pair[0])}
    assert upward - UPWARD == set()


@pytest.mark.parametrize(
    "line",
    [
        "import eqopt",
        "import jax, eqopt._train.run as run",
        "from eqopt import AdamW",
        "from eqopt._train import run",
        "from .. import AdamW",
        "from .. import _numerics, compat",
        "def later():\n    from .._optimizers.adam import AdamW",
    ],
)
def test_every_way_to_import_a_higher_layer_is_seen(line):
    assert max(map(rank, imported(line, "eqopt._bases"))) > rank("_bases")


def test_algorithms_import_only_extend_and_shared_maths():
    public = "extend", "control", "select", "tree", "_combinators.chain.Chain"
    allowed = (*public, "_typing", *ALGORITHMS, *MATHS)
    private = {
        module
        for module, target in imports()
        if module.startswith(ALGORITHMS) and not target.startswith(allowed)
        if (module, target) not in UPWARD
    }
    assert private == {f"_wrappers.{name}" for name in EXCEPTIONS}


def test_importing_starts_no_backend():
    # JAX refuses this setting once a backend has started.
    setting = "jax.config.update('jax_num_cpu_devices', 3)"
    code = f"import jax; from eqopt import *; {setting}"
    command = [sys.executable, "-c", f"{code}; print(jax.device_count('cpu'))"]
    assert subprocess.check_output(command, text=True) == "3\n"


def test_pyright_follows_a_users_types_and_flags_a_misspelt_keyword(tmp_path):
    (tmp_path / "user.py").write_text(USER)
    pyright = sys.executable, "-m", "pyright", "--outputjson", "--pythonpath"
    result = subprocess.run(
        [*pyright, sys.executable, "user.py"], cwd=tmp_path, capture_output=True
    )
    found = json.loads(result.stdout)["generalDiagnostics"]
    assert [x["message"].rpartition(" is ")[2] for x in found] == [
        '"tuple[MLP, AdamState]"',
        '"AdamState"',
        '"MultiStepsState"',
        '"MLP"',
        '"MLP"',
        'No parameter named "weight_dcay"',
    ]
