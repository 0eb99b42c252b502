import pytest

from llmflow.core.config import loads
from llmflow.core.config.warnings import warnings
from tests.support.configuration import BASE


@pytest.mark.parametrize(
    ("team", "endings"),
    [
        ("north", ["that is an organisation"]),
        ("vison", ['did you mean "vision"?']),
        ("nlp", []),
        ("guests", []),
    ],
)
def test_a_mapping_is_warned_of_only_when_its_team_looks_like_a_slip(team, endings):
    config = loads(f'{BASE}scim {{\ntoken_file = "t"\ngroup "g" {{ team = "{team}" }}\n}}')
    assert [warning.message.rpartition("; ")[2] for warning in warnings(config)] == endings


@pytest.mark.parametrize(
    ("path", "is_warned_of"), [("/llm", True), ("/llm/", True), ("/", False), ("", False)]
)
def test_a_public_url_with_a_path_is_warned_of(path, is_warned_of):
    found = [
        warning.message for warning in warnings(loads(f'{BASE}public_url = "https://hpc.example{path}"'))
    ]
    assert ["public_url ends in /llm," in message for message in found] == [True] * is_warned_of
