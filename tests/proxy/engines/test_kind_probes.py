"""What real servers cannot be made to do. tests/e2e/test_kinds.py probes those."""

import pytest
from aiohttp import web

from proxy.engines.facts import ServerFacts
from proxy.engines.kind_probes import PATHS, kinds_of_all, probe_kinds
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import PrefixCache


class Routes:
    """A client whose server answers each kind's path with a status, and a trial prompt with an error."""

    def __init__(self, statuses, trial=""):
        self._statuses, self._trial = dict(zip(PATHS.values(), statuses, strict=False)), trial

    async def ask(self, path, key, body):
        return self._statuses.get(path, 500), {"error": {"message": self._trial}}


def facts(engine, models=("a",)):
    return ServerFacts(base_url="", engine=engine, models=dict.fromkeys(models))


@pytest.mark.parametrize(
    ("server", "client", "kinds"),
    [
        (facts("vllm"), Routes([405, 404, 404, 405]), ("chat", "transcription")),
        (facts("vllm"), Routes([404, 404, 405, 404]), ("rerank",)),
        (facts("vllm"), Routes([405, 405, 405, 405]), ()),
        (facts("vllm"), Routes([405, 405, 405, 404]), ()),
        (facts("vllm"), Routes([404, 404, 404, 404]), ()),
        (facts("vllm"), Routes([405, 400, 404, 404]), ()),
        (facts("llamacpp"), Routes([400, 400, 501], "the current context does not logits"), ("embedding",)),
        (facts("llamacpp"), Routes([400, 400, 501], "out of memory"), ("chat", "embedding")),
        (facts("llamacpp"), Routes([501, 501, 501]), ()),
        (facts("llamacpp", "ab"), Routes([400, 501, 501]), ()),
    ],
)
async def test_only_a_sure_sign_rules_a_kind_out(server, client, kinds):
    assert await probe_kinds(client, None, server) == kinds


def test_a_model_serves_what_any_of_its_servers_may():
    assert kinds_of_all([("chat",), None, ("chat", "embedding")]) == ("chat", "embedding")
    assert kinds_of_all([("chat",), ()]) == kinds_of_all([None]) == ()


async def test_kinds_outlast_an_outage_and_are_found_again_after_it(start_gateway, engine, caplog):
    async def on_probe(request):
        return web.json_response({}, status=400 if request.path in served else 501)

    served = {PATHS["chat"]}
    engine.pose_as("llamacpp")
    engine.on_probe = on_probe
    gateway = await start_gateway(pool(), model(engine.url, engine="llamacpp", extra='kind = "embedding"'))
    server = gateway.gateway.cluster.servers[engine.url]
    await eventually(lambda: server.doubts)
    assert server.doubts == ['It serves chat, not embedding. Correct the kind of "chat".']
    assert server.doubts[0] in caplog.text
    engine.health_status = 503
    await server.check()
    assert server.kinds.found == ("chat",)
    served.add(PATHS["embedding"])
    engine.health_status = 200
    await server.check()
    await eventually(lambda: not server.doubts)


@pytest.mark.parametrize("leaks", [False, True])
async def test_sglang_is_reported_gets_no_order_and_serves_only_if_its_cache_is_not_seen_to_leak(
    start_gateway, engine, caplog, leaks
):
    engine.pose_as("sglang")
    # With an adapter it lists several models, and is probed only when a request needs that.
    engine.models.append({"id": "adapter"})
    engine.on_probe = PrefixCache(ignores_salt=[PATHS["chat"]] * leaks)
    gateway = await start_gateway(pool(capacity=1), model(engine.url))
    reply = await gateway.chat(key=await gateway.new_key("chem"))
    assert caplog.text.count("It is SGLang, not vllm") == 1
    if leaks:
        assert (reply.error["code"], engine.received) == ("unsupported_endpoint", [])
    else:
        assert (await gateway.record()).priority > engine.received[0].body["priority"] == 0
