"""Refuses the GBNF grammars that are known to abort llama-server, and every stream on it."""

import re

from proxy.errors import invalid

# Strings, character classes, comments and tokens given as text are matched only to be passed over.
_PARTS = re.compile(
    r"""<\[(?P<id>[0-9]+)|"(?:[^"\\]|\\.)*+"?|\[(?:[^\]\\]|\\.)*+\]?|#[^\r\n]*|<[^>]*+>?""", re.DOTALL
)


def check_grammar(grammar: str, vocabulary_size: int | None) -> None:
    if grammar.startswith("%llguidance"):
        raise invalid("grammar", "This model takes GBNF grammars, and not llguidance's.")
    # Most grammars name no token, and a long one would take a while to scan.
    for part in _PARTS.finditer(grammar) if "<[" in grammar else ():
        if not part["id"]:
            continue
        if vocabulary_size is None:
            raise invalid("grammar", "This model's vocabulary is not known, so name no token by its ID.")
        if len(part["id"]) > 12 or int(part["id"]) >= vocabulary_size:
            raise invalid("grammar", f"The grammar names a token beyond the last, {vocabulary_size - 1}.")
