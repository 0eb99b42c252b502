"""What the Models page, the snippets and the playground make of kinds, retirement and notices."""

import time
from datetime import timedelta

import pytest
from django.utils import timezone

from accounts.services import restrictions
from proxy import runtime
from proxy.gateway import Gateway
from proxy.notices.services import set_notice
from tests.llmflow.console.conftest import errors_in
from tests.support.accounts import OPERATOR
from tests.support.configuration import model, pool

URL = "http://gpu.example"


@pytest.fixture
def world(world, configure, tmp_path, monkeypatch):
    soon = f"{timezone.now() + timedelta(days=9):%Y-%m-%d}"
    extras = {
        "embed": 'kind = "embedding"',
        "old": 'retires_at = "2020-01-01"\nfallbacks = ["coder", "chat"]',
        "unknown": "",
        "ageing": f'kind = "chat"\nretires_at = "{soon}"',
        "chat": 'kind = "chat"',
        "coder": 'kind = "chat"',
        "ranker": 'kind = "rerank"',
        "ears": 'kind = "transcription"',
    }
    config = configure(pool(), *(model(URL, name=name, extra=extra) for name, extra in extras.items()))
    monkeypatch.setattr(runtime, "running", Gateway(config, tmp_path / "data", time.monotonic))
    world.soon = soon
    return world


def test_only_current_chat_models_are_offered_for_a_chat(world):
    member = world.visit("member")
    assert member.get("playground").context["form"].fields["model"].choices == [
        ("chat", "chat"),
        ("coder", "coder"),
        ("ageing", f"ageing (retires on {world.soon})"),
        ("unknown", "unknown"),
    ]
    rows = member.get("models").context["rows"]
    assert {row["model"].name for row in rows if row["may_try"]} == {"chat", "coder", "ageing", "unknown"}


def test_each_kind_that_a_key_may_use_has_a_snippet_with_a_model_of_that_kind(world):
    def snippets(*models):
        restrictions.set_models(OPERATOR, world.nlp, list(models))
        return member.get(f"keys/{world.key}").context["snippets"]

    member = world.visit("member")
    found = snippets("old", "embed", "coder", "ranker", "ears")
    expected = {
        "curl": ("chat/completions", "coder"),
        "Embeddings": ("embeddings", "embed"),
        "Rerank": ("rerank", "ranker"),
        "Transcription": ("audio/transcriptions", "ears"),
    }
    assert all(
        f"/v1/{path}" in found[title] and name in found[title] for title, (path, name) in expected.items()
    )
    assert list(snippets("old", "embed")) == ["Embeddings"]


def test_a_retirement_is_said_beforehand_and_afterwards_with_only_usable_models(world):
    restrictions.set_models(OPERATOR, world.nlp, ["old", "ageing", "chat"])
    member = world.visit("member")
    assert f"ageing retires on {world.soon}" in member.get("").text
    page = member.get("models").text
    assert "Use chat instead." in page and "coder" not in page


def test_a_notice_is_text_and_only_for_those_who_may_use_its_model(world):
    restrictions.set_models(OPERATOR, world.nlp, ["chat"])
    end = timezone.now() + timedelta(hours=2)
    set_notice(OPERATOR, "<b>New drivers</b>", end, model="chat")
    set_notice(OPERATOR, "New weights", end, model="coder")
    set_notice(OPERATOR, "New cables", end, starts_at=end - timedelta(hours=1))
    page = world.visit("member").get("models").text
    assert "Maintenance of chat" in page and "&lt;b&gt;New drivers" in page
    assert "Planned maintenance from" in page
    assert "New weights" not in page and "/remove" not in page


def test_a_notice_that_has_ended_already_is_refused_beside_its_field(world):
    refused = world.visit().post("new/notice", text="New drivers", ends_at="2020-01-01T08:00")
    assert errors_in(refused) == {"ends_at": "This time has passed already."}
