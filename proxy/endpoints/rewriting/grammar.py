"""Refuses the grammars that are known to abort llama-server, and every stream on it.

It aborts when a grammar allows no token at all. A schema or a list of tools becomes a grammar there too.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import orjson

from proxy.endpoints.prepared import Body
from proxy.engines.facts import dig
from proxy.engines.vocabulary import RARE_CHARACTERS, Vocabulary
from proxy.errors import invalid

MAX_CHARACTERS = 1 << 20
LAST_CODE_POINT = 0x10FFFF
# The server adds up biases as 32-bit floats, so a vast one is a ban.
LOWEST_BIAS = -1e9

_SCHEMA_FIELDS = ("json_schema", "response_format", "tools", "text", "output_config")
_MARKS = (b'"grammar":', b'"pattern":', b'"ignore_eos":', b'"logit_bias":')
_CLASS = r"\[(?:[^\]\\]|\\.)*+\]?"
_GRAMMAR_PARTS = re.compile(rf'"(?:[^"\\]|\\.)*+"?|{_CLASS}|#[^\r\n]*|<[^>]*+>?|!\s*<[^>]*+>?', re.DOTALL)
_PATTERN_PARTS = re.compile(rf"{_CLASS}|(?:[^\[\\]|\\.)++", re.DOTALL)
_TOKEN_ID = re.compile(r"<\[([0-9]+)")
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_UNUSUAL_CHARACTERS = re.compile(rf"(?=[\\\x00-\x1f\x7f])(?:{_CHARACTER})", re.DOTALL)
_RANGES = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"t": 9, "n": 10, "r": 13} | {mark: ord(mark) for mark in '\\"[]'}


@dataclass
class Demands:
    """What a request's grammars ask for that only some models have."""

    highest_id: int | None = None
    # By ID or by text.
    tokens: set[int | str] = field(default_factory=set)
    # The model must be able to spell one code point of each set.
    characters: set[frozenset[int]] = field(default_factory=set)

    def check_ids(self, vocabulary_size: int | None) -> None:
        if self.highest_id is None:
            return
        if vocabulary_size is None:
            raise invalid("grammar", "This model's vocabulary is not known, so name no token by its ID.")
        if self.highest_id >= vocabulary_size:
            raise invalid("grammar", f"The grammar names a token beyond the last, {vocabulary_size - 1}.")

    def check(self, vocabulary: Vocabulary) -> None:
        for token, text in vocabulary.endings.items():
            if token in self.tokens or text in self.tokens:
                raise invalid("grammar", f"Leave {text} out of the grammar: generation ends where it does.")
        for choice in self.characters:
            if choice <= vocabulary.missing:
                raise invalid("grammar", f"No token of this model spells U+{min(choice):04X}.")


def may_have_grammar(body: bytes) -> bool:
    return any(mark in body for mark in _MARKS)


def grammar_and_patterns(raw: bytes) -> tuple[str, set[str]]:
    body = orjson.loads(raw)
    grammar = body["grammar"] if isinstance(body.get("grammar"), str) else ""
    if grammar.startswith("%llguidance"):
        raise invalid("grammar", "This model takes GBNF grammars, and not llguidance's.")
    if grammar or _has_schema(body):
        _require_no_ban(body)
    patterns = set(_patterns([body.get(name) for name in _SCHEMA_FIELDS]))
    if len(grammar) + sum(map(len, patterns)) > MAX_CHARACTERS:
        raise invalid("grammar", f"A grammar and its patterns may have {MAX_CHARACTERS} characters in all.")
    return grammar, patterns


def read_demands(grammar: str, patterns: set[str]) -> Demands:
    """Refuses what no model could satisfy, and returns the rest."""
    demands = Demands()
    for part in {match[0] for match in _GRAMMAR_PARTS.finditer(grammar)}:
        if part[0] in "<!":
            _note_token(part, demands)
        elif part[0] != "#":
            _note_characters(part, demands)
    for part in {match[0] for pattern in patterns for match in _PATTERN_PARTS.finditer(pattern)}:
        _note_characters(part, demands)
    return demands


def _has_schema(body: Body) -> bool:
    formats = body.get("response_format"), dig(body, "text", "format")
    has_format = any(given and dig(given, "type") != "text" for given in formats)
    has_tools = bool(body.get("tools")) and body.get("tool_choice") != "none"
    return has_format or has_tools or body.get("json_schema") is not None


def _require_no_ban(body: Body) -> None:
    """The banned token may be the only one that the grammar allows, as it always is at the end."""
    if body.get("ignore_eos"):
        raise invalid("ignore_eos", 'This model cannot take "ignore_eos" with a grammar, a schema or tools.')
    given = body.get("logit_bias")
    for pair in map(list, given.items()) if isinstance(given, dict) else given if type(given) is list else ():
        bias = pair[-1] if isinstance(pair, list) and pair else 0
        if bias is False or (isinstance(bias, int | float) and bias < LOWEST_BIAS):
            message = "This model cannot ban a token beside a grammar, a schema or tools. Use a bias of -100."
            raise invalid("logit_bias", message)


def _patterns(pending: list[object]) -> Iterator[str]:
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict):
            pending += node.values()
            if isinstance(node.get("pattern"), str):
                yield node["pattern"]


def _note_token(part: str, demands: Demands) -> None:
    token: int | str = part
    if match := _TOKEN_ID.match(part.lstrip("!").lstrip()):
        # Twelve digits are beyond any vocabulary, and Python refuses to read thousands.
        token = int(match[1].lstrip("0")[:12] or 0)
        demands.highest_id = max(token, demands.highest_id or 0)
    if part[0] != "!":
        demands.tokens.add(token)


def _note_characters(part: str, demands: Demands) -> None:
    """`part` is a class of characters, or a run of them."""
    if part[0] == "[":
        choices: Iterable[list[range]] = _class_ranges(part)
    else:
        points = map(_code_point, set(_UNUSUAL_CHARACTERS.findall(part)))
        choices = ([range(point, point + 1)] for point in points if point is not None)
    for ranges in choices:
        # No token may begin with NUL.
        usable = [range(max(span.start, 1), min(span.stop, LAST_CODE_POINT + 1)) for span in ranges]
        if not any(usable):
            raise invalid(
                "grammar", "A grammar or pattern asks for NUL, or has a class that matches nothing."
            )
        if all(point in RARE_CHARACTERS for span in usable for point in span):
            demands.characters.add(frozenset(point for span in usable for point in span))


def _class_ranges(part: str) -> Iterator[list[range]]:
    """Yields what the class matches, unless the server would skip it or fail to read it."""
    is_negated, ranges = part.startswith("[^"), []
    for first, last in _RANGES.findall(part.removesuffix("]")[1 + is_negated :]):
        low, high = _code_point(first), _code_point(last or first)
        if low is None or high is None:
            return
        ranges.append(range(low, high + 1))
    if ranges:
        yield _complement(ranges) if is_negated else ranges


def _complement(ranges: list[range]) -> list[range]:
    gaps, start = [], 0
    for span in sorted(filter(None, ranges), key=lambda span: span.start):
        gaps.append(range(start, span.start))
        start = max(start, span.stop)
    return [*gaps, range(start, LAST_CODE_POINT + 1)]


def _code_point(written: str) -> int | None:
    """None for an escape that GBNF lacks."""
    if len(written) == 1:
        return ord(written)
    return _ESCAPES.get(written[1]) if len(written) == 2 else int(written[2:], 16)
