"""What a person may be called, and the column by which their name is found in any spelling."""

import unicodedata
from typing import Any

from django.core.exceptions import ValidationError
from django.db import models
from django.db.models.functions import Coalesce, Lower

from llmflow.core.spelling import fold

MAX_LENGTH = 128
# Folding spells out ligatures and the like.
MAX_FOLDED_LENGTH = 256
RULE = f'up to {MAX_LENGTH} visible characters of any script, with spaces only inside and none of / < > "'

# A slash cannot stand in a URL's path. The next three mean that more than the name was pasted, and the
# last that it was decoded wrongly.
_REFUSED = frozenset('/<>"\N{REPLACEMENT CHARACTER}')
# Persian and the Indic scripts are written with these.
JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
# What the audit log calls those who act without an account.
_RESERVED = {
    "access review",
    "access token",
    "identity provider",
    "master key",
    "rotation schedule",
    "single sign-on",
}

# The expression that is unique, and that lookups compare.
FOLDED = Coalesce("folded_name", Lower("name"))


def validate_user_name(name: str) -> None:
    folded = fold(name)
    # Browsers take a name of dots alone for a step up the path.
    is_empty = not folded.strip(".")
    if is_empty or name != name.strip() or len(folded) > MAX_FOLDED_LENGTH or not all(map(_is_allowed, name)):
        raise ValidationError(f"Use {RULE}.")
    if folded in _RESERVED:
        raise ValidationError("The gateway uses this name for itself.")


def is_user_name(name: str) -> bool:
    try:
        validate_user_name(name)
    except ValidationError:
        return False
    return len(name) <= MAX_LENGTH


def _is_allowed(letter: str) -> bool:
    is_space = unicodedata.category(letter) == "Zs"
    return letter not in _REFUSED and (letter.isprintable() or is_space or letter in JOINERS)


class FoldedNameField(models.CharField):
    """Follows `name` at each save, and is null where the database's own lower case gives the same.

    So the rows of a replica that has not been upgraded yet, which knows only ASCII names, are found too.
    """

    def pre_save(self, model_instance: Any, add: bool) -> str | None:
        name = model_instance.name
        folded = None if name.isascii() and fold(name) == name.lower() else fold(name)
        setattr(model_instance, self.attname, folded)
        return folded
