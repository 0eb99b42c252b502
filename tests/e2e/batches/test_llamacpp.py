"""The official SDK runs batches through the real llama-server, and nobody else can read them."""

import httpx
import openai
import pytest

from tests.e2e.batches.site import (
    CHAT,
    Site,
    as_file,
    client_of,
    files_holding,
    has_ended,
    lines_of,
    submit,
    until,
)
from tests.support.configuration import MASTER_KEY, model, pool

pytestmark = pytest.mark.long

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
FILENAME, NOTE = "wombat-study.jsonl", "numbat-cohort"
PRIVATE = [*CAPITALS, *CAPITALS.values(), "wombat", "numbat"]
GREEDY = {"model": "chat", "temperature": 0}
QUESTION = "What is the capital of {}?"
# For each endpoint, a line's body for a country, and the text of its answer.
GENERATING = {
    CHAT: (
        lambda country: {
            "messages": [{"role": "user", "content": QUESTION.format(country)}],
            "max_tokens": 12,
        },
        lambda body: body["choices"][0]["message"]["content"],
    ),
    "/v1/completions": (
        lambda country: {"prompt": f"The capital of {country} is", "max_tokens": 4},
        lambda body: body["choices"][0]["text"],
    ),
    "/v1/responses": (
        lambda country: {"input": QUESTION.format(country), "max_output_tokens": 16},
        lambda body: body["output"][0]["content"][0]["text"],
    ),
}


@pytest.fixture
async def site(llama_server, tmp_path):
    with Site(tmp_path, pool(capacity=2), model(llama_server, engine="llamacpp")) as site:
        await site.start()
        yield site


def person(served, name, role, **scope):
    """Gives an admin token of theirs."""
    served.admin("POST", "users", {"name": name}).raise_for_status()
    served.admin("PUT", f"users/{name}/roles", {"role": role, **scope}).raise_for_status()
    return served.admin("POST", f"users/{name}/tokens", {}).json()["token"]


def key_made_with(served, token, team="nlp", **fields):
    headers = {"authorization": f"Bearer {token}"}
    body = {"team": team, **fields}
    made = httpx.post(f"{served.url}/admin/keys", json=body, headers=headers, trust_env=False, timeout=30)
    return made.raise_for_status().json()["key"]


async def run_watched(site, client, bodies, url):
    """Runs a batch, and searches the gateway's files, its database and its log all the while."""

    def ends_unseen(batch):
        assert files_holding(site.folder, *PRIVATE) == []
        return has_ended(batch)

    batch = await submit(client, as_file(bodies, url), url, FILENAME, metadata={"study": NOTE})
    batch = await until(client, batch, ends_unseen)
    assert (batch.status, batch.endpoint, batch.metadata) == ("completed", url, {"study": NOTE})
    lines = await lines_of(client, batch.output_file_id)
    return batch, {line["custom_id"]: line["response"]["body"] for line in lines}


async def test_each_endpoint_answers_and_nothing_is_kept_in_clear(site):
    served, tokens = site.replicas["only"], [0, 0]
    async with client_of(served, served.new_key()) as client:
        for url, (ask, text_of) in GENERATING.items():
            bodies = {country: GREEDY | ask(country) for country in CAPITALS}
            batch, answers = await run_watched(site, client, bodies, url)
            for country, capital in CAPITALS.items():
                assert capital in text_of(answers[country]), url
            tokens = [tokens[0] + batch.usage.input_tokens, tokens[1] + batch.usage.output_tokens]

        bodies = {country: {"model": "chat", "input": [country, city]} for country, city in CAPITALS.items()}
        bodies["too long"] = {"model": "chat", "input": "France " * 3000}
        batch, answers = await run_watched(site, client, bodies, "/v1/embeddings")
        sizes = {name: [len(item["embedding"]) for item in body["data"]] for name, body in answers.items()}
        assert sizes == {country: [576, 576] for country in CAPITALS}
        (refused,) = await lines_of(client, batch.error_file_id)
        assert (refused["custom_id"], refused["response"]["status_code"]) == ("too long", 400)
        assert (batch.request_counts.completed, batch.request_counts.failed) == (3, 1)

    assert served.stop() == 0
    (billed,) = served.export()
    assert int(billed["prompt_tokens"]) == tokens[0] + batch.usage.input_tokens
    assert int(billed["completion_tokens"]) == tokens[1]
    assert files_holding(site.folder, *PRIVATE) == []


async def test_no_other_key_team_or_admin_can_read_a_batch(site):
    served = site.replicas["only"]
    ann, ben = (person(served, name, "member", team="nlp") for name in ("ann", "ben"))
    served.admin("PUT", "users/ann/roles", {"role": "member", "team": "chem"}).raise_for_status()
    lead = person(served, "lead", "team_admin", team="nlp")
    ask, _ = GENERATING[CHAT]
    async with client_of(served, key_made_with(served, ann)) as client:
        batch, _ = await run_watched(site, client, {"France": GREEDY | ask("France")}, CHAT)
    files = [batch.input_file_id, batch.output_file_id]

    others = {
        "a teammate": key_made_with(served, ben),
        "the lead": key_made_with(served, lead, owner="lead"),
        "the team's own key": served.new_key("nlp"),
        "another team": served.new_key("chem"),
        "the same person in another team": key_made_with(served, ann, "chem"),
        "a key that the lead made in her name": key_made_with(served, lead, owner="ann"),
    }
    for who, key in others.items():
        async with client_of(served, key) as other:
            assert (await other.files.list()).data == (await other.batches.list()).data == [], who
            calls = [(other.batches.retrieve, batch.id), (other.batches.cancel, batch.id)]
            calls += [
                (getattr(other.files, how), id) for how in ("retrieve", "content", "delete") for id in files
            ]
            for call, id in calls:
                with pytest.raises(openai.NotFoundError):
                    await call(id)
            with pytest.raises((openai.NotFoundError, openai.BadRequestError)):
                await other.batches.create(input_file_id=files[0], endpoint=CHAT, completion_window="24h")

    for secret in (MASTER_KEY, lead):
        with httpx.Client(base_url=served.url, trust_env=False, timeout=30) as admin:
            assert admin.post("/console/sign-in", data={"secret": secret}).is_redirect
            bearer = {"authorization": f"Bearer {secret}"}
            assert admin.get(f"/v1/files/{files[1]}/content", headers=bearer).status_code == 401
            for part in ("input", "output"):
                assert admin.get(f"/console/batches/{batch.id}/{part}.jsonl").status_code == 404
            for path in ("batches", f"batches/{batch.id}"):
                for seen in (admin.get(f"/admin/{path}", headers=bearer), admin.get(f"/console/{path}")):
                    assert batch.id in seen.text
                    assert [text for text in PRIVATE if text in seen.text] == []

    async with client_of(served, key_made_with(served, ann)) as her_next:
        assert (await her_next.files.retrieve(files[0])).filename == FILENAME
        assert "Paris" in (await her_next.files.content(files[1])).text
