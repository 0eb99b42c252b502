from budgets.ledger.store import store
from budgets.reports import last_minutes
from tests.support.clock import Clock
from tests.support.usage import record


def test_a_reading_of_many_records_is_kept_for_a_bounded_time(db, django_assert_num_queries):
    recent = last_minutes.LastMinutes(clock := Clock())
    store([record(count=1_000_000, outcome="failed")])
    assert [row.requests for row in recent.read()] == [1_000_000]
    store([record()])
    clock.advance(last_minutes.MAX_KEEP_SECONDS - 1)
    with django_assert_num_queries(0):
        recent.read()
    clock.advance(1)
    assert [row.requests for row in recent.read()] == [1_000_001]


def test_cache_hits_are_those_of_whole_answers(db):
    tokens = {"prompt_tokens": 100, "completion_tokens": 5}
    store([record(cached_tokens=80, **tokens), record(outcome="partial", **tokens), record(outcome="failed")])
    (row,) = last_minutes.LastMinutes().read()
    assert (row.requests, row.tokens, row.prompt_tokens, row.cached_tokens) == (3, 210, 100, 80)
