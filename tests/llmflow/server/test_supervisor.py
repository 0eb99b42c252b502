"""Several workers on one port, with real PostgreSQL and Redis."""

import signal

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.gateway import CHAT
from tests.support.redis import redis_server  # noqa: F401


@pytest.fixture
def served(serve, engine, postgres, redis_server, tmp_path):  # noqa: F811
    (tmp_path / "dsn").write_text(postgres.new_database())
    store = 'store {\nkind = "postgres"\ndsn_file = "dsn"\n}'
    return serve("workers = 2", store, redis_server.hcl, pool(), model(engine.url))


async def through(worker, served, method, path, **options):
    """Stops the other workers for a moment, so that this one has to take the connection."""
    others = [other for other in psutil.Process(served.process.pid).children() if other != worker]
    for other in others:
        other.suspend()
    try:
        async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
            return await client.request(method, served.url + path, **options)
    finally:
        for other in others:
            other.resume()


async def total(name, worker, served):
    families = text_string_to_metric_families((await through(worker, served, "GET", "/metrics")).text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


async def test_workers_share_their_metrics_a_reload_and_the_supervisors_fate(served, engine):
    supervisor = psutil.Process(served.process.pid)
    first, second = workers = supervisor.children()
    headers = {"authorization": f"Bearer {served.new_key()}"}
    for worker in (first, second, second):
        assert (
            await through(worker, served, "POST", "/v1/chat/completions", json=CHAT, headers=headers)
        ).is_success
    for worker in workers:
        assert await total("llmflow_requests_total", worker, served) == 3
        assert await total("llmflow_reserved", worker, served) == 4

    served.config_path.write_text(served.config_path.read_text() + model(engine.url, name="added"))
    served.process.send_signal(signal.SIGHUP)
    await eventually(lambda: served.log.read_text().count("reloaded") == 2)
    for worker in workers:
        assert (await through(worker, served, "GET", "/v1/models/added", headers=headers)).is_success

    second.kill()
    await eventually(lambda: "is being replaced" in served.log.read_text())

    # The replacement is held up before it can have a handler for the signal.
    await eventually(lambda: len(supervisor.children()) == 2)
    (third,) = set(supervisor.children()) - {first}
    await eventually(lambda: "--worker" in third.cmdline())
    third.suspend()
    served.process.send_signal(signal.SIGHUP)
    await eventually(lambda: served.log.read_text().count("reloaded") == 3)
    third.resume()
    await eventually(lambda: served.log.read_text().count("reloaded") == 4, timeout=60)
    assert await total("llmflow_requests_total", first, served) == 3

    served.process.kill()
    await eventually(lambda: "stopping" in served.log.read_text())
    await eventually(lambda: not first.is_running() or first.status() == psutil.STATUS_ZOMBIE, timeout=60)
