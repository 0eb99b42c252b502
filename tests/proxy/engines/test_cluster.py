import pytest

from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.vault import vault, vault_server  # noqa: F401


@pytest.mark.long
async def test_a_key_that_is_changed_in_vault_is_sent_without_a_reload(start_gateway, engine, vault):  # noqa: F811
    async def key_sent():
        await gateway.chat()
        return engine.received[-1].headers["authorization"]

    async def sends_the_new_key():
        return await key_sent() == "Bearer new"

    vault.put("engine", key="old")
    keyed = model(engine.url).replace("engine.key", vault.reference("engine#key"))
    gateway = await start_gateway(vault.block(ttl="50ms"), pool(), keyed)
    assert await key_sent() == "Bearer old"
    vault.put("engine", key="new")
    await eventually(sends_the_new_key)
