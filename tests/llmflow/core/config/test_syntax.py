import contextlib
import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmflow.core.config import ConfigError, loads
from llmflow.core.config.problems import ProblemError
from llmflow.core.config.syntax import read_blocks
from tests.support.configuration import BASE, model, pool


def read(text):
    problems = []
    try:
        attributes = read_blocks(text, problems).attributes
    except ProblemError as error:
        return {}, [error.problem]
    return {name: attribute.value for name, attribute in attributes.items()}, problems


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("0.5 + 0.25", Decimal("0.75")),
        ("1e3", 1000),
        ("2 * (3 + 4) - 10 % 4", 12),
        ("-(1 + 1)", -2),
        ("(1 +\n 2)", 3),
        ("1 < 2 && !false ? 7 : 8", 7),
        ("1 == true", False),
        ("/* why */ 1 /* and */", 1),
        ("null", None),
        ('["a", # first\n "b",]', ["a", "b"]),
        (r'"tab\t quote\" slash\\ \u00e9\U0001F600"', 'tab\t quote" slash\\ \u00e9\U0001f600'),
        ('"$${x} %%{y} $5 100%"', "${x} %{y} $5 100%"),
        ('"port ${8000 + 80}"', "port 8080"),
        ('"http://a.example/#x /* y */"', "http://a.example/#x /* y */"),
        ("<<END\n  one\n  $${two}\nEND", "  one\n  ${two}\n"),
        ("<<-END\n    one\n      ${1 + 1}\n    END", "one\n  2\n"),
        ("1-0.8125", Decimal("0.1875")),
        ("1 -1e-1--2", Decimal("2.9")),
        ("[-1, -2.5]", [-1, Decimal("-2.5")]),
        ("(1\n - 3 # why\n)", -2),
        ("!!true", True),
        ('"8" * 2 - "-1e1"', 26),
        ('"true" && !"0" ? 1 : 2', 1),
        ('"1" == 1', False),
        ("[1] == [true]", False),
        ("{ a = [1.0] } == { a = [1] }", True),
        ('true ? 1 : "b"', "1"),
        ('true ? null : "b"', None),
        ("false ? 1 / 0 : 2", 2),
        ("[1, 2][0]", 1),
        ('[[1, 2]]["0"][2 - 1]', 2),
        ("[1, 2].1", 2),
        ("{ a-b = 1, if = 2 }.a-b", 1),
        ('{ ("x${1}") : 3, "\\u0041" = 4 }["x1"] + { "\\u0041" = 4 }.A', 7),
        ("{\n c = 1\n d = -2\n}.d", -2),
        ('"x ${~ "a" ~} y"', "xay"),
        ('"${"x" ~}${" y"} ${1\n}"', "x y 1"),
        ("<<-END\n\t\tone\n  \ttwo\n\n  END", "one\n\ttwo\n\n"),
        ("<<_É\none ${~ 1 ~}\n  _É two\n_É", "one1_É two\n"),
        ("<<END\nEND", ""),
    ],
)
def test_constant_expressions_are_evaluated(expression, value):
    assert read(f"a = {expression}\nb = 1") == ({"a": value, "b": 1}, [])


@pytest.mark.parametrize("name", ["Équipe", "हिन्दी", "研究-2", "_a", "in"])
def test_a_bare_label_may_be_in_any_script(name):
    problems = []
    assert (read_blocks(f"org {name} {{}}", problems).blocks[0].labels, problems) == ((name,), [])


def test_an_escape_does_not_swallow_the_next_attribute():
    assert read('a = "$${x"\nb = "y}"') == ({"a": "${x", "b": "y}"}, [])


@pytest.mark.parametrize(
    ("text", "position", "message"),
    [
        ("a = env.HOME", (1, 5), "Variables not allowed"),
        ('a = "${x}"', (1, 8), "Variables not allowed"),
        ("a = <<E\n${x}\nE", (1, 5), "Variables not allowed"),
        ("a = true ? 1 : x", (1, 16), "Variables not allowed"),
        ('\na = file("/etc/shadow")', (2, 5), "Function calls not allowed"),
        ('a = "%{ if true }x%{ endif }"', (1, 6), "directives are not allowed"),
        ("a = [for x in [1] : 2]", (1, 5), "only constants"),
        ("a = 1\na = 2", (2, 1), "already set on line 1"),
        ("a = 1 b = 2", (1, 7), "a line of its own"),
        ('a = "one\ntwo"', (1, 6), "no closing quote"),
        (r'a = "C:\keys"', (1, 6), "unknown escape"),
        (r'a = "\ud800"', (1, 6), "unknown escape"),
        ('org "${1}" {}', (1, 5), "label cannot be a template"),
        ('org "a"\n{\n}', (2, 1), "belongs on the line"),
        ('org "a" {\n  team "b" {}\n\norg "c" {\n}\n', (1, 9), "this { is never closed"),
        ("a {\n  b {\n    c = 1\n", (2, 5), "this { is never closed"),
        ("a = [1,\n", (1, 5), "this [ is never closed"),
        ('a = ["x"\nb = 2', (2, 1), "a comma or a ] is missing"),
        ('a = "one\nb = "two"', (1, 6), "no closing quote"),
        ("a = 1\n/* why\nb = 2", (2, 2), "has no */"),
        ("a = <<END\none\nEDN", (1, 5), "a last line with only that name"),
        ("a = 1;", (1, 6), "nothing after it"),
        ("\x1b[1ma = 1", (1, 1), "a colour code"),
        ("org a\u2192b {}", (1, 6), "unexpected '\u2192'"),
        ("a\u200b = 1", (1, 2), "unexpected '\\u200b'"),
        ("a = [1][1]", (1, 8), 'no element "1"'),
        ("a = [1][-1]", (1, 8), 'no element "-1"'),
        ('a = "text".size', (1, 11), 'no element "size"'),
        ("a = [1][*]", (1, 5), "only constants"),
        ("a = 1 / 0", (1, 5), "division by zero"),
        ("a = " + "9" * 8000, (1, 5), "out of range"),
        ('a = 1 + "b"', (1, 9), "expected a number"),
        ("a = \u201cb\u201d", (1, 5), "straight double quotes"),
        ("a = " + "[" * 3000, (1, 37), "nested more than"),
        ("a {\n" * 3000, (33, 3), "nested more than"),
        ("a = " + "1 + " * 3000 + "1", (1, 5), "too long"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_hcl_or_static_evaluation_forbids_is_reported_in_place(text, position, message):
    (problem,) = read(text)[1]
    assert message in problem.message
    assert problem.position == position


@given(st.text())
def test_any_text_survives_being_quoted(text):
    escaped = "".join(
        f"\\U{ord(char):08x}" if char < " " else json.dumps(char, ensure_ascii=False)[1:-1] for char in text
    )
    quoted = escaped.replace("$", "\\u0024").replace("%", "\\u0025")
    assert read(f'a = "{quoted}"') == ({"a": text}, [])


SAMPLE = BASE + pool() + model("http://gpu.example")
FRAGMENTS = [
    *'{}[]()"=,.\n\\$%-+*/?:!<#',
    "${",
    "$${",
    "<<E\n",
    "\nE\n",
    "null",
    "true",
    "1e99",
    "x",
    '""',
    "\0",
]


@given(
    st.lists(
        st.tuples(st.integers(0, len(SAMPLE)), st.integers(0, 8), st.sampled_from(FRAGMENTS)), max_size=4
    )
)
def test_a_damaged_file_loads_or_is_refused_with_positions(edits):
    text = SAMPLE
    for start, length, fragment in edits:
        text = text[:start] + fragment + text[start + length :]
    try:
        assert loads(text).listen.port == 8080
    except ConfigError as error:
        assert error.problems
        assert all(1 <= problem.position.line <= text.count("\n") + 2 for problem in error.problems)


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_no_expression_raises_anything_but_a_config_error(expression):
    for name in ("retries", "listen", "trusted_proxies", "cache_isolation", "expose_overhead_header"):
        with contextlib.suppress(ConfigError):
            assert loads(f'cache_salt_key_file = "k"\n{name} = {expression}').retries >= 0
