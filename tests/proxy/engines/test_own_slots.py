"""What the real llama-server cannot be made to do. tests/e2e/test_own_cache.py has the rest."""

import pytest
from aiohttp import web

from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import FakeEngine, answer, error


class SlottedEngine(FakeEngine):
    """With `fills_named_slots`, it looks through all past prompts even for a request that names its slot."""

    def __init__(self, fills_named_slots=False, mirostat=0, shows_slots=True):
        super().__init__()
        self.pose_as("llamacpp")
        self.props = {"total_slots": 2, "media_marker": "first start"}
        self.reply, self.on_probe = self._chat, self._probe
        self._fills_named_slots, self._mirostat, self._shows_slots = fills_named_slots, mirostat, shows_slots
        self.settings, self._prompts = {}, []

    async def _slots_page(self, request):
        shown = [{"id": slot, "params": settings} for slot, settings in self.settings.items()]
        return web.json_response(shown) if self._shows_slots else await error(501)(request)

    async def _chat(self, request):
        body = await request.json()
        self.settings[body.get("id_slot", 0)] = body
        return await answer()(request)

    async def _probe(self, request):
        if request.path != "/completion":
            return await error(501)(request)
        body = await request.json()
        known = self._prompts if self._fills_named_slots else self._prompts[-1:]
        timings = {"cache_n": len(body["prompt"].split()) * (body["prompt"] in known)}
        self._prompts.append(body["prompt"])
        settings = body | {"mirostat": self._mirostat}
        self.settings[body["id_slot"]] = body
        counts = {"timings": timings, "tokens_evaluated": len(body["prompt"].split())}
        return web.json_response(body | {"generation_settings": settings} | counts)


@pytest.fixture
async def start(start_gateway):
    engines = []

    async def with_engine(**traits):
        engines.append(engine := await SlottedEngine(**traits).start())
        gateway = await start_gateway(pool(), model(engine.url, engine=None), 'health { interval = "1h" }')
        await eventually(lambda: "own slots" in gateway.gateway.cluster.servers[engine.url]._caches.found)
        return gateway, engine

    yield with_engine
    for engine in engines:
        await engine.stop()


async def turns(gateway, engine, count=2, **fields):
    """The slot that each was sent to, and whether the cache was on."""
    for _ in range(count):
        assert (await gateway.chat(**fields)).status == 200
    return [(each.body.get("id_slot"), each.body["cache_prompt"]) for each in engine.received[-count:]]


async def test_the_cache_is_on_from_a_persons_second_turn_and_no_client_chooses_the_slot(start):
    gateway, engine = await start()
    assert await turns(gateway, engine) == [(0, False), (0, True)]
    other = await gateway.new_key()
    assert await turns(gateway, engine, key=other, id_slot=0, cache_prompt=True) == [(1, False), (1, True)]


@pytest.mark.parametrize("traits", [{"fills_named_slots": True}, {"mirostat": 2}, {"shows_slots": False}])
async def test_where_the_probe_proves_nothing_no_request_is_pinned_or_marked(start, traits):
    gateway, engine = await start(**traits)
    assert await turns(gateway, engine) == [(None, False)] * 2
    assert "mirostat_tau" not in engine.received[-1].body


@pytest.mark.parametrize("fields", [{"cache_prompt": False}, {"mirostat": 2}, {"mirostat_tau": 3}])
async def test_a_clients_own_settings_stand_and_switch_the_cache_off(start, fields):
    gateway, engine = await start()
    await gateway.chat()
    assert await turns(gateway, engine, **fields) == [(0, False)] * 2
    assert engine.received[-1].body.get("mirostat_tau") == fields.get("mirostat_tau")


async def test_a_slot_that_could_not_be_cleared_gets_no_mark_and_is_not_reused(start):
    gateway, engine = await start()
    engine.on_probe = error(500)
    assert await turns(gateway, engine) == [(0, False)] * 2
    assert "mirostat_tau" not in engine.received[-1].body


async def test_the_cache_is_off_from_a_restart_that_no_health_check_has_seen(start):
    gateway, engine = await start()
    await gateway.chat()
    engine.props["media_marker"] = "second start"
    assert await turns(gateway, engine) == [(0, False)] * 2
