"""The manual's six classes are public, and pass every check."""

import ast
import subprocess
import sys

import pytest

import eqopt
from tests.helpers import mlp
from tests.test_docs import ROOT, blocks

BLOCKS = blocks(ROOT / "docs/writing.md")
CLASSES = BLOCKS[1:7]
BUILDS = {
    "SoftSign": lambda cls: cls(0.01),
    "UnitRows": lambda cls: cls(0.02),
    "AdaNorm": lambda cls: cls(0.5),
    "Compand": lambda cls: eqopt.Chain(cls(), eqopt.SGD(0.1)),
    "SkipJumps": lambda cls: cls(eqopt.SGD(0.1)),
    "Leash": lambda cls: cls(eqopt.SGD(0.1), length=0.2),
}


@pytest.fixture(scope="module")
def page():
    exec("\n".join(BLOCKS[:8]), names := {"__name__": __name__})
    return names


@pytest.mark.parametrize("code", CLASSES, ids=BUILDS)
def test_it_uses_no_private_name(code):
    used = [x.attr for x in ast.walk(ast.parse(code)) if isinstance(x, ast.Attribute)]
    assert [name for name in used if name.startswith("_")] == []


@pytest.mark.parametrize("name", BUILDS)
def test_it_keeps_the_contract(name, page):
    assert eqopt.testing.check_optimizer(BUILDS[name](page[name])) == []


def test_they_show_in_the_tools(page):
    opt, model = page["opt"], mlp()
    assert all(name in str(eqopt.describe(opt, model)) for name in BUILDS)
    found = eqopt.metrics(opt, opt.init(model))
    assert {"skipped", "total_norm/default/fallback", "learning_rate/0"} <= found.keys()


def test_they_pass_pyright(tmp_path):
    (tmp_path / "user.py").write_text("\n".join(BLOCKS))
    command = sys.executable, "-m", "pyright", "--pythonpath", sys.executable, "user.py"
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
