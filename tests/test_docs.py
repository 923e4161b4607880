"""Runs the Python examples of each page, in order and in one namespace, in a scratch folder."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import parallel_ad as pad

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in EXAMPLE.findall(page.read_text()):
        exec(compile(example, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([\w./-]+\.\w+)[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page_once():
    manual = (ROOT / "README.md").read_text("utf-8").rpartition("\n## Manual")[2]
    listed = re.findall(r"\]\(docs/([\w-]+\.md)\)", manual)
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))


def test_the_api_page_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs" / "api.md").read_text()))
    packages = [value for name in pad.__all__ if inspect.ismodule(value := getattr(pad, name))]
    assert {name for package in (pad, *packages) for name in package.__all__} - listed == set()


def test_the_graphs_on_the_page_of_design_are_current(capsys):
    text = (ROOT / "docs" / "design.md").read_text("utf-8")
    exec("\n".join(EXAMPLE.findall(text)), {})
    printed, graphs = capsys.readouterr().out, re.findall(r"```text\n(.*?)```", text, re.DOTALL)
    assert len(graphs) == 3
    assert [graph for graph in graphs if graph not in printed] == []


def test_the_examples_for_contributors_run():
    """In a process of their own, since they register operations."""
    source = "\n".join(EXAMPLE.findall((ROOT / "CONTRIBUTING.md").read_text("utf-8")))
    source += """
from parallel_ad.transforms.pullbacks import derive
graph, _ = derive(lambda x: [np.exp(np.negative(-x))], [np.ones(2)])
(*_, last) = drop_double_negation(graph).steps
assert list(last.inputs) == list(graph.inputs)
"""
    subprocess.run([sys.executable, "-c", source], check=True, cwd=ROOT)
