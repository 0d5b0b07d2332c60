"""Imports point one way, and importing has no side effects."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import gaussjax

PACKAGE = Path(gaussjax.__file__).parent
FILES = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py"))
# Each may import from itself and from those before it.
LAYERS = [
    "core",
    "linalg",
    "structures",
    "gaussians",
    "systems",
    "training",
    "plot",
    "numpyro",
    "testing",
    "__init__",
]


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "Imports are absolute."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("file", FILES)
def test_imports_point_down_and_none_is_inside_a_function(file):
    tree = ast.parse((PACKAGE / file).read_text(encoding="utf-8"))
    layer = file.split("/")[0].removesuffix(".py")
    used = {
        f"{name}.__init__".split(".")[1]
        for name in imported(tree)
        if name.split(".")[0] == "gaussjax"
    }
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    assert [name for function in functions for name in imported(function)] == []


KINDS = {kind.__name__ for kind in gaussjax.Structure.__subclasses__()}


@pytest.mark.parametrize("file", [file for file in FILES if not file.startswith("structures/")])
def test_nothing_above_the_structures_tests_for_a_kind(file):
    for node in ast.walk(ast.parse((PACKAGE / file).read_text(encoding="utf-8"))):
        called = getattr(getattr(node, "func", None), "id", None)
        is_type_of = isinstance(node, ast.Compare) and "type(" in ast.unparse(node)
        if called in ("isinstance", "issubclass") or is_type_of or isinstance(node, ast.MatchClass):
            names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
            assert not names & KINDS, ast.unparse(node)


IMPORT = """
import sys

import jax

before = dict(jax.config.values)
import gaussjax

changed = {name for name, value in before.items() if jax.config.values[name] != value}
assert not changed, changed
assert not {"matplotlib", "numpyro", "pandas"} & set(sys.modules)
# JAX refuses this once a backend exists.
jax.config.update("jax_num_cpu_devices", 3)
assert len(jax.devices("cpu")) == 3
"""


def test_importing_changes_no_setting_and_starts_no_backend():
    result = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
