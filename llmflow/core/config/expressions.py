"""Evaluates an HCL expression. Constants and operators are allowed; variables and functions are not."""

import decimal
import operator
import re
import textwrap
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeAlias

from lark import Token, Tree

from llmflow.core.config.grammar import parse, position_of, subtrees
from llmflow.core.config.problems import ProblemError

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
    "DOUBLE_EQ": (object, lambda a, b: type(a) is type(b) and a == b),
    "NEQ": (object, lambda a, b: type(a) is not type(b) or a != b),
}
_LITERALS = {"true": True, "false": False, "null": None}
_SHORT_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\"}
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_TEMPLATE_MARK = re.compile(r"\$\$\{|%%\{|%\{|\$\{([^}]*)\}?")
_NO_DIRECTIVES = "template directives are not allowed; write %%{ for a literal %{"


def evaluate(node: Node, depth: int = 0) -> Value:
    if depth > MAX_DEPTH:
        raise ProblemError(position_of(node), "this expression is too long")
    try:
        return _RULES.get(node.data, _unsupported)(node, depth + 1)
    except decimal.DecimalException:
        raise ProblemError(position_of(node), "a number out of range, or a division by zero") from None


def source_text(node: Node) -> str:
    return "".join(node.scan_values(lambda value: isinstance(value, Token)))


def _unsupported(node: Node, depth: int) -> Value:
    # For `env.HOME` or `file("x")[0]`, evaluating the first part reports the variable or the call.
    if node.data.endswith("_expr_term"):
        evaluate(subtrees(node)[0], depth)
    raise ProblemError(position_of(node), "only constants and operators are allowed here")


def _variable(node: Node, depth: int) -> Value:
    advice = "put text in double quotes, and write $${ for a literal ${"
    raise ProblemError(position_of(node), f"Variables not allowed; {advice}")


def _call(node: Node, depth: int) -> Value:
    raise ProblemError(position_of(node), "Function calls not allowed")


def _expect(kind: type, node: Node, depth: int) -> Any:
    value = evaluate(node, depth)
    if not isinstance(value, kind):
        raise ProblemError(position_of(node), f"expected {'true or false' if kind is bool else 'a number'}")
    return value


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
    if_true, if_false = (evaluate(branch, depth) for branch in branches)
    return if_true if _expect(bool, condition, depth) else if_false


def _object(node: Node, depth: int) -> Value:
    pairs = (subtrees(element) for element in subtrees(node))
    return {source_text(key).strip('"'): evaluate(value, depth) for key, value in pairs}


def _string(node: Node, depth: int) -> Value:
    parts = [part.children[0] for part in subtrees(node)]
    if len(parts) == 1 and isinstance(parts[0], Tree) and parts[0].data == "interpolation":
        return evaluate(parts[0], depth)  # In HCL, "${1}" is the number 1.
    return "".join(_string_part(part, depth) for part in parts)


def _string_part(part: Node | Token, depth: int) -> str:
    if isinstance(part, Token):
        return _unescape(part) if part.type == "STRING_CHARS" else part[1:]
    if part.data != "interpolation":
        raise ProblemError(position_of(part), _NO_DIRECTIVES)
    return _as_text(evaluate(part, depth), part)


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

    if "\n" in token:
        raise ProblemError(position_of(token), "this string has no closing quote on its line")
    return _ESCAPE.sub(replace, token)


def _heredoc(node: Node, depth: int) -> Value:
    def replace(match: re.Match[str]) -> str:
        if match[0] == "%{":
            raise ProblemError(position_of(node), _NO_DIRECTIVES)
        return match[0][1:] if match[1] is None else _as_text(_embedded(match[0], node, depth), node)

    text = "".join(f"{line}\n" for line in source_text(node).split("\n")[1:-2])
    return _TEMPLATE_MARK.sub(replace, textwrap.dedent(text) if node.data.endswith("trim") else text)


def _embedded(interpolation: str, heredoc: Node, depth: int) -> Value:
    """The grammar takes a heredoc as one token, so each ${...} in it is parsed separately."""
    try:
        attribute = next(parse(f'value = "{interpolation}"').find_data("attribute"))
        return evaluate(subtrees(attribute)[1], depth)
    except ProblemError as error:
        raise ProblemError(position_of(heredoc), error.problem.message) from None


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
    "string": _string,
    "heredoc_template": _heredoc,
    "heredoc_template_trim": _heredoc,
    "unary_op": _unary,
    "binary_op": _binary,
    "conditional": _conditional,
    "identifier": _variable,
    "function_call": _call,
}
