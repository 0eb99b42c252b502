"""Evaluates an HCL expression. Constants and operators are allowed; variables and functions are not."""

import decimal
import operator
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

from lark import Token, Tree

from llmflow.core.config.grammar import parse, position_of, subtrees
from llmflow.core.config.problems import Position, ProblemError

Value: TypeAlias = "str | bool | Decimal | list[Value] | dict[str, Value] | None"
Node: TypeAlias = Tree[Token]

# Chains of operators nest without brackets, so the limit on nesting in grammar.py does not apply.
MAX_DEPTH = 100

_NUMBERS = decimal.Context(
    prec=34, Emax=40, Emin=-40, traps=[decimal.InvalidOperation, decimal.Overflow, decimal.DivisionByZero]
)
# Token type -> (the type of both operands, the operation).
_OPERATORS: dict[str, tuple[type, Callable[[Any, Any], Value]]] = {
    "PLUS": (Decimal, _NUMBERS.add),
    "MINUS": (Decimal, _NUMBERS.subtract),
    "ASTERISK": (Decimal, _NUMBERS.multiply),
    "SLASH": (Decimal, _NUMBERS.divide),
    "PERCENT": (Decimal, _NUMBERS.remainder),
    "LT": (Decimal, operator.lt),
    "GT": (Decimal, operator.gt),
    "LEQ": (Decimal, operator.le),
    "GEQ": (Decimal, operator.ge),
    "DOUBLE_AMP": (bool, operator.and_),
    "DOUBLE_PIPE": (bool, operator.or_),
    "DOUBLE_EQ": (object, lambda a, b: _typed(a) == _typed(b)),
    "NEQ": (object, lambda a, b: _typed(a) != _typed(b)),
}
_LITERALS = {"true": True, "false": False, "null": None}
_SHORT_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\"}
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_TEMPLATE_MARK = re.compile(r"(\$\$\{|%%\{|%\{|\$\{[^}]*\}?)")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_NO_DIRECTIVES = "template directives are not allowed; write %%{ for a literal %{"


class _NotAllowed(ProblemError):
    """What a file may not hold anywhere, even in the branch that a condition passes over."""


class _Insert(NamedTuple):
    """A ${...} in a template. A ~ at either end removes the spaces beside it."""

    text: str
    strips_before: bool = False
    strips_after: bool = False


def evaluate(node: Node, depth: int = 0) -> Value:
    if depth > MAX_DEPTH:
        raise _NotAllowed(position_of(node), "this expression is too long")
    try:
        return _RULES.get(node.data, _unsupported)(node, depth + 1)
    except decimal.DecimalException:
        raise ProblemError(position_of(node), "a number out of range, or a division by zero") from None


def source_text(node: Node) -> str:
    return "".join(node.scan_values(lambda value: isinstance(value, Token)))


def _unsupported(node: Node, depth: int) -> Value:
    # For `env.*.name`, evaluating the first part reports the variable or the call.
    if node.data.endswith("_expr_term"):
        evaluate(subtrees(node)[0], depth)
    raise _NotAllowed(position_of(node), "only constants and operators are allowed here; write the list out")


def _variable(node: Node, depth: int) -> Value:
    advice = "put text in double quotes, and write $${ for a literal ${"
    raise _NotAllowed(position_of(node), f"Variables not allowed; {advice}")


def _call(node: Node, depth: int) -> Value:
    raise _NotAllowed(position_of(node), "Function calls not allowed")


def _expect(kind: type, node: Node, depth: int) -> Any:
    """HCL converts text where a number or a boolean is wanted."""
    value = evaluate(node, depth)
    if isinstance(value, str) and kind is bool:
        value = _BOOLEANS.get(value)
    elif isinstance(value, str) and kind is Decimal and _NUMBER.fullmatch(value):
        value = _NUMBERS.create_decimal(value)
    if not isinstance(value, kind):
        raise ProblemError(position_of(node), f"expected {'true or false' if kind is bool else 'a number'}")
    return value


def _typed(value: Value) -> object:
    """For comparing, since Python takes true to equal 1."""
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if isinstance(value, dict):
        return {name: _typed(item) for name, item in value.items()}
    return type(value), value


def _token_type(node: Node) -> str:
    return next(child.type for child in node.children if isinstance(child, Token))


def _unary(node: Node, depth: int) -> Value:
    (operand,) = subtrees(node)
    if _token_type(node) == "NOT":
        return not _expect(bool, operand, depth)
    return _NUMBERS.minus(_expect(Decimal, operand, depth))


def _binary(node: Node, depth: int) -> Value:
    left, term = subtrees(node)
    sign, right = subtrees(term)
    kind, operation = _OPERATORS[_token_type(sign)]
    return operation(_expect(kind, left, depth), _expect(kind, right, depth))


def _conditional(node: Node, depth: int) -> Value:
    condition, *branches = subtrees(node)
    chosen, other = branches if _expect(bool, condition, depth) else reversed(branches)
    value = evaluate(chosen, depth)
    try:
        is_text = isinstance(evaluate(other, depth), str)
    except _NotAllowed:
        raise
    except ProblemError:
        return value
    # The result has the type that both branches can take.
    return _as_text(value, chosen) if is_text and value is not None else value


def _object(node: Node, depth: int) -> Value:
    pairs = (subtrees(element) for element in subtrees(node))
    return {_key(key, depth): evaluate(value, depth) for key, value in pairs}


def _key(node: Node, depth: int) -> str:
    if (name := source_text(node)).replace("-", "_").isidentifier() and not name.startswith("-"):
        return name
    return _as_text(_inner(node, depth), node)


def _element(node: Node, depth: int) -> Value:
    """`list[0]`, `list.0`, `object["name"]` or `object.name`."""
    whole, selector = subtrees(node)
    collection, key = evaluate(whole, depth), source_text(selector).removeprefix(".")
    if selector.data == "braces_index":
        (index,) = subtrees(selector)
        is_list = isinstance(collection, list)
        key = _as_text(_expect(Decimal, index, depth) if is_list else evaluate(index, depth), index)
    if isinstance(collection, list):
        collection = {str(place): item for place, item in enumerate(collection)}
    if not isinstance(collection, dict) or key not in collection:
        raise ProblemError(position_of(selector), f'this value has no element "{key}"')
    return collection[key]


def _string(node: Node, depth: int) -> Value:
    parts = [part.children[0] for part in subtrees(node)]
    if len(parts) == 1 and isinstance(parts[0], Tree) and parts[0].data == "interpolation":
        return evaluate(parts[0], depth)  # In HCL, "${1}" is the number 1.
    return _joined(_string_part(part, depth) for part in parts)


def _string_part(part: Node | Token, depth: int) -> str | _Insert:
    if isinstance(part, Token):
        return _unescape(part) if part.type == "STRING_CHARS" else part[1:]
    if part.data != "interpolation":
        raise _NotAllowed(position_of(part), _NO_DIRECTIVES)
    return _Insert(_as_text(evaluate(part, depth), part), part.children[1] == "~", part.children[-2] == "~")


def _joined(parts: Iterable[str | _Insert]) -> str:
    padded, texts = ["", *parts, ""], []
    for before, part, after in zip(padded, padded[1:], padded[2:], strict=False):
        if isinstance(part, _Insert):
            texts.append(part.text)
            continue
        text = part.lstrip() if isinstance(before, _Insert) and before.strips_after else part
        texts.append(text.rstrip() if isinstance(after, _Insert) and after.strips_before else text)
    return "".join(texts)


def _as_text(value: Value, node: Node) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Decimal):
        return f"{_NUMBERS.normalize(value):f}"
    if isinstance(value, str):
        return value
    raise ProblemError(position_of(node), "only text, a number or a boolean can stand inside a string")


def _unescape(token: Token) -> str:
    def replace(match: re.Match[str]) -> str:
        code = match[1]
        if code in _SHORT_ESCAPES:
            return _SHORT_ESCAPES[code]
        if len(code) > 1 and (point := int(code[1:], 16)) <= 0x10FFFF and not 0xD800 <= point <= 0xDFFF:
            return chr(point)
        raise ProblemError(position_of(token), f"unknown escape \\{code}; write \\\\ for a backslash")

    return _ESCAPE.sub(replace, token)


def _heredoc(node: Node, depth: int) -> Value:
    lines = source_text(node).split("\n")[1:-2]
    if node.data.endswith("trim"):
        # A tab counts as one space, and a blank line is left as it is.
        indent = min((len(line) - len(line.lstrip()) for line in lines if line.strip()), default=0)
        lines = [line[indent:] if line.strip() else line for line in lines]
    pieces = _TEMPLATE_MARK.split("".join(f"{line}\n" for line in lines))
    try:
        return _joined(_heredoc_mark(text, depth) if place % 2 else text for place, text in enumerate(pieces))
    except ProblemError as error:
        raise type(error)(position_of(node), error.problem.message) from None


def _heredoc_mark(mark: str, depth: int) -> str | _Insert:
    """The grammar takes a heredoc as one token, so each ${...} in it is parsed separately."""
    if mark == "%{":
        raise _NotAllowed(Position(), _NO_DIRECTIVES)
    if not mark.startswith("${"):
        return mark[1:]
    outermost = parse(f'value = "{mark}"').iter_subtrees_topdown()
    return _string_part(next(tree for tree in outermost if tree.data == "interpolation"), depth)


def _inner(node: Node, depth: int) -> Value:
    return evaluate(subtrees(node)[0], depth)


def _number(node: Node, depth: int) -> Value:
    return _NUMBERS.create_decimal(source_text(node))


_RULES: dict[str, Callable[[Node, int], Value]] = {
    "expr_term": _inner,
    "interpolation": _inner,
    "int_lit": _number,
    "float_lit": _number,
    "literal_value": lambda node, depth: _LITERALS[source_text(node)],
    "tuple": lambda node, depth: [evaluate(item, depth) for item in subtrees(node)],
    "object": _object,
    "index_expr_term": _element,
    "get_attr_expr_term": _element,
    "string": _string,
    "heredoc_template": _heredoc,
    "heredoc_template_trim": _heredoc,
    "unary_op": _unary,
    "binary_op": _binary,
    "conditional": _conditional,
    "identifier": _variable,
    "function_call": _call,
}
