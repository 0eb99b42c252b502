from datetime import UTC, datetime

import pytest

from llmflow.core.config import loads
from tests.llmflow.core.config.test_loader import URL, problems
from tests.support.configuration import BASE, model, pool


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ('fallbacks = ["smal"]', 'unknown model "smal"; did you mean "small"?'),
        ('aliases = ["big"]\nfallbacks = ["big"]', '"big" is this model itself'),
        ('kind = "rerank"\nfallbacks = ["small"]', 'the kind of "small" is chat, and not rerank'),
        ('kind = "embedding"\nfallbacks = ["small"]', "embeddings cannot be compared"),
        ('kind = "embeddings"', 'did you mean "embedding"?'),
        ('retires_at = "03/04/2027"', "must be a UTC date like 2026-10-01"),
    ],
)
def test_a_wrong_kind_fallback_or_date_is_named(extra, message):
    small = model(URL, name="small", extra='kind = "chat"')
    assert message in problems(pool(), model(URL, extra=extra), small)[0]


def test_only_a_model_with_a_shared_cache_may_fall_back_to_one():
    small = model("http://small.example", name="small", extra="shared_cache = true")
    assert "has shared_cache" in problems(pool(), model(URL, extra='fallbacks = ["small"]'), small)[0]
    assert loads(BASE + pool() + model(URL, extra='fallbacks = ["small"]\nshared_cache = true') + small)


@pytest.mark.parametrize("written", ["2020-06-30", "2020-06-30T02:00:00+02:00", "2020-06-30 00:00:00z"])
def test_a_model_that_has_retired_needs_no_server(written):
    config = loads(BASE + pool() + model(extra=f'retires_at = "{written}"'))
    assert config.models["chat"].retires_at == datetime(2020, 6, 30, tzinfo=UTC)


def test_a_model_that_has_yet_to_retire_needs_one():
    assert "needs at least one upstream" in problems(pool(), model(extra='retires_at = "8000-01-01"'))[0]
