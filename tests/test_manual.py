"""The README and docs/, against each other and the product."""

import re
from pathlib import Path

from django.urls import get_resolver

from llmflow.cli import COMMANDS

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def prose(page):
    return re.sub(r"^ *```.*?```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_contents_lead_to_every_page():
    contents = DOCS / "README.md"
    assert set(DOCS.rglob("*.md")) - {target for target, _ in links(contents)} == {contents}


def test_every_command_is_described():
    described = re.findall(r"^\| `([\w-]+)", prose(DOCS / "reference/commands.md"), re.MULTILINE)
    assert sorted(described) == sorted(name.replace("_", "-") for name in COMMANDS)


def test_every_admin_route_is_described():
    page = prose(DOCS / "reference/admin-api.md")
    includes = [entry for entry in get_resolver().url_patterns if str(entry.pattern) == "admin/"]
    routes = [str(route.pattern) for entry in includes for route in entry.url_patterns]
    stems = {re.sub(r"/<[^>]+>$", "", route) for route in routes}
    assert len(stems) > 20
    assert [
        stem for stem in stems if not re.search(re.sub(r"<[^>]+>", r"\\{\\w+\\}", stem) + "[`/]", page)
    ] == []
