from accounts.callers import Caller
from accounts.changes import Change
from proxy.auth.cache import KeyCache
from tests.support.clock import Clock

CALLER = Caller(key_id="key-1", org="north", team="nlp")


def test_200_000_guesses_do_not_evict_a_valid_key():
    cache = KeyCache(30, Clock())
    cache.remember("valid", CALLER, cache.generation)
    for guess in range(200_000):
        cache.remember(str(guess), None, cache.generation)
    assert cache.known("valid").caller == CALLER
    assert (cache.is_recent_miss("0"), cache.is_recent_miss("199999")) == (False, True)


def test_a_lookup_that_overlapped_a_change_is_not_trusted():
    cache = KeyCache(30, clock := Clock())
    generation = cache.generation
    cache.invalidate(Change("key", "key-1"))
    cache.remember("valid", CALLER, generation)
    assert cache.known("valid").fresh_until < clock()


def test_a_known_key_stays_as_it_was_when_its_lookup_overlapped_a_change_to_another():
    cache = KeyCache(30, clock := Clock())
    cache.remember("valid", CALLER, generation := cache.generation)
    clock.advance(25)
    cache.invalidate(Change("key", "key-2"))
    cache.remember("valid", CALLER, generation)
    assert cache.known("valid").fresh_until == clock() + 5
