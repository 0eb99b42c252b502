import asyncio
from datetime import timedelta

import pytest
import time_machine
from django.db.backends.utils import CursorWrapper
from django.utils import timezone

from accounts.callers import find_callers
from accounts.models import Key
from llmflow.core.db.queries import run_query
from proxy.auth import authenticator, key_lookups
from tests.support.clock import Clock, eventually
from tests.support.engine import after

OUTSIDE = "198.51.100.7"


async def status(gateway, path="/v1/models", **options):
    return (await gateway.get(path, **options)).status


async def only_key(gateway):
    (key,) = (await gateway.admin("GET", "keys")).json()["data"]
    return key


async def test_a_cached_key_needs_no_query_and_its_use_is_noted_later(start_gateway, monkeypatch):
    gateway = await start_gateway()
    await status(gateway)
    with monkeypatch.context() as patch:
        patch.setattr(CursorWrapper, "execute", lambda *arguments: 1 / 0)
        assert await status(gateway) == 200
    await gateway.gateway.authenticator.last_use.flush()
    assert (await only_key(gateway))["last_used_at"]


@pytest.mark.parametrize("path", ["keys/{id}", "teams/nlp", "orgs/north"])
async def test_a_revocation_acts_on_the_next_request(start_gateway, path):
    gateway = await start_gateway()
    assert await status(gateway) == 200
    await gateway.admin("DELETE", path.format(**await only_key(gateway)))
    assert await status(gateway) == 401


async def test_hits_never_extend_the_life_of_a_key_revoked_elsewhere(start_gateway):
    gateway = await start_gateway(clock=(clock := Clock()))
    await status(gateway)
    await run_query(lambda: Key.objects.update(revoked_at=timezone.now()))
    seen = []
    for _ in range(3):
        clock.advance(11)
        seen.append(await status(gateway))
    assert seen == [200, 200, 401]


async def test_a_key_in_use_is_read_again_before_a_request_has_to_wait_for_it(start_gateway, monkeypatch):
    gateway = await start_gateway(clock=(clock := Clock()))
    for _ in range(2):
        await status(gateway)
        clock.advance(25)
    await gateway.gateway.authenticator.renew_keys()
    monkeypatch.setattr(key_lookups, "find_callers", lambda digests: {})
    assert await status(gateway) == 200


async def test_a_replaced_secret_lasts_its_grace_period_and_a_key_until_its_expiry(start_gateway):
    gateway, now = await start_gateway(), timezone.now()
    path = f"keys/{(await only_key(gateway))['id']}"
    await gateway.admin("PATCH", path, {"expires_at": (now + timedelta(hours=3)).isoformat()})
    new = (await gateway.admin("POST", f"{path}/rotate", {"grace_period": "1h"})).json()["key"]
    for hours, expected in [(0, [200, 200]), (2, [401, 200]), (4, [401, 401])]:
        with time_machine.travel(now + timedelta(hours=hours)):
            assert [await status(gateway, key=key) for key in (gateway.key, new)] == expected
    await gateway.admin("POST", f"{path}/rotate")
    assert await status(gateway, key=new) == 401


async def test_failures_block_a_network_but_never_a_known_key_even_a_stale_one(start_gateway):
    gateway = await start_gateway("auth_failures_per_minute = 2", clock=(clock := Clock()))
    await status(gateway)
    guesses = [await status(gateway, key=f"llmf-{n}", client=f"2001:db8::{n}") for n in range(3)]
    assert guesses == [401, 401, 429]
    clock.advance(60)
    assert await status(gateway, client="2001:db8::9") == 200
    assert await status(gateway, "/admin/whoami", key="llma-guess", client="2001:db8::9") == 429
    assert await status(gateway, key="llmf-guess", client="2001:db8:1::1") == 401


async def test_one_dead_key_counts_once_however_often_it_is_sent(start_gateway):
    gateway = await start_gateway()
    await gateway.admin("DELETE", f"keys/{(await only_key(gateway))['id']}")
    assert {await status(gateway) for _ in range(70)} == {401}
    assert await status(gateway, key=await gateway.new_key()) == 200


async def test_guesses_share_a_query_and_do_not_lock_out_a_key_that_was_never_seen(
    start_gateway, monkeypatch
):
    gateway, looked_up = await start_gateway("auth_failures_per_minute = 1"), []
    assert await status(gateway, key="llmf-guess") == 401
    monkeypatch.setattr(
        key_lookups, "find_callers", lambda digests: looked_up.append(1) or find_callers(digests)
    )
    keys = [*(f"llmf-{number}" for number in range(70)), gateway.key]
    assert await asyncio.gather(*(status(gateway, key=key) for key in keys)) == [429] * 70 + [200]
    assert len(looked_up) == 1


async def test_past_the_bound_on_lookups_a_new_secret_is_refused_and_a_stale_key_is_not(
    start_gateway, monkeypatch
):
    gateway = await start_gateway(clock=(clock := Clock()))
    await status(gateway)
    clock.advance(60)
    monkeypatch.setattr(authenticator, "MAX_LOOKUPS", 2)
    keys = ["llmf-1", "llmf-2", "llmf-3", gateway.key]
    assert await asyncio.gather(*(status(gateway, key=key) for key in keys)) == [401, 401, 503, 200]


async def test_a_refused_key_leaves_a_record_that_says_why_and_its_sender_learns_no_more(gateway):
    soon, replies = timezone.now() + timedelta(hours=1), {}
    for code, method, path, body in [
        ("key_revoked", "DELETE", "keys/{}", b""),
        ("key_rotated", "POST", "keys/{}/rotate", b""),
        ("key_expired", "PATCH", "keys/{}", {"expires_at": soon.isoformat()}),
        ("key_suspended", "POST", "keys/{}/suspend", b""),
        ("network_not_allowed", "PUT", "allowlists", {"kind": "key", "cidrs": ["192.0.2.0/24"]}),
    ]:
        made = (await gateway.admin("POST", "keys", {"team": "nlp"})).json()
        await gateway.admin(method, path.format(made["id"]), body | {"name": made["id"]} if body else body)
        with time_machine.travel(soon):
            replies[code, made["id"]] = await gateway.chat(key=made["key"])
    assert (guess := await gateway.chat(key="llmf-guess")).status == 401
    assert [reply.error == guess.error for reply in replies.values()] == [True] * 3 + [False] * 2
    assert {record.id: (record.error_code, record.key) for record in await gateway.records()} == {
        reply.headers["x-request-id"]: why for why, reply in replies.items()
    }


@pytest.mark.parametrize(("graces", "ended"), [(["0s"], 2), (["1h"], 0), (["1h", "1h"], 1)])
async def test_a_secret_that_a_rotation_ends_loses_its_open_requests(gateway, engine, graces, ended):
    engine.reply = after(gate := asyncio.Event())
    path, secret, replies = f"keys/{(await only_key(gateway))['id']}/rotate", gateway.key, []
    for grace in graces:
        replies.extend(gateway.chat(key=secret) for _ in range(2 // len(graces)))
        await eventually(lambda: len(engine.received) == len(replies))
        rotated = await gateway.admin("POST", path, {"grace_period": grace, "end_earlier_grace": True})
        secret = rotated.json()["key"]
    replies.append(gateway.chat(key=secret))
    await eventually(lambda: len(engine.received) == 3)
    await gateway.gateway.open_requests.in_turn.run_once()
    gate.set()
    assert [(await reply).status for reply in replies] == [401] * ended + [200] * (3 - ended)


async def test_an_allowlist_believes_forwarded_for_from_trusted_proxies_only(start_gateway):
    gateway = await start_gateway('trusted_proxies = ["127.0.0.1"]')
    await gateway.admin("PUT", "allowlists", {"kind": "org", "name": "north", "cidrs": ["192.0.2.0/24"]})
    headers = {"x-forwarded-for": "192.0.2.5"}
    assert await status(gateway, headers=headers) == 200
    assert await status(gateway, headers=headers, client=OUTSIDE) == 403
    assert await status(gateway, headers={"x-forwarded-for": f"192.0.2.5, {OUTSIDE}"}) == 403


async def test_each_class_of_route_has_its_own_networks(start_gateway):
    routes = 'routes {\ninference { allow = ["192.0.2.0/24"] }\nadmin { allow = ["203.0.113.0/24"] }\n}'
    gateway = await start_gateway(routes, 'metrics_token_file = "engine.key"')
    paths = ["/v1/models", "/admin/whoami", "/metrics", "/healthz"]
    for client, expected in [
        ("192.0.2.1", [200, 403, 403, 403]),
        ("203.0.113.1", [403, 401, 403, 403]),
        ("127.0.0.1", [403, 403, 200, 200]),
    ]:
        assert [await status(gateway, path, client=client) for path in paths] == expected
    assert await status(gateway, "/metrics", key="test-key", client=OUTSIDE) == 200
