"""The console's uploads and downloads, through the whole ASGI application."""

import json

import pytest

from accounts.services import restrictions
from llmflow.core.db.queries import run_query
from proxy.batches.models import Batch, File
from tests.llmflow.console.conftest import Visitor
from tests.support.accounts import OPERATOR, make_cast, make_key
from tests.support.batches import hurried_batches, requests  # noqa: F401 - a fixture.
from tests.support.clock import eventually
from tests.support.configuration import model, pool
from tests.support.files import batches, form, line

pytestmark = pytest.mark.usefixtures("hurried_batches")

SETTINGS = batches("max_file_bytes = 300000\nteam_quota_bytes = 400000"), "limits { max_body_bytes = 100000 }"


@pytest.fixture
async def lab(start_gateway, engine):
    """The cast, the team's own key, and calls as the lead, who may charge that."""
    gateway, lab = await start_gateway(pool(), model(engine.url), *SETTINGS), await run_query(make_cast)
    (lab.key, lab.secret), lead = await run_query(make_key), await run_query(Visitor, lab.team_admin)
    session = {"cookie": lead.cookie, "x-csrf-token": lead.csrf_token, "authorization": ""}

    def upload(content, **headers):
        body, framing = form(content)
        return gateway.post(
            f"/console/new/batch-file?key={lab.key.id}", body, headers=session | framing | headers
        )

    lab.gateway, lab.upload, lab.get = gateway, upload, lambda path: gateway.get(path, headers=session)
    return lab


async def test_a_file_over_the_consoles_bound_is_run_and_belongs_to_its_uploader_alone(lab):
    content = requests(3, messages=[{"role": "user", "content": "word " * 10_000}])
    page = (await lab.upload(content)).json()["url"]
    await eventually(lambda: run_query(Batch.objects.filter(status="completed").exists))

    assert (await lab.get(f"{page}/input.jsonl")).body == content
    answers = await lab.get(f"{page}/output.jsonl")
    assert [json.loads(text)["custom_id"] for text in answers.body.splitlines()] == ["0", "1", "2"]
    assert answers.headers["content-disposition"].startswith("attachment")
    assert [(record.key, record.user_id) for record in await lab.gateway.records()] == [(lab.key.id, 0)] * 3
    for listing in ("files", "batches"):
        assert (await lab.gateway.get(f"/v1/{listing}", key=lab.secret)).json()["data"] == []


async def test_the_endpoint_is_the_one_that_the_first_line_names(lab):
    for content in (b"\xef\xbb\xbf\r\n" + line(url="embeddings", input="a"), b"id,prompt\n1,Hello", b""):
        assert (await lab.upload(content)).status == 200
    endpoints = await run_query(list, Batch.objects.order_by("created_at").values_list("endpoint", flat=True))
    assert endpoints == ["/v1/embeddings", "/v1/chat/completions", "/v1/chat/completions"]


async def test_an_upload_that_is_refused_leaves_nothing(lab, monkeypatch):
    assert (await lab.upload(requests(1), **{"x-csrf-token": "wrong"})).status == 403
    assert (await lab.upload(requests(1), cookie="")).status == 401
    assert (await lab.upload(bytes(300_001))).error["code"] == "request_too_large"
    monkeypatch.setattr("proxy.batches.batches.MAX_OPEN_PER_PERSON", 0)
    assert (await lab.upload(requests(1))).error["code"] == "too_many_batches"
    await run_query(restrictions.set_allowlist, OPERATOR, lab.key, ["192.0.2.0/24"])
    assert (await lab.upload(requests(1))).error["code"] == "network_not_allowed"
    assert not await run_query(File.objects.available().exists)


async def test_the_page_can_learn_of_a_refusal_before_it_sends_the_file(lab):
    def ask(size):
        return lab.get(f"/console/new/batch-file?key={lab.key.id}&bytes={size}")

    assert (await ask(300_000)).status == 200
    assert (await ask(300_001)).error["code"] == "request_too_large"
    await lab.upload(bytes(200_000))
    assert (await ask(300_000)).error["code"] == "file_quota_exceeded"
