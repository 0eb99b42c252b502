import json

import pytest

from proxy.endpoints.rewriting.grammar import grammar_and_patterns, may_have_grammar, read_demands
from proxy.engines.vocabulary import Vocabulary
from proxy.errors import ApiError

VOCABULARY = Vocabulary(endings={0: "<|end|>", 2: "<|stop|>"}, missing=frozenset({4, 6}))


def refusal(size=1000, **fields):
    """The field that is blamed, or None if the request passes."""
    body = json.dumps(fields).encode()
    try:
        if may_have_grammar(body):
            demands = read_demands(*grammar_and_patterns(body))
            demands.check_ids(size)
            demands.check(VOCABULARY)
    except ApiError as error:
        assert error.status == 400
        return error.param
    return None


def schema(pattern):
    return {"type": "object", "properties": {"pattern": {"type": "string", "pattern": pattern}}}


@pytest.mark.parametrize(
    "grammar",
    [
        "root ::= <[1000]>",
        "root ::= !<[99999999]>",
        f"root ::= <[{'9' * 5000}]>",
        f"root ::= <[{'0' * 20}1000]>",
        'root ::= "\\\\" <[1000]> "a"',
        'root ::= ["] <[1000]> ["]',
        'root ::= <"> <[1000]> <">',
        '# "\nroot ::= <[1000]> # "',
        '%llguidance {}\nstart: "a"',
        "root ::= <[2]>",
        'root ::= <[00]> "a"',
        "root ::= <|stop|>",
        r'root ::= "a\x00"',
        r'root ::= "\UFFFFFFFF"',
        r'root ::= "\u0004"',
        'root ::= "\x04"',
        r"root ::= [\x04\x06]",
        r"root ::= [\x00]",
        "root ::= [z-a]",
        r"root ::= [^\x00-\U0010FFFF]",
        r"root ::= [^b-\U0010FFFF\x01-a]",
        "#" * (2**20 + 1),
    ],
    ids=lambda grammar: ascii(grammar[:30]),
)
def test_a_grammar_that_would_abort_the_server_is_refused(grammar):
    assert refusal(grammar=grammar) == "grammar"


@pytest.mark.parametrize(
    "grammar",
    [
        "root ::= <[999]> <think>",
        "root ::= !<[2]> !<|stop|>",
        'root ::= "<[1000]>" "<|stop|>"',
        'root ::= "\\"<[1000]>"',
        "root ::= [<[1000]",
        "# <[1000]> [z-a]\nroot ::= [a-z]",
        r'root ::= "\"" ([^"\\\x7F\x00-\x1F] | "\\" ["\\bfnrt])* [ \t\n]',
        r'root ::= "\\x00" "\x05" [\x00-\x1F] [\x04-\x06] [^\x00] [+-] [-\]] [] [^] [ぁ-ゟ]',
    ],
)
def test_other_grammars_pass(grammar):
    assert refusal(grammar=grammar) is None


def test_no_token_may_be_named_while_the_vocabulary_is_unknown():
    assert refusal(size=None, grammar="root ::= <[1]>") == "grammar"


@pytest.mark.parametrize("field", ["json_schema", "response_format", "tools", "output_config"])
def test_a_schemas_patterns_are_held_to_the_same(field):
    for pattern in (r"^\x00$", "^a[z-a]$"):
        assert refusal(**{field: [schema(pattern)]}) == "grammar"
    assert refusal(**{field: [schema(r'^[\w-.]+"<[0-9]{2}\[z-a\][^\x00]\d$')]}) is None


@pytest.mark.parametrize(
    "ban", [{"ignore_eos": True}, {"logit_bias": [["a", False]]}, {"logit_bias": {"7": -1e39}}], ids=str
)
def test_no_token_may_be_banned_beside_a_grammar(ban):
    tools = [{"type": "function"}]
    for constraint in (
        {"grammar": 'root ::= "a"'},
        {"json_schema": {}},
        {"response_format": {"type": "json_object"}},
        {"tools": tools},
    ):
        assert refusal(**ban, **constraint) == next(iter(ban))
        assert refusal(**constraint, ignore_eos=False, logit_bias={"7": -100, "8": 0}) is None
    assert refusal(**ban, response_format={"type": "text"}, tools=tools, tool_choice="none") is None
