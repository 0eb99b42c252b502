import asyncio

from llmflow.core.db.queries import run_query
from llmflow.doctor.engines import check_engines
from tests.llmflow.console.conftest import Visitor
from tests.support.accounts import make_cast
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.engine import no_such_route


async def test_the_page_and_doctor_say_which_servers_resume_and_why_not(
    start_gateway, start_simulated, configure
):
    faults = None, "ignores_ids", None, "loses_text_with_tools"
    sound, old, embedder, toolless = [await start_simulated(fault=fault) for fault in faults]
    embedder.on_probe = no_such_route
    parts = (
        pool(),
        model(sound.url, old.url),
        model(toolless.url, name="coder"),
        model(embedder.url, name="embed"),
    )
    servers = (await start_gateway(*parts)).gateway.cluster.servers.values()
    await eventually(lambda: all(server.resuming_of("smollm2", "completions") for server in servers))

    page = await run_query(lambda: Visitor(make_cast().member).get("models"), deadline=60)
    summaries = {row["model"].name: row["pausing"] and row["pausing"].summary for row in page.context["rows"]}
    assert summaries == {"chat": "On 1 of 2 servers", "coder": "Yes", "embed": None}
    assert page.text.count("A server failed the probe: it began the answer again") == 1
    assert page.text.count("pauses no request that declares tools") == 1
    assert page.text.count("an owner waits") == 2

    findings = await asyncio.to_thread(list, check_engines(configure(*parts)))
    lines = [str(finding) for finding in findings if "resum" in finding.message]
    assert [line.split(", so")[0].split(" instead")[0] for line in lines] == [
        "ok         chat on gpu1: it resumes chat and completions",
        "warning    chat on gpu2: it cannot resume chat (it began the answer again",
        "ok         chat on gpu2: it resumes completions",
        "ok         coder on gpu1: it resumes chat (if it declares no tools) and completions",
    ]
