"""Works out which of this gateway's models one of LiteLLM's lists allows."""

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


class ModelLists:
    def __init__(self, source: LiteLLMConfig, tables: Tables) -> None:
        self._aliases = source.aliases
        self._by_id = {row["access_group_id"]: row for row in tables["AccessGroupTable"]}
        # Each model that LiteLLM is known to have, with its access groups.
        self._groups: dict[str, set[str]] = defaultdict(set)
        # The models that only some teams have.
        self._teams: dict[str, set[str]] = defaultdict(set)
        entries = [(each.name, each.info) for each in source.deployments]
        entries += [(row["model_name"], mapping(row.get("model_info"))) for row in tables["ProxyModelTable"]]
        for name, info in entries:
            if info.get("team_id"):
                self._teams[info.get("team_public_model_name") or name].add(info["team_id"])
            else:
                self._groups[name].update(texts_in(info.get("access_groups")))
        renames = Names.load()
        # For each model here, LiteLLM's names for it.
        self._names = {
            renames.current("model", model.name): self._names_of(model.name, model.aliases)
            for model in config.current().models.values()
        }
        self._matches: dict[str, frozenset[str]] = {}

    @property
    def unmatched(self) -> list[str]:
        """The entries of the lists so far that allow no model here."""
        return sorted(entry for entry, models in self._matches.items() if not models and entry != NONE)

    def of(self, entries: Collection[str] | None) -> Models:
        if not entries or ALL.intersection(entries):
            return None
        return frozenset().union(*map(self._match, entries))

    def of_holder(self, row: Row) -> Models:
        """A key's or a team's own list, to which its access groups add."""
        if not (entries := row.get("models")) or (ALL_OF_TEAM in entries):
            return None
        groups = (self._by_id.get(id_, {}) for id_ in row.get("access_group_ids") or ())
        return self.of(
            [*entries, *(name for group in groups for name in group.get("access_model_names") or ())]
        )

    def open_to(self, team_id: str) -> Models:
        """Without the models that are other teams' own."""
        private = (name for name, teams in self._teams.items() if team_id not in teams)
        return self._without(name for name in private if name not in self._groups)

    def not_redirected(self, aliases: Row) -> Models:
        """A model whose name an alias sent elsewhere was out of reach, unless another alias led to it."""
        return self._without(
            name for name in aliases if name in self._groups and name not in aliases.values()
        )

    def model_named(self, name: str) -> str | None:
        return next((model for model, names in self._names.items() if name in names), None)

    def is_alias_here(self, alias: str, model: str) -> bool:
        here = config.current().model_names
        return alias in here and here[alias] == here.get(model)

    def _without(self, names: Iterable[str]) -> Models:
        barred = set(map(self.model_named, names)) - {None}
        return frozenset(self._names.keys() - barred) if barred else None

    def _names_of(self, name: str, aliases: Iterable[str]) -> list[str]:
        """An alias here is no way in for those who had only some other model of that name."""
        own = self._aliases.get(name, name)
        if own in self._groups:
            return [own, *(alias for alias, model in self._aliases.items() if model == own)]
        return [name, *aliases]

    def _match(self, entry: str) -> frozenset[str]:
        if entry not in self._matches:
            found = (model for model, names in self._names.items() if self._allows(entry, names))
            self._matches[entry] = frozenset(found)
        return self._matches[entry]

    def _allows(self, entry: str, names: list[str]) -> bool:
        if entry in names or any(entry in self._groups.get(name, ()) for name in names):
            return True
        # A wildcard must not catch an alias that LiteLLM never had.
        known = [names[0], *(name for name in names if name in self._groups or name in self._aliases)]
        return "*" in entry and any(fnmatchcase(name, re.sub(r"[?\[]", r"[\g<0>]", entry)) for name in known)
