import pytest

from llmflow.core.config.secret_checks import secret_problems
from tests.support.configuration import MASTER_KEY
from tests.support.joining import POOL, token_of


@pytest.mark.parametrize(
    ("token", "message"),
    [("short", "at least 32 bytes"), (token_of("other"), "has the same token"), (MASTER_KEY, "master key")],
)
def test_a_join_token_is_long_and_opens_one_model_alone(configure, joinable, token, message):
    (problem,) = secret_problems(configure(POOL, joinable(name="other"), joinable(token=token)))
    assert message in problem.message
    assert token not in problem.message
