"""Decides what a file renames and moves, and refuses one whose meaning is in doubt. It writes nothing."""

from collections.abc import Iterator, Mapping
from typing import Any

from accounts.models.names import KINDS
from llmflow.core.config import Config
from llmflow.core.config.problems import Problem
from llmflow.core.config.schema.cluster import Org, Team
from proxy.declared.stored import Stored


class Plan:
    def __init__(self, config: Config, stored: Stored) -> None:
        self._config, self._stored = config, stored
        self._blocks: dict[str, Mapping[str, Any]] = {kind: getattr(config, f"{kind}s") for kind in KINDS}
        self.problems: list[Problem] = []
        # Kind -> present name -> new name.
        self.renames: dict[str, dict[str, str]] = {kind: {} for kind in KINDS}
        # Team -> the organisation that it moves to, both by their new names.
        self.moves: dict[str, str] = {}
        # Former names of models that are now models of their own.
        self.released: list[str] = []
        for kind in KINDS:
            for block in self._blocks[kind].values():
                self._plan_renames(kind, block)
        for org in config.orgs.values():
            for team in org.teams.values():
                self._plan_move(org, team)
        for kind in KINDS:
            self._refuse_unstated_renames(kind)

    def _plan_renames(self, kind: str, block: Any) -> None:
        # A model of the last file comes first, so that its budgets prevail over those that no longer act.
        old_names = sorted(
            self._old_names(kind, block), key=lambda old: old not in self._stored.declared[kind]
        )
        self.renames[kind] |= dict.fromkeys(old_names, block.name)
        holder = self._stored.names.current(kind, block.name)
        if holder not in (block.name, *old_names):
            self._plan_reuse(kind, block, holder)
        if old_names and kind == "model":
            acting = [old for old in old_names if old in self._stored.declared[kind]]
            if scope := self._stored.scope_with_budgets_on([block.name, *acting]):
                both = _listed([f'"{name}"' for name in (block.name, *acting)])
                message = f"{both} would become one model, but {scope} has a budget on each; remove one first"
                self._refuse(block, "aliases", message)
        elif old_names and kind != "pool" and self._stored.exists(kind, block.name):
            self._refuse_merger(kind, block, old_names[0])

    def _old_names(self, kind: str, block: Any) -> Iterator[str]:
        """The names that the block claims, and under which the database still holds something."""
        for name in block.aliases if kind == "model" else filter(None, [block.renamed_from]):
            holder = self._stored.names.current(kind, name)
            if holder == name and self._stored.exists(kind, name):
                yield name
            elif holder not in (name, block.name) and kind != "model":
                self._refuse(block, "renamed_from", f'{kind} "{name}" is called "{holder}" by now')

    def _plan_reuse(self, kind: str, block: Any, holder: str) -> None:
        taken = f'"{block.name}" is a former name of {kind} "{holder}"'
        if kind != "model":
            message = f'{taken}, and stays with its history. To take it back, add renamed_from = "{holder}"'
            self._refuse(block, "", f"{message}; for another {kind}, choose another name")
        elif "budgets" in self._stored.holdings(kind, holder):
            self._refuse(
                block,
                "",
                f'{taken}, whose budgets count what was spent under it. To take it back, add "{holder}" to '
                f'aliases; for another model, choose another name, and "{block.name}" may be its alias',
            )
        else:
            self.released.append(block.name)

    def _refuse_merger(self, kind: str, block: Any, old: str) -> None:
        """An account that holds nothing, as one made by an unstated rename, can give way to the old one."""
        held = self._stored.holdings(kind, block.name)
        # While the old name is in the last file, the other account is no result of an unstated rename.
        if self._stored.values and old in self._stored.declared[kind]:
            if kind == "org" and self._stored.teams_of(block.name):
                held.append("teams")
            if self._stored.has_usage(kind, block.name):
                held.append("usage")
        if self._stored.is_disabled(kind, block.name):
            held = ["history"]
        elif kind == "team" and self._org_of(old) != self._org_of(block.name):
            held = ["organisation"]
        if held:
            message = f'{kind} "{block.name}" exists beside "{old}", with its own {_listed(held)}'
            self._refuse(block, "renamed_from", f"{message}, and two are never merged; choose another name")

    def _plan_move(self, org: Org, team: Team) -> None:
        stored_name = team.renamed_from if team.renamed_from in self.renames["team"] else team.name
        if (home := self._org_of(stored_name or "")) in (None, org.name):
            return
        stated = team.moved_from and self._new_name("org", self._stored.names.current("org", team.moved_from))
        if stored_name in self._stored.declared["team"] or stated == home:
            self.moves[team.name] = org.name
            return
        self._refuse(
            team,
            "moved_from",
            f'team "{stored_name}" belongs to org "{home}", and was not declared in this file. To move it to '
            f'"{org.name}" with its keys, roles and budgets, add moved_from = "{home}"; for another team, '
            "choose another name",
        )

    def _refuse_unstated_renames(self, kind: str) -> None:
        stated = {*self._blocks[kind], *self.renames[kind], *getattr(self._config.removed, f"{kind}s")}
        for name in sorted(self._stored.declared[kind] - stated):
            if (successors := self._successors(kind, name)) and (lost := self._left_behind(kind, name)):
                how = (
                    f'"{name}" to the aliases' if kind == "model" else f'renamed_from = "{name}" to the block'
                )
                new = _listed([f'"{block.name}"' for block in successors[:5]], "or")
                self._refuse(
                    successors[0],
                    "",
                    f'{kind} "{name}" has left the file, and its {_listed(lost)} would not pass to {new}. '
                    f"If it was renamed, add {how} of its new name; if not, add "
                    f'removed {{ {kind}s = ["{name}"] }} at the top level',
                )

    def _successors(self, kind: str, name: str) -> list[Any]:
        """The blocks that might be the one which left, under another name."""
        known = self._stored.declared[kind] | set(self.renames[kind].values())
        new = [block for block in self._blocks[kind].values() if block.name not in known]
        if kind in ("org", "team"):
            new = [block for block in new if not self._stored.exists(kind, block.name)]
        if kind == "org":
            gaining = {org for team, org in self.moves.items() if self._org_of(team) == name}
            return [self._config.orgs[org] for org in sorted(gaining)] or new
        if kind == "pool" and self._stored.values:
            pools = self._pools_that_took_over(name, self._stored.values["model"])
            return [block for block in new if block.name in pools]
        return new

    def _pools_that_took_over(self, pool: str, last_models: Mapping[str, Any]) -> set[str]:
        """Those that now have one of the pool's models or servers."""
        had = {name: values for name, values in last_models.items() if values["pool"] == pool}
        models = [self._config.models.get(self._new_name("model", name)) for name in had]
        servers = {url for values in had.values() for url in values["upstreams"]}
        models += [model for url in servers for model, _ in self._config.servers.get(url, ())]
        return {model.pool for model in models if model}

    def _left_behind(self, kind: str, name: str) -> list[str]:
        if self._stored.is_disabled(kind, name):
            return []
        lost = self._stored.holdings(kind, name)
        if kind == "org" and self._stored.teams_of(name) - self._stored.declared["team"]:
            lost.append("teams")
        # Models replace each other all the time, and the usage of the old one is then rightly its own.
        if kind != "model" and self._stored.has_usage(kind, name):
            lost.append("usage")
        names = self._stored.names.every(kind, name)
        mappings = (each for blocks in self._config.providers.values() for each in blocks.provider_sections())
        if any(getattr(block, kind, None) in names for block in mappings):
            lost.append("mapped groups")
        return lost

    def _org_of(self, team: str) -> str | None:
        org = self._stored.org_of_team.get(team)
        return org and self._new_name("org", org)

    def _new_name(self, kind: str, name: str) -> str:
        return self.renames[kind].get(name, name)

    def _refuse(self, block: Any, attribute: str, message: str) -> None:
        self.problems.append(block.source.problem(attribute, message))


def _listed(words: list[str], last_joint: str = "and") -> str:
    return f" {last_joint} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
