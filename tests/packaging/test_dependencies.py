"""pyproject.toml and the requirements files say what the source imports."""

import ast
import sys
import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy.programs import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
OUR_PACKAGES = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
# Django imports these for us, as the settings name them.
NAMED_IN_SETTINGS = {"django_prometheus"}


def by_name(lines):
    return {canonicalize_name(requirement.name): requirement for requirement in map(Requirement, lines)}


def pins(name):
    return by_name((ROOT / name).read_text().splitlines())


def imported_modules():
    for package in OUR_PACKAGES:
        for path in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    yield node.module


def test_the_product_declares_exactly_what_it_imports():
    modules = {name.partition(".")[0] for name in imported_modules()} | NAMED_IN_SETTINGS
    modules -= {*sys.stdlib_module_names, *OUR_PACKAGES}
    project = PYPROJECT["project"]
    declared = set(by_name(project["dependencies"] + project["optional-dependencies"]["s3"]))
    installed = metadata.packages_distributions()
    # Several distributions may provide one module: Daphne puts a plugin into `twisted`.
    providers = {module: set(map(canonicalize_name, installed[module])) for module in modules}
    assert [module for module in modules if not providers[module] & declared] == []
    assert declared - set().union(*providers.values()) == set()


def test_each_dependency_is_pinned_in_one_file_at_a_version_that_it_allows():
    product, tools = pins("requirements.txt"), pins("requirements-dev.txt")
    assert not product.keys() & tools.keys()
    assert [pin for pin in (product | tools).values() if pin.url] == []
    for name, requirement in by_name(PYPROJECT["project"]["dependencies"]).items():
        (pinned,) = product[name].specifier
        assert pinned.operator == "==" and pinned.version in requirement.specifier, name
    assert by_name(PYPROJECT["project"]["optional-dependencies"]["dev"]).keys() <= (product | tools).keys()


def test_running_the_product_installs_no_development_tool():
    assert not {"aiohttp", "mypy", "playwright", "pytest"} & pins("requirements.txt").keys()
