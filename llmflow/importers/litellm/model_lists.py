"""Works out which of this gateway's models LiteLLM's lists allow.

Lists are compared by the names that a client could send, and only the result becomes models. Two lists
that each have another alias of a model allowed nothing together.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from accounts.models import Names
from llmflow.core import config
from llmflow.importers.litellm.config import LiteLLMConfig, texts_in
from llmflow.importers.litellm.database import Row, Tables, mapping
from llmflow.importers.wanted import Models

ALL = {"*", "all-proxy-models"}
ALL_OF_TEAM = "all-team-models"
NONE = "no-default-models"

# The names that a client may send. None allows any.
Allowed = frozenset[str] | None


class ModelLists:
    def __init__(self, source: LiteLLMConfig, tables: Tables) -> None:
        self._aliases = source.aliases
        self._by_id = {row["access_group_id"]: row for row in tables["AccessGroupTable"]}
        # Each model that LiteLLM is known to have, with its access groups.
        self._groups: dict[str, set[str]] = defaultdict(set)
        # The models that only some teams have, or none since they are blocked.
        self._teams: dict[str, set[str]] = defaultdict(set)
        entries = [(each.name, each.info) for each in source.deployments]
        for row in tables["ProxyModelTable"]:
            blocked = {"blocked": True} if row.get("blocked") else {}
            entries.append((row["model_name"], mapping(row.get("model_info")) | blocked))
        for name, info in entries:
            if info.get("team_id") or info.get("blocked"):
                for each in (name, info.get("team_public_model_name") or name):
                    self._teams[each].update(() if info.get("blocked") else [info["team_id"]])
            else:
                self._groups[name].update(texts_in(info.get("access_groups")))
        renames = Names.load()
        # For each model here, LiteLLM's names for it. The first is the one that the others stand for.
        self._names = {
            renames.current("model", model.name): self._names_of(model.name, model.aliases)
            for model in config.current().models.values()
        }
        self._matches: dict[str, frozenset[str]] = {}

    @property
    def unmatched(self) -> list[str]:
        """The entries of the lists so far that allow no model here."""
        return sorted(entry for entry, names in self._matches.items() if not names and entry != NONE)

    def models(self, allowed: Allowed) -> Models:
        if allowed is None:
            return None
        return frozenset(model for model, names in self._names.items() if allowed.intersection(names))

    def of(self, entries: Collection[str] | None) -> Allowed:
        if not entries or ALL.intersection(entries):
            return None
        return frozenset().union(*map(self._match, entries))

    def of_holder(self, row: Row) -> Allowed:
        """A key's or a team's own list, to which its access groups add."""
        if not (entries := row.get("models")) or (ALL_OF_TEAM in entries):
            return None
        groups = (self._by_id.get(id_, {}) for id_ in row.get("access_group_ids") or ())
        added = (name for group in groups for name in group.get("access_model_names") or ())
        return self.of([*entries, *added])

    def open_to(self, team_id: str) -> Allowed:
        """Without the models that are blocked, or other teams' own."""
        private = (name for name, teams in self._teams.items() if team_id not in teams)
        return self._without(name for name in private if name not in self._groups)

    def not_redirected(self, aliases: Row) -> Allowed:
        """Without the names that a key's or a team's own aliases sent to another model."""
        return self._without(
            name
            for name, target in aliases.items()
            if self.model_named(name) != self.model_named(target) and name not in aliases.values()
        )

    def model_named(self, name: str) -> str | None:
        return next((model for model, names in self._names.items() if name in names), None)

    def models_budgeted_as(self, name: str) -> list[str]:
        """LiteLLM also looks for a model's budget under what follows the last slash in its name."""
        return [
            model
            for model, names in self._names.items()
            if any(name in (each, each.rpartition("/")[2]) for each in names)
        ]

    def is_alias_here(self, alias: str, model: str) -> bool:
        here = config.current().model_names
        return alias in here and here[alias] == here.get(model)

    def _without(self, barred: Iterable[str]) -> Allowed:
        """A model's other names go with its first."""
        gone = {
            name
            for each in barred
            for names in self._names.values()
            for name in names
            if each in (name, names[0])
        }
        return frozenset().union(*self._names.values()) - gone if gone else None

    def _names_of(self, name: str, aliases: Iterable[str]) -> list[str]:
        """An alias here is no way in for those who had only some other model of that name."""
        own = self._aliases.get(name, name)
        if own in self._groups:
            return [own, *(alias for alias, model in self._aliases.items() if model == own)]
        return [name, *aliases]

    def _match(self, entry: str) -> frozenset[str]:
        if entry not in self._matches:
            self._matches[entry] = frozenset(
                name
                for names in self._names.values()
                for name in names
                if self._covers(entry, names[0]) or self._covers(entry, name)
            )
        return self._matches[entry]

    def _covers(self, entry: str, name: str) -> bool:
        if entry == name or entry in self._groups.get(name, ()):
            return True
        # A wildcard must not catch a name that LiteLLM never had.
        is_known = any(name in names for names in (self._groups, self._aliases, self._teams))
        if "*" not in entry or not is_known:
            return False
        return fnmatchcase(name, re.sub(r"[?\[]", r"[\g<0>]", entry))
