import pytest

from proxy.endpoints.rewriting.grammar import check_grammar
from proxy.errors import ApiError


@pytest.mark.parametrize(
    "grammar",
    [
        "root ::= <[1000]>",
        "root ::= !<[99999999]>",
        f"root ::= <[{'9' * 5000}]>",
        'root ::= "\\\\" <[1000]> "a"',
        'root ::= ["] <[1000]> ["]',
        'root ::= <"> <[1000]> <">',
        '# "\nroot ::= <[1000]> # "',
        '%llguidance {}\nstart: "a"',
    ],
    ids=lambda grammar: grammar[:30],
)
def test_a_grammar_that_would_abort_the_server_is_refused(grammar):
    with pytest.raises(ApiError) as raised:
        check_grammar(grammar, 1000)
    assert (raised.value.status, raised.value.param) == (400, "grammar")


@pytest.mark.parametrize(
    "grammar",
    [
        "root ::= <[999]>",
        'root ::= "<[1000]>"',
        'root ::= "\\"<[1000]>"',
        "root ::= [<[1000]",
        "# <[1000]>\nroot ::= [a-z]",
    ],
)
def test_other_grammars_pass(grammar):
    assert check_grammar(grammar, 1000) is None


def test_no_token_may_be_named_while_the_vocabulary_is_unknown():
    with pytest.raises(ApiError, match="invalid_request"):
        check_grammar("root ::= <[1]>", None)
