import itertools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.endpoints import ENDPOINTS, json_structure
from proxy.endpoints.json_structure import MAX_CONTAINERS, MAX_FLOATS, MAX_STRINGS, MAX_VALUES
from proxy.endpoints.rewriting.parsing import (
    decode,
    encode,
    parse,
)
from proxy.endpoints.rewriting.prepare import REMOVED_FIELDS
from proxy.errors import ApiError
from tests.proxy.endpoints.samples import body_for, rewrite
from tests.support.configuration import model, pool

READ = [
    *("n", "n_cmpl", "n_predict", "best_of", "max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("stream", "stream_options", "messages", "prompt", "input", "content", "tools", "type", "tokens"),
    *("documents", "query", "data_1", "url", "uuid", "data", "encoding_format", "background", "add_special"),
]
PATHS = st.sampled_from(sorted(ENDPOINTS))
TEXT = st.text('a"\\{,:\n\0é🙂', max_size=8)


def values(keys):
    leaves = st.none() | st.booleans() | st.integers(-2, 200) | st.sampled_from([2.0, 0.5, "8", "true", "é"])
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=5,
    )


KEYS = st.sampled_from(READ + sorted(REMOVED_FIELDS))


@given(PATHS, st.dictionaries(KEYS, values(KEYS), max_size=4))
def test_any_body_is_refused_clearly_or_sent_as_it_was_counted(path, fields):
    try:
        request = rewrite(path, body_for(path, model="limited") | fields)
    except ApiError as error:
        assert error.status == 400
        return
    body, work = json.loads(request.body), request.work
    assert not REMOVED_FIELDS & set(body)
    assert body.get("stream", False) is work.stream
    if work.generates:
        assert not {"n_cmpl", "n_predict", "max_completion_tokens"} & set(body)
        assert body.get("n", 1) * work.prompts <= work.sequences
        assert (body.get("max_tokens", body.get("max_output_tokens")) or 1) == work.max_tokens <= 100


@given(PATHS, st.dictionaries(TEXT.map("x-{}".format), values(TEXT), max_size=3))
def test_unknown_fields_pass_through(path, fields):
    stated = {name: value for name, value in fields.items() if value is not None}
    assert stated.items() <= json.loads(rewrite(path, body_for(path) | fields).body).items()


@given(PATHS, st.integers(0, 200), st.integers(0, 3), st.binary(max_size=4))
def test_a_damaged_body_is_refused_or_sent_as_sound_json(path, at, lost, junk):
    raw = json.dumps(body_for(path)).encode()
    at %= len(raw)
    try:
        request = rewrite(path, raw[:at] + junk + raw[at + lost :])
    except ApiError as error:
        assert error.status in (400, 404)
    else:
        assert json.loads(request.body)["model"] == "smollm2"


def bad_bodies(path):
    def plus(field):
        return json.dumps(body_for(path)).encode()[:-1] + b", " + field + b"}"

    return [
        (b"", 400, "not valid JSON"),
        (b"model=chat", 400, "not valid JSON"),
        (b"\xff\xfe{}", 400, "UTF-8"),
        (b'["chat"]', 400, "JSON object"),
        (plus(b'"seed": NaN'), 400, "NaN"),
        (plus(b'"seed": ' + b"9" * 5000), 400, "long number"),
        (plus(b'"seed": 1e999'), 400, "too large"),
        (plus(b'"model": "chat"'), 400, "duplicate"),
        (plus(b'"a": {"b": 1, "b": 2}'), 400, "duplicate"),
        (plus(rb'"a": {"b": 1, "b": "\u003a"}'), 400, "duplicate"),
        (plus(rb'"a": {"b": 1, "b": "\u003A"}'), 400, "duplicate"),
        (plus(b'"pri\\u006frity": -1'), 400, "escapes"),
        (plus(b'"a": ' + b"[" * 300 + b"]" * 300), 400, "nested"),
        (plus(b'"a": ' + b"[" * 20_000 + b"]" * 20_000), 400, "nested"),
        (plus(b'"a": "' + b"a" * 50_000 + b'"'), 413, "50000 bytes"),
        (body_for(path, model=["chat"]), 400, '"model"'),
        (body_for(path, model="absent"), 404, "does not exist"),
        (body_for(path, stream="perhaps"), 400, '"stream"'),
        (dict.fromkeys(body_for(path), 7) | {"model": "chat"}, 400, "required"),
        ({"model": "chat"}, 400, '"'),
    ]


async def test_bad_input_is_refused_in_the_endpoints_dialect_and_takes_nothing(start_gateway, engine):
    gateway = await start_gateway("limits { max_body_bytes = 50000 }", pool(capacity=1), model(engine.url))
    gateway.key = await gateway.new_key(max_inflight=1)
    for path in ENDPOINTS:
        for body, status, cause in bad_bodies(path):
            reply = await gateway.post(path, body)
            assert (reply.status, cause in reply.error["message"]) == (status, True), (path, reply.error)
            if path.startswith("/v1/messages"):
                assert reply.json()["type"] == "error"
            else:
                assert set(reply.error) == {"message", "type", "param", "code"}
    assert engine.received == []
    assert (await gateway.chat()).status == 200


@pytest.mark.parametrize(
    ("item", "count", "cause"),
    [
        ({}, MAX_CONTAINERS, "objects and lists"),
        ("", MAX_STRINGS, "strings"),
        (0, MAX_VALUES, "values"),
        (0.5, MAX_FLOATS + 1, "floats"),
        (1e100, MAX_FLOATS + 1, "floats"),
    ],
)
def test_values_are_bounded_and_punctuation_in_a_prompt_is_not(item, count, cause):
    body = {"path": "C:\\", "prompt": '"{[,.' * max(count, MAX_STRINGS)}
    assert parse(json.dumps(body).encode()) == body
    with pytest.raises(ApiError) as raised:
        parse(json.dumps(body | {"messages": [item] * count}).encode())
    assert cause in raised.value.message


@pytest.mark.parametrize("piece", range(1, 8))
def test_strings_are_told_from_the_rest_wherever_a_scan_is_cut(monkeypatch, piece):
    monkeypatch.setattr(json_structure, "PIECE", piece)
    strings = ["".join(marks) for marks in itertools.product('\\"[\n', repeat=4)]
    raw = json.dumps([{text: 1.5} for text in strings]).encode()
    assert b"".join(json_structure.structure_of(raw)) == b"[%b]" % b",".join([b"{:.}"] * len(strings))


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        (r"cut \ud83d", "cut \ufffd"),
        (r"\uDE00 cut", "\ufffd cut"),
        (r"\ud83d\ud83d\ude00", "\ufffd😀"),
        (r"\\ud83d \ud83d", "\\ud83d \ufffd"),
    ],
)
def test_half_an_emoji_becomes_the_replacement_character(sent, read):
    assert parse(f'{{"{sent}": ["{sent}"]}}'.encode()) == {read: [read]}


@pytest.mark.parametrize("rest", ["", ',"b":"é"', r',"b":"\u00e9"'])
@pytest.mark.parametrize("number", [-9223372036854776000, 18446744073709552000, 2**64 - 1, 10**100])
def test_an_integer_is_passed_on_digit_for_digit(number, rest):
    encoded = encode(parse(f'{{"a":{number}{rest}}}'.encode()))
    assert encoded.startswith(b'{"a":%d' % number)
    assert encode(decode(encoded)) == encoded


STRINGS = [
    '"a"',
    '"é"',
    r'"\u00e9"',
    r'"\""',
    r'"\u0022"',
    '":"',
    r'"\u003a"',
    r'"\\"',
    r'"\\\""',
    r'"\ud83d\ude00"',
    '"😀"',
    '"e+1,"',
]
NUMBERS = ["0", "-0", "0.1", "1e5", "1E+30", "1e-400", str(2**64 - 1), str(2**64), str(-(2**63) - 1)]


def random_object(chance, depth=0):
    def value():
        if depth < 3 and chance.random() < 0.3:
            return chance.choice(["{}", "[{}]"]).format(random_object(chance, depth + 1))
        return chance.choice([*STRINGS, *NUMBERS, "null"])

    pairs = (f"{chance.choice(STRINGS)}:{value()}" for _ in range(chance.randrange(4)))
    return "{" + chance.choice([",", ", "]).join(pairs) + "}"


def test_a_body_means_what_it_means_to_python_unless_a_key_is_repeated():
    def without_repeats(pairs):
        if len(dict(pairs)) < len(pairs):
            raise KeyError
        return dict(pairs)

    chance = random.Random(0)
    for text in (random_object(chance) for _ in range(3000)):
        try:
            meant = json.loads(text, object_pairs_hook=without_repeats)
        except KeyError:
            with pytest.raises(ApiError) as refused:
                parse(text.encode())
            assert "duplicate key" in refused.value.message
        else:
            assert repr(json.loads(encode(parse(text.encode())))) == repr(meant), text
