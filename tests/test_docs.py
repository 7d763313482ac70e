"""The code in the README, the manual, the notebooks and the docstrings runs."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import nbformat
import pandas
import pyro
import pytest
import torch
from nbclient import NotebookClient

import pyro_np as pnp
from tests.support import shorten_workloads, write_idx_files

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
DOCTEST_FILES = [path for path in sorted(ROOT.glob("pyro_np/**/*.py")) if ">>>" in path.read_text(encoding="utf-8")]


def assert_printed_values(code):
    """Rewrite each line `print(values)  # text` as an assertion that it prints exactly that text."""

    def to_assertion(match):
        return f"assert (_output := ' '.join(map(str, [{match[1]}]))) == {match[2]!r}, _output"

    return re.sub(r"print\((.*)\)  # (.*)", to_assertion, code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shorten_workloads(monkeypatch.setattr)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    exec(assert_printed_values("\n".join(blocks)), {})


def test_wrong_value_in_a_comment_is_detected():
    exec(assert_printed_values("print(1 + 1, 'a')  # 2 a"))
    with pytest.raises(AssertionError, match="2 a"):
        exec(assert_printed_values("print(1 + 1, 'a')  # 3 a"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_draws_a_figure(path, tmp_path, monkeypatch):
    write_idx_files(tmp_path, "FashionMNIST")
    (tmp_path / "LynxHare.txt").write_text("".join(f"{1845 + index} {index % 7} {index % 9}\n" for index in range(91)))
    monkeypatch.setenv("PYRO_NP_DATA", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(path, 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import tests.support; tests.support.shorten_workloads()"))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("path", DOCTEST_FILES, ids=lambda path: path.stem)
def test_docstring_examples_pass(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    results = doctest.testmod(module, extraglobs=dict(pandas=pandas, pnp=pnp, pyro=pyro, torch=torch))
    assert results.attempted
    assert not results.failed


def test_public_classes_and_functions_have_docstrings():
    for module in pnp, pnp.data, pnp.guides, pnp.nn, pnp.plot:
        for name in module.__all__:
            member = getattr(module, name)
            if inspect.isclass(member) or inspect.isfunction(member):
                assert member.__doc__, name
