"""What a push does to credentials that a running gateway has already cached."""

import pytest

from llmflow.core.db.queries import run_query
from tests.accounts.scim.people import person
from tests.accounts.scim.provider import TOKEN, op, scim_block
from tests.support.configuration import model, pool
from tests.support.oidc import provider  # noqa: F401


@pytest.fixture
async def gateway(start_gateway, engine, provider, tmp_path):  # noqa: F811
    mapping = 'map {\nvalue = "lab"\nteam = "nlp"\n}'
    jwt = f'jwt {{\nissuer = "{provider.issuer}"\naudience = "llmflow"\n{mapping}\n}}'
    return await start_gateway(pool(), model(engine.url), jwt, scim_block(tmp_path))


async def test_keys_and_access_tokens_follow_what_is_pushed(gateway, provider):  # noqa: F811
    created = await gateway.post("/scim/v2/Users", {"userName": "user@example.org"}, key=TOKEN)
    key = await gateway.new_key(owner=await run_query(person, "user@example.org"))
    access_token = provider.token(preferred_username="User@Example.org")

    async def after(method, *operations):
        path = f"/scim/v2/Users/{created.json()['id']}"
        assert (await gateway.request(method, path, {"Operations": operations}, key=TOKEN)).status < 300
        return [(await gateway.get("/v1/models", key=secret)).status for secret in (key, access_token)]

    assert await after("GET") == [200, 200]
    assert await after("PATCH", op("Replace", "userName", "renamed@example.org")) == [200, 200]
    assert await after("PATCH", op("Replace", "active", "False")) == [401, 401]
    assert await after("PATCH", op("Replace", "active", "True")) == [200, 200]
    assert await after("DELETE") == [401, 401]
