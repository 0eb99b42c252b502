"""python-hcl2's grammar, with the corrections that it needs."""

import os
import tempfile
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

from hcl2.postlexer import PostLexer
from lark import Lark, Token, Tree
from lark.exceptions import UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from llmflow.core.config.problems import Position, ProblemError

MAX_DEPTH = 32

_CORRECTIONS = r"""
// As shipped, these swallow everything up to the next brace, across quotes and lines.
%override ESCAPED_INTERPOLATION.2: "$${"
%override ESCAPED_DIRECTIVE.2: "%%{"
// A sign is an operator. As a part of the number, it makes 1-0.5 two numbers in a row.
%override INT_LITERAL: /[0-9]+/
%override FLOAT_LITERAL: /[0-9]+(\.[0-9]+([eE][+-]?[0-9]+)?|[eE][+-]?[0-9]+)/
%override !unary_op: (MINUS | NOT) unary_expr
// A name may be in any script. `_check_name` applies Unicode's rule, which a pattern cannot spell.
%override NAME: /(?:[a-zA-Z_]|[^\x00-\x7f])(?:[\w-]|[^\x00-\x7f])*/
%override HEREDOC_TEMPLATE: /<<(?P<end>[^\W\d][\w.-]*)\n(?:.*\n)*?[^\S\n]*(?P=end)[^\S\n]*\n/
%override HEREDOC_TEMPLATE_TRIM: /<<-(?P<last>[^\W\d][\w.-]*)\n(?:.*\n)*?[^\S\n]*(?P=last)[^\S\n]*\n/
%override interpolation: INTERP_START STRIP_MARKER? expression STRIP_MARKER? RBRACE
"""

_OPENERS = {"LBRACE", "LSQB", "LPAR", "INTERP_START", "DIRECTIVE_START"}
_CLOSERS = {"RBRACE", "RSQB", "RPAR"}
_UNENDED = {
    "/*": "this comment has no */",
    "<<": "this heredoc needs a name, and a last line with only that name",
}
_ADVICE = {
    **dict.fromkeys("\u201c\u201d\u2018\u2019'", 'write strings in straight double quotes (")'),
    "\u00a0": "this is a no-break space, as pasted from a web page; type a plain one",
    ",": "write numbers like 1234.5, and each attribute on a line of its own",
    ":": "write name = value",
    "\x1b": "this begins a colour code, as copied from a terminal; remove each",
    ";": "put each attribute on a line of its own, with nothing after it",
}


def parse(text: str) -> Tree[Token]:
    try:
        return _parser().parse(text + "\n")
    except UnexpectedInput as error:
        position = Position(max(error.line, 1), max(error.column, 1))
        raise ProblemError(position, f"syntax error: {_explain(error, text)}") from None


def position_of(node: Tree[Token] | Token) -> Position:
    if isinstance(node, Token):
        return Position(node.line or 1, node.column or 1)
    return Position(node.meta.line, node.meta.column)


def subtrees(node: Tree[Token]) -> list[Tree[Token]]:
    """A node's children, without punctuation and comments."""
    trees = (child for child in node.children if isinstance(child, Tree))
    return [tree for tree in trees if tree.data != "new_line_or_comment"]


def _explain(error: UnexpectedInput, text: str) -> str:
    if isinstance(error, UnexpectedToken) and error.token.type != "$END":
        found = error.token.strip(" \t")[:1]
        if found not in _ADVICE and {"COMMA", "RSQB"} <= (error.accepts or set()):
            return f"{_unexpected(found)}; a comma or a ] is missing before it"
    elif isinstance(error, UnexpectedCharacters):
        found = error.char
    else:
        return "the file ends inside a block, a list or a string"
    start = error.pos_in_stream or 0
    around = text[max(start - 1, 0) : start + 2]
    return next((advice for mark, advice in _UNENDED.items() if mark in around), _unexpected(found))


def _unexpected(found: str) -> str:
    if found in _ADVICE:
        return f"unexpected {found!r}; {_ADVICE[found]}"
    if found == "\n":
        return "unexpected end of line"
    return f"unexpected {found!r}" if found.isprintable() else f"unexpected {found!a}"


def _check_name(name: Token) -> None:
    for index, character in enumerate(name):
        if not (f"a{character}" if index else character).replace("-", "_").isidentifier():
            line, column = position_of(name)
            raise ProblemError(Position(line, column + index), f"syntax error: {_unexpected(character)}")


class _BoundedPostLexer(PostLexer):
    """Follows the brackets, to bound their depth before a tree is built and to name one that stays open."""

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        return super().process(self._filter(stream))

    @property
    def always_accept(self) -> Any:
        return ("NL_OR_COMMENT",)

    def _filter(self, stream: Iterator[Token]) -> Iterator[Token]:
        opened: list[Token] = []
        for token in stream:
            if token.type in _OPENERS:
                opened.append(token)
            elif token.type in _CLOSERS:
                del opened[-1:]
            elif token.type == "NAME":
                _check_name(token)
            elif token.type == "STRING_CHARS" and "\n" in token:
                raise ProblemError(position_of(token), "this string has no closing quote on its line")
            if len(opened) > MAX_DEPTH:
                raise ProblemError(position_of(token), f"nested more than {MAX_DEPTH} levels deep")
            # A /* */ comment is a space, and so is a line end inside any bracket but a brace.
            is_in_brackets = bool(opened) and opened[-1].type != "LBRACE"
            if not (token.type == "NL_OR_COMMENT" and (is_in_brackets or token.startswith("/*"))):
                yield token
        if opened:
            raise ProblemError(position_of(opened[-1]), f"syntax error: this {opened[-1]} is never closed")


def forget_parser() -> None:
    """It takes 4 MB, and most processes read no second file."""
    _parser.cache_clear()


@cache
def _parser() -> Lark:
    return Lark(
        files("hcl2").joinpath("hcl2.lark").read_text(encoding="utf-8") + _CORRECTIONS,
        parser="lalr",
        propagate_positions=True,
        postlex=_BoundedPostLexer(),
        cache=_cache_file() or False,
    )


def _cache_file() -> str | None:
    """Where the compiled grammar is kept, since compiling takes seconds.

    The file is a pickle, which can run code when loaded, so nobody else may be able to write to its folder.
    """
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    for folder in (user_cache / "llmflow", Path(tempfile.gettempdir(), f"llmflow-{os.getuid()}")):
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.lstat()
        except OSError:
            continue
        if status.st_uid == os.getuid() and not status.st_mode & 0o022 and os.access(folder, os.W_OK):
            return str(folder / f"hcl2-{version('python-hcl2')}.lark")
    return None
