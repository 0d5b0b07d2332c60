"""The Python blocks of the README and of each manual page run, in order, in one namespace."""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
PAGES = [
    path
    for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if "```python" in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_page(path, as_users_run, tmp_path, monkeypatch):
    text = path.read_text(encoding="utf-8")
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python")
    code = "".join(block[2] for block in blocks)
    if "matplotlib" in code or "gaussjax.plot" in code:
        pytest.importorskip("matplotlib").use("Agg")
    for package in ("flax", "numpyro", "orbax", "pandas", "scipy", "sklearn", "statsmodels"):
        if re.search(rf"\b(import|from) (gaussjax\.)?{package}\b", code):
            # Flax can lag the newest JAX, and then fails on import.
            pytest.importorskip(package.replace("flax", "flax.nnx"), exc_type=ImportError)
    monkeypatch.chdir(tmp_path)
    # Dataclasses and pickles look up the module that defined a class.
    page = types.ModuleType("manual_page")
    monkeypatch.setitem(sys.modules, page.__name__, page)
    for block in blocks:
        # The padding makes a traceback give the page's own line numbers.
        padding = "\n" * text.count("\n", 0, block.start(2))
        exec(compile(padding + textwrap.dedent(block[2]), path, "exec"), vars(page))


def test_every_shortcut_names_a_test_that_exists():
    text = (ROOT / "docs" / "numerics.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| .*", text.partition("## Shortcuts")[2].partition("\n## ")[0], re.M)
    named = [re.findall(r"`(test_\w+)`", row) for row in rows if not row.startswith("| Shortcut")]
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/test_*.py"))
    assert len(named) > 50 and all(named)
    assert [name for row in named for name in row if f"def {name}(" not in sources] == []
