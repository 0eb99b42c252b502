"""The README and docs/, against each other and the product."""

import ast
import re
from pathlib import Path

import pytest
from django.urls import get_resolver
from rest_framework.exceptions import AuthenticationFailed, NotAuthenticated, ParseError, Throttled

from llmflow.cli import COMMANDS
from llmflow.core import config
from proxy.engines.failures import Fault
from proxy.http.routes import PATHS
from tests.support.configuration import pool

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]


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


def test_every_inference_route_is_described():
    pages = prose(DOCS / "reference/inference-api.md") + prose(DOCS / "reference/budgets.md")
    assert [path for path in PATHS if not re.search(rf"`(GET |POST )?{re.escape(path)}`", pages)] == []


def texts(*nodes):
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def error_codes(node):
    """A code follows a status, is the first argument of `unavailable`, or is kept in a name like `code`."""
    match node:
        case ast.Call(args=[ast.Constant(int(status)), ast.Constant(str(code)), _, *_]) if status >= 400:
            return {code} if code.isidentifier() else set()
        case ast.Call(func=ast.Name("unavailable") | ast.Attribute(attr="unavailable"), args=[code, _]):
            return texts(code)
        case ast.Call(func=ast.Name("error_response"), keywords=keywords):
            return texts(*(keyword.value for keyword in keywords if keyword.arg == "code"))
        case ast.Assign(targets=[ast.Name("code" | "CODE" | "default_code")], value=code):
            return texts(code)
    return set()


def test_the_error_codes_that_are_described_are_those_that_are_sent():
    files = [file for package in ("proxy", "llmflow", "accounts") for file in (ROOT / package).rglob("*.py")]
    may_send = re.compile(r"ApiError|unavailable\(|error_response|default_code")
    sources = [text for file in files if may_send.search(text := file.read_text())]
    sent = {code for text in sources for node in ast.walk(ast.parse(text)) for code in error_codes(node)}
    sent |= {f"upstream_{fault.kind}" for fault in Fault}
    sent |= {error.default_code for error in (ParseError, NotAuthenticated, AuthenticationFailed, Throttled)}
    # These two are a `ValidationError`'s, which accounts/api/errors.py passes on.
    sent |= {"invalid", "conflict"}
    cells = re.findall(r"^\| \d[^|]*\|([^|]*)", prose(DOCS / "reference/errors.md"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", "".join(cells))) == sent


def hcl_samples():
    for page in PAGES:
        samples = re.findall(r"^ *```hcl\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL)
        samples += re.findall(r"\.hcl <<'END'\n(.*?)^END", page.read_text(), re.MULTILINE | re.DOTALL)
        for number, sample in enumerate(samples, start=1):
            yield pytest.param(sample, id=f"{page.stem}-{number}")


@pytest.mark.parametrize("sample", list(hcl_samples()))
def test_every_hcl_sample_loads(sample):
    """A sample is part of a file, so it gets what it refers to and does not declare."""
    teams = set(re.findall(r'team += "(.+?)"', sample)) - set(re.findall(r'team "(.+?)"', sample))
    pools = set(re.findall(r'pool += "(.+?)"', sample)) - set(re.findall(r'pool "(.+?)"', sample))
    rest = [pool(name) for name in pools]
    if teams:
        rest += ['org "other" {', "share = 0", *(f'team "{name}" {{}}' for name in teams), "}"]
    if "cache_salt_key_file" not in sample:
        rest.append('cache_salt_key_file = "salt.key"')
    if "key_rotation" in sample and "vault {" not in sample:
        rest.append('vault {\naddress = "https://vault.example"\ntoken_file = "vault.token"\n}')
    config.loads("\n".join([sample, *rest]))


@pytest.mark.parametrize("guide", sorted(DOCS.glob("guides/*/*.md")), ids=lambda guide: guide.stem)
def test_a_guide_fits_two_screens(guide):
    assert len(guide.read_text().splitlines()) <= 80
    assert len(prose(guide).split()) <= 700
