"""Replaces what names one person, in free text and in audit entries, and leaves what names anyone else."""

import copy
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import orjson

from accounts.models import AuditEntry, User
from budgets.ledger.erased import SYNTHETIC_ID, erased_key_id
from llmflow.core.spelling import fold
from llmflow.leavers.traces import Traces

# Audit entries of these kinds describe something that is no person, and whose name a person may share.
IMPERSONAL_KINDS = {"org", "team", "project", "model", "pool", "master_key", "operator", "backup", "audit"}
# Likewise, these fields hold the gateway's own words and the names of other things.
IMPERSONAL_FIELDS = {
    *("role", "source", "method", "period", "attributes", "issuer", "scope", "kind"),
    *("org", "team", "project", "model", "models", "tags"),
}
# In an entry about the person or their belongings, these go whatever they say.
PERSONAL_FIELDS = {"name", "note", "subject", "address", "scim_id", "request", "cidrs"}

_ANY_ADDRESS = r"[\w.+'-]+@[\w-]+(?:\.[\w-]+)*"


class Redactor:
    def __init__(self, traces: Traces, label: str) -> None:
        """`label` is what the person is called from now on."""
        self.traces, self.label = traces, label
        self._words = {fold(word) for word in traces.words}
        self._names = {fold(held.name) for held in traces.names}
        self._home = traces.user.home_org.name if traces.user.home_org else None
        self._keys = {key for key in traces.belongings if SYNTHETIC_ID.fullmatch(key)}
        # So that erasing "ada" leaves "ada-marie" and "ada lee" whole.
        others = User.objects.exclude(pk=traces.user.pk).values_list("name", flat=True)
        longer = set(filter(re.compile(whole_words(traces.words), re.IGNORECASE).search, others))
        self._pattern = re.compile(f"{whole_words(traces.words | longer)}|{_ANY_ADDRESS}", re.IGNORECASE)
        self._subjects = {fold(subject) for _, subject in traces.identities}
        self._clues = {
            orjson.dumps(clue).decode()[1:-1] for clue in self._words | self._subjects | traces.belongings
        }

    def text(self, text: str, org: str = "") -> str:
        """`org` is the organisation in which it was written, if that is known."""
        return self._replace(text, lambda word: word not in self.traces.shared and self._is_known(word, org))

    def _is_known(self, word: str, org: str) -> bool:
        """Where they never were, "ada" or "Wei Zhang" is something or someone else. An address is not."""
        return "@" in word or word in self._subjects or not org or org in self.traces.orgs

    def may_concern(self, entry: AuditEntry) -> bool:
        """A quick test, which most entries fail."""
        if entry.actor_id == self.traces.user.pk:
            return True
        content = orjson.dumps([entry.target, entry.before, entry.after]).decode()
        content = content.lower() if content.isascii() and "  " not in content else fold(content)
        return any(clue in content for clue in self._clues)

    def entry(self, old: AuditEntry) -> AuditEntry | None:
        """A copy that does not name them, or None if the entry does not."""
        new, kind = copy.copy(old), old.action.partition(".")[0]
        if old.actor_id == self.traces.user.pk:
            new.actor = self.label
        if kind not in IMPERSONAL_KINDS:
            is_about_them = self._is_about_them(old)

            def scrub(text: str) -> str:
                return self._replace(text, lambda word: is_about_them or self._means_them(word, old))

            new.target = self._target(old, is_about_them, scrub)[: AuditEntry.MAX_TARGET_LENGTH]
            new.before, new.after = (
                state
                and {
                    name: self._field(old, name, value, is_about_them, scrub) for name, value in state.items()
                }
                for state in (old.before, old.after)
            )
        is_same = (new.actor, new.target, new.before, new.after) == (
            old.actor,
            old.target,
            old.before,
            old.after,
        )
        return None if is_same else new

    def _is_about_them(self, entry: AuditEntry) -> bool:
        if not entry.action.startswith("user."):
            return entry.target in self.traces.belongings
        # A sign-in that was refused before they were linked may have brought another name.
        after = entry.after or {}
        was_them = (
            after.get("linked") is False and (after["issuer"], after["subject"]) in self.traces.identities
        )
        return was_them or self._held(fold(entry.target), entry.number)

    def _held(self, word: str, number: int) -> bool:
        return any(
            fold(name) == word and after < number < before for name, after, before in self.traces.names
        )

    def _means_them(self, word: str, entry: AuditEntry) -> bool:
        if entry.action.startswith(("key.", "adjustment.")) and not self._is_known(word, entry.org):
            return False
        # Two organisations' providers may send the same login or address.
        is_shared = word in self.traces.shared
        if is_shared and entry.action.startswith("group.") and entry.org != (self._home or ""):
            return False
        if word in self._names:
            return self._held(word, entry.number)
        return not is_shared or entry.org == self._home

    def _target(self, entry: AuditEntry, is_about_them: bool, scrub: Callable[[str], str]) -> str:
        match entry.action.partition(".")[0], entry.target.partition("/"):
            case "user", _:
                is_named = is_about_them or scrub(entry.target) == self.label
                return self.label if is_named else entry.target
            case _, (start, "/", rest) if start.startswith("user "):
                # A budget, as in "user TEAM/NAME on MODEL".
                name, on, model = rest.rpartition(" on ") if " on " in rest else (rest, "", "")
                is_named = fold(rest) in self._words
                return f"{start}/{scrub(rest) if is_named else scrub(name) + on + model}"
            case "key" | "token" | "budget" | "group", _:
                return self._without_key_ids(entry.target)
            case _:
                return scrub(entry.target)

    def _field(
        self, entry: AuditEntry, name: str, value: Any, is_about_them: bool, scrub: Callable[[str], str]
    ) -> Any:
        is_free_text = name == "reason" and entry.action in ("user.sign_in_refused", "adjustment.made")
        if is_about_them and value and (name in PERSONAL_FIELDS or is_free_text):
            return [] if isinstance(value, list) else self.label
        is_impersonal = name in IMPERSONAL_FIELDS or (name == "name" and entry.action.startswith("group."))
        return each_text(value, self._without_key_ids if is_impersonal else scrub)

    def _replace(self, text: str, means_them: Callable[[str], bool]) -> str:
        def replacement(found: re.Match[str]) -> str:
            word = fold(found[0])
            return self.label if word in self._words and means_them(word) else found[0]

        composed = unicodedata.normalize("NFC", text := self._without_key_ids(text))
        replaced = self._pattern.sub(replacement, composed)
        return text if replaced == composed else replaced

    def _without_key_ids(self, text: str) -> str:
        new = erased_key_id(self.traces.user.pk)
        return SYNTHETIC_ID.sub(lambda found: new if found[0] in self._keys else found[0], text)


def whole_words(words: Iterable[str]) -> str:
    """Finds "ada" in "ada's" and "ada_laptop", but not in "adam" or "ada.lee@north.example"."""
    spellings = {spelling for word in words for spelling in (unicodedata.normalize("NFC", word), fold(word))}
    longest_first = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    return rf"(?<![^\W_])(?<!@)(?<!\w[.+])(?:{longest_first})(?![^\W_]|@|[.+]\w|-[\w.+-]*@)"


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    """The JSON value, with each string in it changed."""
    if isinstance(value, dict):
        return {name: each_text(inner, change) for name, inner in value.items()}
    if isinstance(value, list):
        return [each_text(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value
