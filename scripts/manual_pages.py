"""MkDocs hooks that add the navigation, the top-level pages, docstrings and linked files."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

import parallel_ad

ROOT = Path(__file__).resolve().parents[1]
#: The Markdown files beside docs/, with their names in the manual.
ROOT_PAGES = {file.name: file.name for file in ROOT.glob("*.md")} | {"README.md": "index.md"}
OUT_OF_DOCS = re.compile(r"\]\(\.\./([\w./-]+)(?=[#)])")
ROW = re.compile(r"^\| \[(.+?)\]\((?:docs/)?(.+?)\)", re.MULTILINE)


def on_config(config: MkDocsConfig) -> None:
    """Each table under the README's "Manual" is a section of the navigation."""
    tables = _read("README.md").rpartition("\n## Manual")[2].strip().split("\n\n")
    sections = {
        table.split("|")[1].strip(): [
            {title.replace("`", ""): page} for title, page in ROW.findall(table)
        ]
        for table in tables
    }
    sections["Docstrings"] = [{x.__name__: _module_page(x)} for x in _public_modules(parallel_ad)]
    config.nav = [{"Overview": "index.md"}, *({name: pages} for name, pages in sections.items())]


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name, page in ROOT_PAGES.items():
        text = re.sub(r"\]\((?!http|#)", "](../", _read(name)).replace("](../docs/", "](")
        files.append(File.generated(config, page, content=text))
    texts = (page.content_string for page in files.documentation_pages())
    for name in {name for text in texts for name in OUT_OF_DOCS.findall(text)} - set(ROOT_PAGES):
        page, unlisted = _file_page(name), InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, page, content=_listing(name), inclusion=unlisted))
    for module in _public_modules(parallel_ad):
        files.append(File.generated(config, _module_page(module), content=_reference(module)))


def on_page_markdown(markdown: str, **_: object) -> str:
    return OUT_OF_DOCS.sub(lambda link: f"]({_file_page(link[1])}", markdown)


def _read(name: str) -> str:
    return (ROOT / name).read_text(encoding="utf-8")


def _file_page(name: str) -> str:
    """The manual's page for a file or folder outside docs/."""
    return ROOT_PAGES.get(name, f"files/{name.rstrip('/')}.md")


def _listing(name: str) -> str:
    path = ROOT / name
    return f"# {name}\n" + "".join(
        f"\n````{file.suffix[1:]} title='{file.name}'\n{file.read_text(encoding='utf-8')}````\n"
        for file in (sorted(path.glob("*.*")) if path.is_dir() else [path])
    )


def _public_modules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for name in getattr(module, "__all__", ()):
        if inspect.ismodule(member := getattr(module, name)):
            yield from _public_modules(member)


def _module_page(module: ModuleType) -> str:
    return f"reference/{module.__name__}.md"


def _reference(module: ModuleType) -> str:
    members = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
    return f"# {module.__name__}\n\n::: {module.__name__}\n    options:\n      members: {members}\n"
