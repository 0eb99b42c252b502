"""What a client cannot choose, as seen by a recording engine."""

import json
import re

import pytest

from llmflow.core.db.queries import run_query
from proxy.endpoints import ENDPOINTS
from tests.proxy.endpoints.samples import ROWS, WITHOUT_MEDIA, body_for
from tests.support.accounts import make_cast
from tests.support.configuration import ENGINE_KEY, model, pool
from tests.support.engine import PrefixCache

CHOSEN = "chosen-by-client"
NESTED = {"priority": -99, "cache_salt": CHOSEN, "id_slot": 0, "cache_prompt": True}
FIELDS = {
    **NESTED,
    **dict.fromkeys(["request_id", "session_id", "service_tier", "lora", "response_fields"], CHOSEN),
    **dict.fromkeys(["stream_interval", "n_keep", "n_cache_reuse", "verbose"], 99),
    **dict.fromkeys(
        ["extra_body", "extra_params", "vllm_xargs", "kv_transfer_params", "ec_transfer_params"], NESTED
    ),
}
HEADERS = {
    "x-vllm-priority": "-99",
    **dict.fromkeys(
        ["x-request-id", "x-session-id", "x-data-parallel-rank", "x-conversation-id", "x-api-key"], CHOSEN
    ),
    **dict.fromkeys(["x-pass-authorization", "x-forwarded-for", "cookie", "traceparent", "host"], CHOSEN),
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}, "uuid": CHOSEN}


def media_ids(received):
    return set(re.findall(r'"uuid": "([^"]*)"', json.dumps(received.body)))


def test_every_endpoint_has_a_row():
    assert set(ROWS) == set(ENDPOINTS)


async def test_no_field_or_header_changes_what_the_engine_is_told(start_gateway, engine):
    engine.pose_as("vllm")
    engine.on_probe = PrefixCache()
    gateway = await start_gateway(pool(), model(engine.url))
    for path in ENDPOINTS:
        await gateway.post(path, body_for(path, IMAGE, cache_prompt=True))
        reply = await gateway.post(path, body_for(path, IMAGE, **FIELDS), headers=HEADERS)
        honest, tried = engine.received
        engine.received.clear()

        assert tried.body == honest.body, path
        assert tried.headers == honest.headers | {"x-request-id": reply.headers["x-request-id"]}, path
        assert tried.headers["authorization"] == f"Bearer {ENGINE_KEY}"
        assert tried.body["priority"] == int(tried.headers["x-vllm-priority"]) >= 0
        assert re.fullmatch(r"[\w-]{43}", tried.body["cache_salt"])
        assert CHOSEN not in json.dumps(tried.body), path
        assert tried.body["cache_prompt"] is False
        assert len(media_ids(tried)) == (path not in WITHOUT_MEDIA), path


async def test_no_client_can_switch_the_cache_of_llamacpp_back_on(start_gateway, engine):
    gateway = await start_gateway(pool(), model(engine.url, engine="llamacpp", upstream="max_active = 4"))
    for path in [path for path in ENDPOINTS if path not in ("/v1/score", "/tokenize")]:
        await gateway.post(path, body_for(path, **FIELDS))
        body = engine.received.pop().body
        assert body["cache_prompt"] is False, path
        assert not {"id_slot", "extra_params", "lora"} & set(body)


@pytest.mark.parametrize(
    ("level", "sharing"), [("org", [0, 0, 0, 0, 4]), ("team", [0, 0, 0, 3, 4]), ("key", [0, 0, 2, 3, 4])]
)
async def test_salts_and_media_ids_are_shared_within_the_scope_alone(start_gateway, engine, level, sharing):
    gateway = await start_gateway(f'cache_isolation = "{level}"', pool(), model(engine.url))
    others = [await gateway.new_key(team) for team in ("nlp", "vision", "chem")]
    for key in [gateway.key, gateway.key, *others]:
        await gateway.post("/v1/chat/completions", body_for("/v1/chat/completions", IMAGE), key=key)
    salts = [received.body["cache_salt"] for received in engine.received]
    ids = [media_ids(received) for received in engine.received]
    assert [salts.index(salt) for salt in salts] == [ids.index(id) for id in ids] == sharing


async def test_by_default_a_person_shares_a_cache_only_with_themselves_in_the_same_team(gateway, engine):
    cast = await run_query(make_cast)
    owners = [
        ("nlp", cast.org_admin),
        ("nlp", cast.org_admin),
        ("vision", cast.org_admin),
        ("nlp", cast.member),
    ]
    for team, owner in [*owners, ("nlp", None), ("nlp", None)]:
        await gateway.chat(key=await gateway.new_key(team, owner=owner))
    salts = [received.body["cache_salt"] for received in engine.received]
    assert [salts.index(salt) for salt in salts] == [0, 0, 2, 3, 4, 5]


async def test_without_isolation_there_is_no_salt_not_even_the_clients(start_gateway, engine):
    gateway = await start_gateway('cache_isolation = "none"', pool(), model(engine.url))
    await gateway.post("/v1/chat/completions", body_for("/v1/chat/completions", IMAGE, cache_salt=CHOSEN))
    assert "cache_salt" not in engine.received[0].body
    assert media_ids(engine.received[0]) == {CHOSEN}
