"""python-hcl2's grammar, with the corrections that it needs."""

import os
import tempfile
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hcl2.postlexer import PostLexer
from lark import Lark, Token, Tree
from lark.exceptions import UnexpectedCharacters, UnexpectedInput, UnexpectedToken
from lark.lexer import PatternStr, TerminalDef

from llmflow.core.config.problems import Position, ProblemError

MAX_DEPTH = 32
# Lark's cache key ignores `edit_terminals`, so raise this whenever `_shorten_escapes` changes.
GRAMMAR_REVISION = 1

_OPENERS = {"LBRACE", "LSQB", "LPAR", "INTERP_START", "DIRECTIVE_START"}
_CLOSERS = {"RBRACE", "RSQB", "RPAR"}
_ESCAPES = {"ESCAPED_INTERPOLATION": "$${", "ESCAPED_DIRECTIVE": "%%{"}
_ADVICE = {
    **dict.fromkeys("\u201c\u201d\u2018\u2019'", 'write strings in straight double quotes (")'),
    "\u00a0": "this is a no-break space, as pasted from a web page; type a plain one",
    ",": "write numbers like 1234.5, and each attribute on a line of its own",
    ":": "write name = value",
}


def parse(text: str) -> Tree[Token]:
    try:
        return _parser().parse(text + "\n")
    except UnexpectedInput as error:
        position = Position(max(error.line, 1), max(error.column, 1))
        raise ProblemError(position, f"syntax error: {_explain(error)}") from None


def position_of(node: Tree[Token] | Token) -> Position:
    if isinstance(node, Token):
        return Position(node.line or 1, node.column or 1)
    return Position(node.meta.line, node.meta.column)


def subtrees(node: Tree[Token]) -> list[Tree[Token]]:
    """A node's children, without punctuation and comments."""
    trees = (child for child in node.children if isinstance(child, Tree))
    return [tree for tree in trees if tree.data != "new_line_or_comment"]


def _explain(error: UnexpectedInput) -> str:
    if isinstance(error, UnexpectedToken) and error.token.type != "$END":
        found = error.token.strip(" \t")[:1]
    elif isinstance(error, UnexpectedCharacters):
        found = error.char
    else:
        return "the file ends inside a block, a list or a string"
    if found in _ADVICE:
        return f"unexpected {found!r}; {_ADVICE[found]}"
    return "unexpected end of line" if found == "\n" else f"unexpected {found!a}"


class _BoundedPostLexer(PostLexer):
    """Refuses nesting past `MAX_DEPTH` before a tree is built, and allows /* */ comments anywhere."""

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        return super().process(self._filter(stream))

    @property
    def always_accept(self) -> Any:
        return ("NL_OR_COMMENT",)

    def _filter(self, stream: Iterator[Token]) -> Iterator[Token]:
        depth = 0
        for token in stream:
            depth += (token.type in _OPENERS) - (token.type in _CLOSERS)
            if depth > MAX_DEPTH:
                raise ProblemError(position_of(token), f"nested more than {MAX_DEPTH} levels deep")
            if not (token.type == "NL_OR_COMMENT" and token.startswith("/*")):
                yield token


def _shorten_escapes(terminal: TerminalDef) -> None:
    # In python-hcl2's grammar, `$${` swallows everything up to the next brace, across quotes and lines.
    if terminal.name in _ESCAPES:
        terminal.pattern = PatternStr(_ESCAPES[terminal.name])


@cache
def _parser() -> Lark:
    return Lark.open_from_package(
        "hcl2",
        "hcl2.lark",
        parser="lalr",
        propagate_positions=True,
        postlex=_BoundedPostLexer(),
        edit_terminals=_shorten_escapes,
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
            return str(folder / f"hcl2-{version('python-hcl2')}-{GRAMMAR_REVISION}.lark")
    return None
