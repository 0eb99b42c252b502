"""Who counts as loopback, for /metrics, /healthz and whatever else lists it."""

import pytest

RELAYED = [
    {"x-forwarded-for": "192.0.2.5"},
    {"x-real-ip": "192.0.2.5"},
    {"forwarded": "for=192.0.2.5"},
    {"x-forwarded-for": "unknown"},
    {"x-forwarded-proto": "https"},
    {"x-forwarded-for": "127.0.0.1", "x-real-ip": "192.0.2.5"},
]


@pytest.mark.parametrize("trusted", ["", 'trusted_proxies = ["127.0.0.1"]'])
async def test_what_a_local_proxy_passes_on_is_not_from_loopback(start_gateway, trusted):
    local = '{ allow = ["127.0.0.0/8", "::1"] }'
    gateway = await start_gateway(trusted, f"routes {{\ninference {local}\nadmin {local}\n}}")
    for path in ("/metrics", "/v1/models", "/console/sign-in"):
        for peer in ("127.0.0.1", "::1"):
            assert (await gateway.get(path, client=peer)).status == 200
            for headers in RELAYED:
                assert (await gateway.get(path, client=peer, headers=headers)).status == 403, (path, headers)


async def test_only_a_trusted_proxy_can_say_that_a_client_is_on_loopback(start_gateway):
    gateway = await start_gateway('trusted_proxies = ["127.0.0.1"]')
    headers = {"x-forwarded-for": "127.0.0.1", "x-real-ip": "127.0.0.1", "x-forwarded-proto": "https"}
    replies = [await gateway.get("/metrics", client=peer, headers=headers) for peer in ("127.0.0.1", "::1")]
    assert [reply.status for reply in replies] == [200, 403]


async def test_an_unlisted_proxy_inside_the_scrapers_network_passes_on_no_metrics(start_gateway):
    gateway = await start_gateway('routes {\nmetrics { allow = ["192.0.2.0/24"] }\n}')
    assert (await gateway.get("/metrics", client="192.0.2.1")).status == 200
    relayed = {"x-forwarded-for": "198.51.100.7"}
    assert (await gateway.get("/metrics", client="192.0.2.1", headers=relayed)).status == 403


async def test_a_health_check_through_an_unlisted_proxy_gets_the_status_alone(gateway, monkeypatch):
    assert (await gateway.get("/healthz", headers=RELAYED[0])).status == 200
    assert (await gateway.get("/healthz", headers=RELAYED[0], client="192.0.2.1")).status == 403
    monkeypatch.setattr(gateway.gateway, "problem", lambda: "Redis is down")
    direct, relayed = await gateway.get("/healthz"), await gateway.get("/healthz", headers=RELAYED[0])
    assert (direct.status, direct.json()) == (503, {"status": "unavailable", "reason": "Redis is down"})
    assert (relayed.status, relayed.json()) == (503, {"status": "unavailable"})
