"""MkDocs hooks for the pages that are not in docs/: the README, the reference, and linked files."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

import parallel_ad

ROOT = Path(__file__).resolve().parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
OUT_OF_DOCS = re.compile(r"\]\(\.\./([\w./-]+)\)")


def on_config(config: MkDocsConfig) -> None:
    """The pages come in the order of the README's last table."""
    listed = re.findall(r"\(docs/([\w-]+\.md)", README.rpartition("\n## Manual")[2])
    pages = dict.fromkeys([*listed, *sorted(page.name for page in ROOT.glob("docs/*.md"))])
    reference = [{module.__name__: _page_of(module)} for module in _public_modules(parallel_ad)]
    config.nav = [{"Overview": "index.md"}, *pages, {"Reference": reference}]


def on_files(files: Files, config: MkDocsConfig) -> None:
    overview = re.sub(r"\]\((?!http|#)", "](../", README).replace("](../docs/", "](")
    files.append(File.generated(config, "index.md", content=overview))
    texts = (page.content_string for page in files.documentation_pages())
    for name in {name for text in texts for name in OUT_OF_DOCS.findall(text)} - {"README.md"}:
        page, unlisted = f"files/{name}.md", InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, page, content=_listing(name), inclusion=unlisted))
    for module in _public_modules(parallel_ad):
        files.append(File.generated(config, _page_of(module), content=_reference(module)))


def on_page_markdown(markdown: str, **_: object) -> str:
    return OUT_OF_DOCS.sub(r"](files/\1.md)", markdown.replace("](../README.md", "](index.md"))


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


def _page_of(module: ModuleType) -> str:
    return f"reference/{module.__name__}.md"


def _reference(module: ModuleType) -> str:
    members = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
    return f"# {module.__name__}\n\n::: {module.__name__}\n    options:\n      members: {members}\n"
