"""Turns LiteLLM's rows into what is wanted here. Whatever bound a key there is folded into the key."""

import re
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from functools import partial

from accounts.credentials import without_key
from accounts.roles import Role
from budgets.models import ScopeKind
from llmflow.importers.litellm import model_lists, rates
from llmflow.importers.litellm.budgets import BAR, Budgets, combined, labelled
from llmflow.importers.litellm.config import LiteLLMConfig
from llmflow.importers.litellm.database import TABLES_WITH_BUDGETS, Row, Tables, mapping, moment
from llmflow.importers.litellm.model_lists import Allowed
from llmflow.importers.litellm.people import People
from llmflow.importers.litellm.settings import Settings
from llmflow.importers.report import Report, printable
from llmflow.importers.sources import ImportFailed
from llmflow.importers.wanted import (
    Limits,
    Scope,
    Wanted,
    WantedBudget,
    WantedKey,
    WantedOrg,
    WantedProject,
    WantedTeam,
    in_all,
    lowest,
)

# The team of the keys that LiteLLM makes for sign-ins to its console.
SIGN_INS = "litellm-dashboard"
CHOSEN_ORG = "--org"
PERSONAL_TEAM = "personal keys"
# A key with any other `allowed_routes` would gain routes here.
EVERY_ROUTE = {"llm_api_routes", "openai_routes", "/*"}
# Each is a column, or in the metadata.
UNMATCHED = (
    *("tpd_limit", "tag_rpm_limit", "temp_budget_increase", "budget_fallbacks", "end_user_budget_id"),
    *("guardrails", "policies", "enforced_params", "allowed_tools", "require_trace_id"),
    *("object_permission_id", "permissions", "router_settings", "tags", "logging"),
    *("team_member_key_duration", "auto_rotate"),
)


class LiteLLMAccounts:
    def __init__(
        self, tables: Tables, source: LiteLLMConfig, org: str, rate: Decimal | None, report: Report
    ) -> None:
        self._source, self._chosen_org, self._report = source, org, report
        self._settings = Settings(source, tables)
        self._budget_rows = {row["budget_id"]: row for row in tables["BudgetTable"]}
        self._orgs = {row["organization_id"]: self._with_budget(row) for row in tables["OrganizationTable"]}
        self._teams = {row["team_id"]: row for row in tables["TeamTable"] if row["team_id"] != SIGN_INS}
        self._projects = {row["project_id"]: self._with_budget(row) for row in tables["ProjectTable"]}
        self._members = {(row["team_id"], row["user_id"]): row for row in tables["TeamMembership"]}
        self._team_aliases = {row["id"]: mapping(row.get("model_aliases")) for row in tables["ModelTable"]}
        self._lists = model_lists.ModelLists(source, tables)
        self._budgets = Budgets(tables, self._lists, rate, report)
        self._people_done: set[Scope] = set()
        keys = [row for row in tables["VerificationToken"] if row.get("team_id") != SIGN_INS]
        self._people = People(tables, {row["user_id"] for row in keys if row.get("user_id")}, report)
        self.wanted = Wanted("LiteLLM", people=self._people.names, roles=list(self._people.gateway_roles()))
        self.wanted.addresses = self._settings.allowed_addresses()
        for row in self._orgs.values():
            self._add_org(row)
        for row in tables["OrganizationMembership"]:
            if org_row := self._orgs.get(row["organization_id"]):
                self.wanted.roles += self._people.org_roles(row, _id_of(org_row, "organization_id"))
        for row in self._teams.values():
            self._add_team(row)
        for row in self._projects.values():
            self._add_project(row)
        for row in keys:
            self._add_key(self._with_budget(row))
        self._note_the_rest(tables)

    def _add_org(self, row: Row) -> None:
        id_, name = _id_of(row, "organization_id"), row.get("organization_alias") or row["organization_id"]
        self.wanted.orgs[id_] = WantedOrg(name)
        self._set_budgets(Scope(ScopeKind.ORG, id_), self._budgets.of(f"organisation {name}", row))
        self._note_unmatched(f"organisation {name}", row, is_shared=True)

    def _add_team(self, row: Row) -> None:
        id_, name = _id_of(row, "team_id"), row.get("team_alias") or row["team_id"]
        org, title = self._orgs.get(row.get("organization_id"), {}), f"team {name}"
        models = self._lists.models(self._list_of_team(row))
        roles = list(self._people.team_roles(row, id_))
        of_members = self._limits_of_members(row, [role.person for role in roles])
        limits = lowest(rates.limits_in(row), rates.limits_in(org), of_members)
        member_limits = {name: limit for name, limit in limits.items() if limit}
        self.wanted.teams[id_] = WantedTeam(name, self._org_id(org, title), models, member_limits)
        budgets = self._budgets.of(title, row, ("team", row["team_id"]))
        is_barred = row.get("blocked") or models == frozenset() or limits != member_limits
        self._set_budgets(Scope(ScopeKind.TEAM, id_), [*budgets, BAR] if is_barred else budgets)
        if default := self._budgets.one(f"each member of {name}", self._default_of(row)):
            self._set_budgets(Scope(ScopeKind.MEMBERS, id_), [default])
        for role in roles:
            if role.role == Role.MEMBER and self._has_fewer_models(row, role.person):
                heading = "Members with fewer models than their team, who get no role and so make no key"
                self._report.note(heading, f"{self._people.names[role.person]} in {name}")
            else:
                self.wanted.roles.append(role)
            self._add_budgets_of(role.person, row, id_)
        self._note_unmatched(title, row, is_shared=True)
        self._note_aliases(title, self._team_aliases.get(row.get("model_id"), {}))

    def _limits_of_members(self, team: Row, people: list[str]) -> Limits:
        """The team's default for each member, raised as far as any member's own limit lies above it."""
        default = rates.limits_in(self._default_terms(team))
        every = [default, *(rates.limits_in(self._member_terms(team, person)) for person in people)]
        shared = (name for name in default if default[name] and all(name in limits for limits in every))
        return {name: max(limits[name] for limits in every) for name in shared}

    def _has_fewer_models(self, team: Row, person: str) -> bool:
        terms, of_team = self._member_terms(team, person), self._list_of_team(team)
        if 0 in lowest(rates.limits_in(terms), rates.limits_in(self._people.rows[person])).values():
            return True
        own = in_all(of_team, self._lists.of(terms.get("allowed_models")))
        return self._lists.models(own) != self._lists.models(of_team)

    def _add_project(self, row: Row) -> None:
        if team := self._teams.get(row.get("team_id")):
            id_, name = row["project_id"], row.get("project_alias") or row["project_id"]
            self.wanted.projects[id_] = WantedProject(name, _id_of(team, "team_id"))
            self._set_budgets(Scope(ScopeKind.PROJECT, id_), self._budgets.of(f"project {name}", row))
            self._note_unmatched(f"project {name}", row, is_shared=True)

    def _add_key(self, row: Row) -> None:
        digest, owner = row["token"], row.get("user_id") or ""
        name = printable(without_key(row.get("key_alias") or "")).strip()[:128]
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            self._report.note("Keys that are not stored as a SHA-256, which are left out", name or "unnamed")
            return
        title = f"{name or 'unnamed'} ({digest[:8]})"
        team, project = self._teams.get(row.get("team_id"), {}), self._projects.get(row.get("project_id"), {})
        if (row.get("team_id") and not team) or (project and project.get("team_id") != row.get("team_id")):
            self._report.note(
                "Keys whose team is missing or is not their project's, which are left out", title
            )
            return
        org = self._orgs.get(row.get("organization_id")) or self._orgs.get(team.get("organization_id"), {})
        team_id = _id_of(team, "team_id") if team else self._personal_team(org, f"key {title}")
        user = self._people.rows.get(owner, {})
        member = self._member_terms(team, owner) if team and owner else {}
        own = in_all(*self._lists_over(row, team, user), self._lists.of(member.get("allowed_models")))
        own = in_all(own, self._lists.of(project.get("models")))
        of_team = self._list_of_team(team) if team else self._lists.open_to("")
        models = self._lists.models(in_all(own, of_team, self._lists.of(org.get("models"))))
        levels = (row, self._budget_rows.get(row.get("budget_id"), {}), member, user, project, team, org)
        on_models = partial(rates.limits_on_models, models=models, lists=self._lists)
        default = {
            **rates.defaults_on_models(self._source, models, self._lists),
            **on_models(team),
            **on_models(row),
        }
        limits = lowest(default, *map(on_models, levels), *map(rates.limits_in, levels))
        self.wanted.keys[digest] = WantedKey(
            name=name,
            title=title,
            team=team_id,
            project=project["project_id"] if project.get("project_id") in self.wanted.projects else "",
            owner=owner,
            models=models,
            has_own_list=own is not None,
            limits={name: limit for name, limit in limits.items() if limit},
            expires_at=moment(row["expires"]),
            stop=next(self._stops(row, team, project, has_no_rate=0 in limits.values()), ""),
        )
        budgets = self._budgets.of(f"key {title}", row, ("key", digest))
        if team and org and org["organization_id"] != team.get("organization_id"):
            self._report.note("Keys that now count in their team's organisation, and not in their own", title)
            budgets += labelled(self._budgets.of(f"key {title}", org), "organisation")
        self._set_budgets(Scope(ScopeKind.KEY, digest), combined(budgets))
        if owner:
            self._add_budgets_of(owner, team, team_id)
        self._note_unmatched(f"key {title}", row)
        self._note_aliases(f"key {title}", mapping(row.get("aliases")))

    def _stops(self, row: Row, team: Row, project: Row, *, has_no_rate: bool) -> Iterator[str]:
        for who, level in (("It", row), ("Its team", team), ("Its project", project)):
            if level.get("blocked"):
                yield f"{who} is blocked in LiteLLM"
        if owner := row.get("user_id"):
            if self._people.is_inactive(owner):
                yield "Its owner is deactivated in LiteLLM"
            if self._people.rows[owner].get("user_role") == "proxy_admin_viewer":
                yield "Its owner may only read in LiteLLM"
        if (routes := row.get("allowed_routes")) and not EVERY_ROUTE.intersection(routes):
            yield "LiteLLM keeps it to some routes, which cannot be done here"
        if row.get("agent_id"):
            yield "An agent's rules bind it in LiteLLM, and cannot here"
        if has_no_rate:
            yield "A rate limit of 0 holds it in LiteLLM"

    def _lists_over(self, row: Row, team: Row, user: Row) -> Iterator[Allowed]:
        yield self._lists.of_holder(row)
        yield self._lists.not_redirected(mapping(row.get("aliases")))
        if team or not user:
            return
        entries = user.get("models") or []
        yield frozenset() if model_lists.NONE in entries else self._lists.of(entries)
        if (
            self._settings.is_on("personal_key_model_access_from_teams")
            and user.get("user_role") != "proxy_admin"
        ):
            theirs = (self._teams[id_] for id_ in user.get("teams") or () if id_ in self._teams)
            lists = [self._list_of_team(each) for each in theirs if not each.get("blocked")]
            yield None if None in lists else frozenset().union(*filter(None, lists))

    def _list_of_team(self, row: Row) -> Allowed:
        return in_all(
            self._lists.of_holder(row),
            self._lists.of(self._orgs.get(row.get("organization_id"), {}).get("models")),
            self._lists.open_to(row["team_id"]),
            self._lists.not_redirected(self._team_aliases.get(row.get("model_id"), {})),
        )

    def _personal_team(self, org: Row, needed_by: str) -> str:
        """Nobody has a role in it, so nobody can make more keys there."""
        org_id = self._org_id(org, needed_by)
        if (id_ := f"{PERSONAL_TEAM} {org_id}") not in self.wanted.teams:
            models = self._lists.models(in_all(self._lists.of(org.get("models")), self._lists.open_to("")))
            self.wanted.teams[id_] = WantedTeam(PERSONAL_TEAM, org_id, models, is_made_up=True)
        return id_

    def _org_id(self, org: Row, needed_by: str) -> str:
        if org:
            return _id_of(org, "organization_id")
        if not self._chosen_org:
            raise ImportFailed(f"{needed_by} has no organisation; name one for all such with --org")
        self.wanted.orgs[CHOSEN_ORG] = WantedOrg(self._chosen_org, is_chosen=True)
        return CHOSEN_ORG

    def _add_budgets_of(self, person: str, team: Row, team_id: str) -> None:
        if (scope := Scope(ScopeKind.USER, team_id, person)) in self._people_done:
            return
        self._people_done.add(scope)
        user, budgets = self._people.rows[person], []
        title = f"{self._people.names[person]} in {self.wanted.teams[team_id].name}"
        if team:
            spend = self._members.get((team["team_id"], person), {}).get("spend")
            own = self._own_terms(team, person)
            is_default = own.get("max_budget") is None
            terms = self._default_of(team) if is_default else own
            if budget := self._budgets.one(title, terms | {"spend": spend}):
                budgets.append(replace(budget, is_default=is_default))
        # A user's budgets on single models bind every key of theirs.
        is_bound = not team or self._settings.is_on("apply_user_budget_to_team_keys")
        theirs = self._budgets.of(title, user if is_bound else user | {"max_budget": None})
        self._set_budgets(scope, combined(budgets + labelled(theirs, "user")))
        if rates.limits_in(user) or (team and rates.limits_in(self._member_terms(team, person))):
            self._report.note(rates.SHARED, title)

    def _own_terms(self, team: Row, person: str) -> Row:
        return self._budget_rows.get(self._members.get((team["team_id"], person), {}).get("budget_id"), {})

    def _member_terms(self, team: Row, person: str) -> Row:
        return self._own_terms(team, person) or self._default_terms(team)

    def _default_terms(self, team: Row) -> Row:
        return self._budget_rows.get(mapping(team.get("metadata")).get("team_member_budget_id"), {})

    def _default_of(self, team: Row) -> Row:
        """Unlike any other budget of 0, this one means no cap."""
        return row if (row := self._default_terms(team)).get("max_budget") else {}

    def _with_budget(self, row: Row) -> Row:
        """The row, and wherever it is silent, the budget that it refers to."""
        stated = {name: value for name, value in row.items() if value is not None and value != {}}
        return row | self._budget_rows.get(row.get("budget_id"), {}) | stated

    def _set_budgets(self, scope: Scope, budgets: list[WantedBudget]) -> None:
        if budgets:
            self.wanted.budgets[scope] = budgets

    def _note_unmatched(self, title: str, row: Row, *, is_shared: bool = False) -> None:
        metadata = mapping(row.get("metadata"))
        if names := [name for name in UNMATCHED if (row.get(name) or metadata.get(name) or "{}") != "{}"]:
            self._report.note("Settings with no equivalent here", f"{title}: {', '.join(names)}")
        if is_shared and rates.limits_in(row):
            self._report.note(rates.SHARED, title)

    def _note_aliases(self, title: str, aliases: Row) -> None:
        for alias, model in aliases.items():
            if not self._lists.is_alias_here(alias, str(model)):
                heading = "Aliases of one key or team; add them to the model's aliases, or their scripts fail"
                self._report.note(heading, f"{title}: {alias} for {model}")

    def _note_the_rest(self, tables: Tables) -> None:
        for entry in self._lists.unmatched:
            self._report.note("Entries of model lists that allow no model here", entry)
        for name in sorted({row["model_name"] for row in tables["ProxyModelTable"]}):
            if not self._lists.model_named(name):
                self._report.note(
                    "Models that are encrypted in the database; write their blocks by hand", name
                )
        for table in TABLES_WITH_BUDGETS:
            if tables[table]:
                self._report.note(
                    "Budgets that are not carried over", f"{len(tables[table]):,} in LiteLLM_{table}"
                )


def _id_of(row: Row, column: str) -> str:
    """An ID can be chosen by hand, so another installation, or a successor, may have the same."""
    return f"{row[column]} {row.get('created_at') or ''}"
