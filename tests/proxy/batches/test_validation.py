"""Input files as people make them."""

import codecs
import gzip
import json
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from accounts.callers import Caller
from proxy.batches import input_lines
from proxy.batches.input_lines import read_lines, request_of
from proxy.batches.validation import validate
from tests.support.files import line
from tests.support.gateway import CHAT

CALLER = Caller(key_id="key", org="north", team="nlp")
A, B = line("a"), line("é\u2028b")
OBJECTS = [json.loads(A), json.loads(B)]


def changed(**fields):
    return json.dumps({name: value for name, value in (OBJECTS[1] | fields).items() if value}).encode()


@pytest.fixture
def check(gateway, store):
    async def check(content, caller=CALLER):
        return await validate(await store(content), "/v1/chat/completions", caller, gateway.gateway.catalogue)

    return check


async def test_files_as_people_save_them_give_the_same_requests(gateway, store, monkeypatch):
    numbers = {
        A + b"\n" + B + b"\n": [1, 2],
        A + b"\n" + B: [1, 2],
        A + b"\r" + B: [1, 2],
        codecs.BOM_UTF8 + A + b"\r\n" + codecs.BOM_UTF8 + B + b"\r\n": [1, 2],
        b"\n \t\r\n " + A + b"\r\n\r\n" + B + b" \n\n": [3, 5],
        A + b"\n" + changed(method="post", url="/chat/completions/"): [1, 2],
        A + b"\n" + changed(body=CHAT | {"stream": True, "stream_options": {}}): [1, 2],
    }
    for content, expected in numbers.items():
        file = await store(content)
        # With the second, every line end and every character is cut in two.
        for step in (1000, 1):
            monkeypatch.setattr(input_lines, "STEP_BYTES", step)
            lines = [each async for each in read_lines(file)]
            assert [each.number for each in lines] == expected
        requests = [await request_of(each, "ann") for each in lines]
        assert [(custom_id, json.loads(body)) for custom_id, body in requests] == [
            (each["custom_id"], CHAT) for each in OBJECTS
        ]
        checked = await validate(file, "/v1/chat/completions", CALLER, gateway.gateway.catalogue)
        assert (checked.model, checked.lines, checked.problems) == ("chat", 2, [])


async def test_a_file_of_another_format_gets_one_problem_that_names_the_format(check):
    text = (A + b"\n" + B).decode()
    for content, advice in [
        (json.dumps(OBJECTS).encode(), "JSON array"),
        (json.dumps(OBJECTS * 1000).encode(), "JSON array"),
        (json.dumps(OBJECTS, indent=2).encode(), "JSON array"),
        (json.dumps(OBJECTS[0], indent=2).encode(), "spread over many lines"),
        (b"custom_id,prompt\na,Hello\n", "CSV"),
        (codecs.BOM_UTF8 + b'"custom_id";"prompt"\r\n', "CSV"),
        (b"// Sweep 3, second try\n" + A, "comment"),
        (b"```jsonl\n" + A + b"\n```", "code fence"),
        (text.encode("utf-16"), "UTF-16"),
        (text.encode("utf-16-le"), "UTF-16"),
        (text.encode("utf-16-be"), "UTF-16"),
        (gzip.compress(text.encode(), mtime=0), "compressed"),
    ]:
        (problem,) = (await check(content)).problems
        assert (problem["code"], problem["line"]) == ("invalid_json_line", 1)
        assert advice in problem["message"]


async def test_each_bad_line_is_named_by_its_number_without_being_quoted(check):
    bad = [
        (b'{"custom_id": "private', "invalid_json_line", "column"),
        (b"{'custom_id': 'private'}", "invalid_json_line", "double quotes"),
        ('{"custom_id": "privaté"}'.encode("cp1252"), "invalid_json_line", "Save the file as UTF-8"),
        (b'"private"', "invalid_json_line", "JSON object"),
        (json.dumps(CHAT).encode(), "invalid_request", '"body"'),
        (changed(custom_id=7), "invalid_request", "in quotes"),
        (changed(custom_id="private" * 100), "invalid_request", "512"),
        (changed(method="GET"), "invalid_request", "POST"),
        (changed(url="/v1/embeddings"), "url_mismatch", "/v1/chat/completions"),
        (changed(body={"messages": []}), "invalid_request", '"model"'),
        (changed(body={"model": "chat", "prompt": "private"}), "invalid_request", '"messages"'),
        (line("private"), "duplicate_custom_id", "Line 1 "),
        (line("c", model="private"), "model_not_found", "/v1/models"),
        (line("d", model="other"), "model_mismatch", "Line 1 "),
        (line("e", user="private" * 10_000), "invalid_request", "50,000 bytes"),
    ]
    sound = [line("private"), b"", line("b", model="alias")]
    problems = (await check(b"\n".join(sound + [text for text, _, _ in bad]))).problems
    assert [(each["line"], each["code"]) for each in problems] == [
        (number, code) for number, (_, code, _) in enumerate(bad, start=4)
    ]
    for problem, (_, _, advice) in zip(problems, bad, strict=True):
        assert advice in problem["message"]
    assert "privat" not in str(problems)


async def test_a_barred_model_looks_like_one_that_does_not_exist(check):
    barred = await check(A, replace(CALLER, allowed_models=frozenset({"other"})))
    assert barred.problems == (await check(line(model="none"))).problems != []


async def test_a_model_that_has_retired_or_is_of_another_kind_is_refused(gateway, store):
    file, catalogue = await store(A), gateway.gateway.catalogue
    for change, code in [
        ({"retires_at": datetime(2020, 1, 1, tzinfo=UTC)}, "model_retired"),
        ({"kind": "embedding"}, "unsupported_endpoint"),
    ]:
        models = {"chat": replace(catalogue.models["chat"], **change)}
        checked = await validate(file, "/v1/chat/completions", CALLER, replace(catalogue, models=models))
        assert [(each["line"], each["code"]) for each in checked.problems] == [(1, code)]


async def test_the_lines_and_the_problems_are_bounded(check):
    lines = [line(str(number)) for number in range(151)]
    assert (await check(b"\n\n".join(lines[:150]))).problems == []
    (problem,) = (await check(b"\n".join(lines))).problems
    assert (problem["code"], problem["line"]) == ("too_many_tasks", 151)
    assert len((await check(b"{}\n" * 140)).problems) == 100
    for empty in (b"", codecs.BOM_UTF8 + b"\r\n"):
        assert [each["code"] for each in (await check(empty)).problems] == ["empty_file"]
