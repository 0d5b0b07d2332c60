"""Every example runs as a user would run it, passes its own `assert`, and saves a picture."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_example(path, as_users_run, tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib").use("Agg")
    pyplot = pytest.importorskip("matplotlib.pyplot")
    for package in ("sklearn", "statsmodels"):
        if package in path.read_text():
            pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    try:
        runpy.run_path(str(path), run_name="__main__")
    finally:
        pyplot.close("all")
    assert capsys.readouterr().out
    assert list(tmp_path.glob("*.png"))
