"""The alert rules and the dashboard, against the real promtool and Prometheus."""

import asyncio
import contextlib
import json
import math
import re
from pathlib import Path

import httpx
import pytest

from tests.deploy.programs import DEPLOY, ROOT, adapted, output, program
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import delta, error, hang_up, in_turn
from tests.support.load import through
from tests.support.processes import answers, free_port, running, wait_until
from tests.support.slots import Slots

pytestmark = pytest.mark.long

RULES = DEPLOY / "monitoring/alerts.yml"
RULE_TESTS = Path(__file__).with_name("alerts_test.yml")
MANUAL = ROOT / "docs/reference/monitoring.md"
METRICS_TOKEN = "test-metrics-token-0123456789abcdefg"


def test_every_alert_is_valid_fires_when_it_should_and_is_documented():
    output(program("promtool"), "check", "rules", "--lint-fatal", RULES)
    output(program("promtool"), "test", "rules", RULE_TESTS)
    alerts = set(re.findall(r"- alert: (\w+)", RULES.read_text()))
    assert alerts == set(re.findall(r"- alertname: (\w+)", RULE_TESTS.read_text()))
    assert alerts == set(re.findall(r"`(Llmflow\w+)`", MANUAL.read_text()))


@contextlib.contextmanager
def scraping(served, folder):
    """Prometheus with the compose file's configuration."""
    changes = {
        "gateway:8080": f"127.0.0.1:{served.port}",
        "/run/secrets": folder,
        "alerts.yml": RULES,
        "15s": "500ms",
    }
    (folder / "prometheus.yml").write_text(adapted("compose/prometheus.yml", changes))
    address, log = f"127.0.0.1:{free_port()}", folder / "prometheus.log"
    options = "--config.file=prometheus.yml", "--storage.tsdb.path=series", f"--web.listen-address={address}"
    with running([program("prometheus"), *options], log, cwd=folder) as process:
        wait_until(lambda: answers(f"http://{address}/-/ready"), process, log)
        yield f"http://{address}/api/v1"


def dashboard_queries():
    panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    return [query.replace("$pool", "main").replace("$__rate_interval", "1m") for query in queries]


async def overload(route, engine):
    """Brings about a retry, an estimate, a timeout, shedding and a reclaim, and leaves requests flowing."""
    engine.reply = in_turn(error(500), hang_up(delta("word")))
    await route.send("north", stream=True)
    engine.reply = slots = Slots(4)
    for _ in range(12):
        route.send("south")
    await eventually(lambda: route.metric("llmflow_queue_timeouts_total"))
    route.send("north")
    await eventually(lambda: route.metric("llmflow_reclaims_total"))
    slots.finish_all()
    engine.reply = Slots(4, seconds=0.1)
    route.keep_sending("north", 2, stream=True)
    route.keep_sending("south", 3)


@pytest.fixture
async def prometheus(serve, engine, tmp_path):
    program("prometheus")
    (tmp_path / "metrics.token").write_text(METRICS_TOKEN)
    served = await asyncio.to_thread(
        serve,
        'metrics_token_file = "metrics.token"',
        pool(extra='queue_size = 4\nqueue_timeout = "1s"\nreclaim_after = "10ms"'),
        model(engine.url, upstream="max_active = 4"),
    )
    with scraping(served, tmp_path) as url:
        async with (
            through(served, north="nlp", south="chem") as route,
            httpx.AsyncClient(base_url=url, trust_env=False, timeout=30) as client,
        ):
            await overload(route, engine)
            yield client


async def has_data(prometheus, query):
    found = (await prometheus.get("query", params={"query": query})).raise_for_status().json()["data"]
    return any(math.isfinite(float(series["value"][1])) for series in found["result"])


async def test_a_loaded_gateway_feeds_every_panel_and_rule_with_documented_metrics(prometheus):
    unanswered = dashboard_queries() + re.findall(r"llmflow_\w+|up{.*?}", RULES.read_text())
    unanswered += re.findall(r"llmflow_(?:upstream_\w+{.*?}|requests_total{status.*?})", RULES.read_text())

    async def all_answered():
        await asyncio.sleep(0.25)
        unanswered[:] = [query for query in unanswered if not await has_data(prometheus, query)]
        return not unanswered

    with contextlib.suppress(AssertionError):
        await eventually(all_answered, timeout=60)
    assert unanswered == []

    families = (await prometheus.get("metadata")).json()["data"]
    ours = {name.removeprefix("llmflow_") for name in families if name.startswith("llmflow_")}
    assert ours == set(re.findall(r"^\| `([a-z_]+)` \|", MANUAL.read_text().partition("## Alerts")[0], re.M))
