"""Makes a site of pages that are written to be read in the repository."""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
LINK_TARGET = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")


def on_config(config: MkDocsConfig) -> None:
    """The navigation repeats the headings and lists of the contents."""
    config.nav = [{"Start": ["README.md", "tutorial.md", "troubleshooting.md"]}]
    part: list[Any] = []
    section = part
    for line in (DOCS / "README.md").read_text().splitlines():
        if line.startswith("## "):
            section = part = []
            config.nav.append({line.removeprefix("## "): part})
        elif line.startswith("### "):
            section = []
            part.append({line.removeprefix("### "): section})
        elif entry := re.match(r"- \[(.+?)\]\((.+?)\)", line):
            section.append({entry[1]: _place_in_site((DOCS / entry[2]).resolve())})


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Adds the files outside docs/ to which pages link, such as the changelog and nginx's configuration."""
    unread = list(DOCS.rglob("*.md"))
    while unread:
        page = unread.pop()
        for target in LINK_TARGET.findall(page.read_text()):
            path = (page.parent / target).resolve()
            if path.is_file() and _place_in_site(path) not in files.src_uris:
                place, unlisted = _place_in_site(path), InclusionLevel.NOT_IN_NAV
                files.append(File.generated(config, place, abs_src_path=str(path), inclusion=unlisted))
                if path.suffix == ".md":
                    unread.append(path)


def on_page_markdown(markdown: str, page: Page, **others: Any) -> str:
    folder, folder_in_site = Path(page.file.abs_src_path or "").parent, Path(page.file.src_uri).parent
    return LINK_TARGET.sub(
        lambda link: os.path.relpath(_place_in_site((folder / link[0]).resolve()), folder_in_site), markdown
    )


def _place_in_site(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    return f"repository/{path.relative_to(ROOT)}"
