"""What one server adds to a pool that sets no capacity."""

from fractions import Fraction

import pytest

from llmflow.core.config.schema import Limits
from proxy.engines.capacity import LongRequest, ServerCapacity, read_kv_tokens
from proxy.engines.catalogue import ServerEntry
from proxy.engines.client import EngineClient
from proxy.engines.facts import ServerFacts

URL = "http://gpu.example:8000"


def server(engine="vllm", max_active=None, slots=None, kv_tokens=None, context=100_000):
    capacity = ServerCapacity(ServerEntry(URL, "main", None, max_active, None, ()))
    capacity.facts = ServerFacts(base_url=URL, engine=engine, slots=slots, models={"model": context})
    capacity.kv_tokens = kv_tokens
    return capacity


def long(north, south):
    return [LongRequest(Fraction(3, 4), north), LongRequest(Fraction(1, 4), south)]


@pytest.mark.parametrize(
    ("given", "slots", "reason"),
    [
        ({"engine": "llamacpp", "slots": 6}, 6, "the slots that it reports"),
        ({"engine": "llamacpp", "slots": 6, "max_active": 9}, 6, "the slots that it reports"),
        ({"engine": "llamacpp", "slots": 6, "max_active": 2}, 2, "its max_active of 2"),
        ({"engine": "llamacpp"}, 4, "the 4 assumed without max_active"),
        ({}, 64, "the 64 assumed without max_active"),
        ({"max_active": 200}, 200, "its max_active of 200"),
        (
            {"max_active": 8, "kv_tokens": 9000},
            8,
            "its max_active of 8, not lowered by its KV cache of 9,000 tokens",
        ),
    ],
)
def test_a_server_adds_its_slots_and_says_why(given, slots, reason):
    assert (server(**given).slots, server(**given).reason) == (slots, reason)


def test_a_server_that_has_not_answered_promises_one_slot():
    unknown = ServerCapacity(ServerEntry(URL, "main", None, None, None, ()))
    assert (unknown.slots, unknown.reason) == (1, "it has not yet said what it is")


@pytest.mark.parametrize(
    ("north", "south", "slots"),
    [
        (None, None, 100),
        (500, 1000, 100),
        (5000, 5000, 20),
        (500, 100_000, 75),
        (None, 100_000, 75),
        (100_000, 500, 25),
        (10**9, 10**9, 1),
    ],
)
def test_long_requests_lower_it_by_at_most_their_organisations_share(north, south, slots):
    capacity = server(max_active=100, kv_tokens=100_000)
    capacity.step(long(north, south))
    assert (capacity.slots, capacity.limit) == (slots, 100)


def test_no_request_counts_as_longer_than_the_servers_context():
    capacity = server(max_active=100, kv_tokens=100_000, context=4000)
    capacity.step(long(50_000, 50_000))
    assert capacity.slots == 25


def test_it_moves_by_a_tenth_of_max_active_at_a_time():
    capacity, seen = server(max_active=100, kv_tokens=100_000), []
    for tokens in (500, 1600, 1600, 1600, 1600, 1600, 500, 500):
        capacity.step(long(tokens, tokens))
        seen.append((capacity.slots, capacity.reason.split()[0]))
    assert [slots for slots, _ in seen] == [100, 90, 80, 70, 62, 62, 72, 82]
    assert (seen[1][1], seen[4][1], seen[6][1]) == ("falling,", "its", "rising,")


@pytest.mark.parametrize(
    ("labels", "tokens"),
    [
        (['block_size="16",engine="0",kv_cache_size_tokens="500",num_gpu_blocks="40"'], 500),
        (['block_size="16",kv_cache_size_tokens="None",mamba_block_size="7",num_gpu_blocks="40"'], 640),
        ([f'engine="{number}",kv_cache_size_tokens="500"' for number in (0, 1, 1)], 1000),
        (['block_size="16",num_gpu_blocks="None"'], None),
        ([], None),
    ],
)
async def test_the_kv_cache_is_summed_over_the_engines_that_state_one(engine, labels, tokens):
    engine.metrics = "".join(f"vllm:cache_config_info{{{line}}} 1.0\n" for line in labels)
    client = EngineClient(engine.url, Limits())
    assert await read_kv_tokens(client, None, timeout=30) == tokens
    client.close()
