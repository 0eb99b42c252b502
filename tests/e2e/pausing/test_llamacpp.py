"""Pausing through `serve` on real llama-servers. `make bench-pausing` makes every cut, and on vLLM too."""

import pytest

from tests.e2e.pausing import checks
from tests.e2e.pausing.clients import site_on
from tests.e2e.pausing.cutter import cutter_before
from tests.e2e.pausing.engines import real_engines
from tests.support.real import INSTALLED

pytestmark = pytest.mark.long

# Spares the probes of the cache, and a resumed answer most of its prompt.
QUICK = 'cache_isolation = "none"'


@pytest.fixture
def engines(tmp_path):
    if not (INSTALLED / "smollm2.gguf").exists():
        pytest.skip("llama-server is not installed: run tests/real/llama-server --version")
    with real_engines("llamacpp", tmp_path / "engines", count=2) as both:
        yield both


async def test_borrowers_give_way_and_a_cut_answer_goes_on(tmp_path, engines):
    engine = engines[0]

    def after_the_angle_brackets(cuts):
        return [next(cut for cut in cuts if cut[1].endswith("items"))]

    async with (
        cutter_before(engine.url) as cutter,
        site_on(tmp_path, engine.kind, cutter.url, settings=QUICK) as site,
    ):
        await checks.owners_pause_borrowers(site, engine, tokens=48)
        body = engine.hard_answers()["reasoning"]
        await checks.cut_everywhere(site, cutter, engine.kind, body, after_the_angle_brackets)


async def test_no_stream_fails_when_one_of_two_servers_is_killed(tmp_path, engines):
    async with site_on(tmp_path, "llamacpp", *(engine.url for engine in engines), settings=QUICK) as site:
        await checks.streams_outlive_a_server(site, engines, 32, engines[0].kill)
