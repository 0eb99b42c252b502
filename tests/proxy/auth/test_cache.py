import sys

import pytest

from accounts import change_log
from accounts.callers import Caller
from accounts.changes import EVERYTHING, Change
from proxy.auth.cache import KeyCache
from tests.support.clock import Clock

CALLER = Caller(key_id="key-1", org="north", team="nlp")


def test_200_000_guesses_do_not_evict_a_valid_key():
    cache = KeyCache(30, Clock())
    cache.remember("valid", CALLER, cache.changes.count)
    for guess in range(200_000):
        cache.remember(str(guess), None, cache.changes.count)
    assert cache.known("valid").caller == CALLER
    assert (cache.is_recent_miss("0"), cache.is_recent_miss("199999")) == (False, True)


def test_an_old_miss_is_let_go_though_nobody_asks_for_it_again():
    cache, digest = KeyCache(30, clock := Clock()), str(10**20)
    references = sys.getrefcount(digest)
    cache.remember(digest, None, cache.changes.count)
    cache.drop_old_misses()
    assert cache.is_recent_miss(digest)
    clock.advance(31)
    cache.drop_old_misses()
    assert sys.getrefcount(digest) == references


def test_a_lookup_that_overlapped_a_change_is_not_trusted():
    cache = KeyCache(30, Clock())
    changes_seen = cache.changes.count
    cache.invalidate(Change("key", "key-1"))
    cache.remember("valid", CALLER, changes_seen)
    assert cache.known("valid").has_changed


@pytest.mark.parametrize(
    ("change", "touched"),
    [
        (Change("key", "key-1"), True),
        (Change("team", "nlp"), True),
        (Change("org", "north"), True),
        (EVERYTHING, True),
        (Change("key", "key-2"), False),
        (Change("org", "nlp"), False),
    ],
)
def test_a_change_touches_only_the_keys_under_its_subject(change, touched):
    cache = KeyCache(30, Clock())
    cache.remember("valid", CALLER, cache.changes.count)
    cache.invalidate(change)
    assert cache.known("valid").has_changed is touched


def test_a_change_is_not_forgotten_when_the_log_is_full(monkeypatch):
    monkeypatch.setattr(change_log, "MAX_CHANGES", 3)
    cache = KeyCache(30, Clock())
    cache.remember("valid", CALLER, cache.changes.count)
    for number in range(1, 10):
        cache.invalidate(Change("key", f"key-{number}"))
    assert cache.known("valid").has_changed
