import pytest

from tests.support.configuration import model, pool

PAGE = "https://chat.example"


def preflight(gateway, origin, headers="authorization, x-stainless-os"):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": headers}
    return gateway.request(
        "OPTIONS", "/v1/messages", headers={"authorization": "", "origin": origin, **asked}
    )


def granted(reply):
    return reply.headers.get("access-control-allow-origin")


async def test_no_origin_is_allowed_by_default(gateway):
    refused = await preflight(gateway, PAGE)
    assert (refused.status, granted(refused)) == (403, None)
    assert granted(await gateway.chat(headers={"origin": PAGE})) is None


@pytest.mark.parametrize("origin", [PAGE, "*"])
async def test_a_listed_origin_may_ask_and_read_answers_streams_and_errors(start_gateway, engine, origin):
    gateway = await start_gateway(f'cors {{ origins = ["{origin}"] }}', pool(), model(engine.url))
    asked = await preflight(gateway, PAGE)
    assert (asked.status, granted(asked), engine.received) == (204, origin, [])
    assert asked.headers["access-control-allow-headers"] == "authorization, x-stainless-os"
    for options in ({}, {"stream": True}, {"key": "wrong"}):
        reply = await gateway.chat(headers={"origin": PAGE}, **options)
        assert (granted(reply), reply.headers["vary"]) == (origin, "origin")
        assert "retry-after" in reply.headers["access-control-expose-headers"]
        assert "access-control-allow-credentials" not in reply.headers


async def test_other_origins_and_the_admin_api_get_nothing(start_gateway):
    gateway = await start_gateway(f'cors {{ origins = ["{PAGE}"] }}')
    for origin in (f"{PAGE}.other.example", "http://chat.example", "null"):
        assert granted(await preflight(gateway, origin)) is None
    assert granted(await gateway.get("/admin/keys", headers={"origin": PAGE})) is None
    assert "access-control-allow-headers" not in (await preflight(gateway, PAGE, "a\r\nb: c")).headers
