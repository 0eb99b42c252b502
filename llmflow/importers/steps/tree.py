"""Organisations, teams and projects."""

import re
import unicodedata
from collections.abc import Iterator
from ipaddress import ip_address
from itertools import count

from accounts.models import Key, Organisation, Project, Team
from accounts.models.names import Rename
from accounts.services import restrictions, tree
from llmflow.core import config
from llmflow.core.addresses import is_within
from llmflow.core.config.values import network
from llmflow.core.spelling import fold
from llmflow.importers.sources import ImportFailed
from llmflow.importers.steps.work import Work
from llmflow.importers.wanted import WantedTeam, in_all, lowest

# What is left of a name's 64 characters tells it from a namesake.
MAX_STEM_LENGTH = 58
DISABLED = "Disabled here, so left out with all that is in it"


def import_orgs(work: Work) -> None:
    stored = Organisation.objects.in_bulk()
    by_name = {fold(org.name): org for org in stored.values()}
    earlier = {id_: item.state["id"] for id_ in work.wanted.orgs if (item := work.memory.recall("org", id_))}
    taken = _former_names("org") | {fold(stored[pk].name) for pk in earlier.values()}
    for id_, wanted in work.wanted.orgs.items():
        if wanted.is_chosen:
            # The file may declare it, and no gateway have started since.
            org = Organisation.objects.filter(name=wanted.name).first() or tree.create_org(
                work.actor, wanted.name
            )
        elif id_ in earlier:
            org = stored[earlier[id_]]
        else:
            name = next(name for name in _names_for(wanted.name) if fold(name) not in taken)
            taken.add(fold(name))
            org = by_name.get(fold(name)) or tree.create_org(work.actor, name)
            _report(work, "organisations", wanted.name, org.name, is_new=org.pk not in stored)
            work.memory.keep("org", id_, {"id": org.pk})
        if org.disabled:
            work.report.note(DISABLED, f"organisation {org}")
        else:
            work.orgs[id_] = org


def import_teams(work: Work) -> None:
    stored = Team.objects.select_related("org").in_bulk()
    by_name = {fold(team.name): team for team in stored.values()}
    earlier = {id_: item.state for id_ in work.wanted.teams if (item := work.memory.recall("team", id_))}
    taken = _former_names("team") | {fold(stored[last["id"]].name) for last in earlier.values()}
    if not work.wanted.joins_teams_with_keys:
        # The source's admins would gain those keys, and its limits would fall on them.
        taken |= set(map(fold, Key.objects.live().values_list("team__name", flat=True).distinct()))
    for id_, wanted in work.track(work.wanted.teams.items(), "Teams"):
        if not (org := work.orgs.get(wanted.org)):
            continue
        if last := earlier.get(id_, {}):
            team = stored[last["id"]]
            if org.pk not in (last["org"], team.org_id):
                raise ImportFailed(
                    f'team "{team}" is in {team.org} here, and would now be in {org}; '
                    "move it first, with moved_from in the configuration"
                )
        else:
            team = _find_or_create(work, wanted, org, by_name, taken)
        if team.disabled or team.org.disabled:
            work.report.note(DISABLED, f"team {team}")
            work.memory.keep("team", id_, last or {"id": team.pk, "org": org.pk})
            continue
        terms = {"models": sorted(wanted.models or ()), "limits": dict(wanted.member_limits)}
        if wanted.models and terms["models"] != last.get("models"):
            _narrow_models(work, team, wanted)
        if work.wanted.addresses is not None:
            terms["addresses"] = addresses = sorted(work.wanted.addresses)
            if addresses != last.get("addresses"):
                _narrow_allowlist(work, team, addresses)
        _lower_member_limits(work, team, wanted, last.get("limits", {}))
        work.memory.keep("team", id_, {"id": team.pk, "org": org.pk, **terms})
        work.teams[id_] = team


def import_projects(work: Work) -> None:
    for id_, wanted in work.wanted.projects.items():
        if not (team := work.teams.get(wanted.team)):
            continue
        if item := work.memory.recall("project", (wanted.team, id_)):
            project = Project.objects.get(pk=item.state["id"])
        else:
            taken = set(map(fold, team.projects.values_list("name", flat=True)))
            name = next(name for name in _names_for(wanted.name) if fold(name) not in taken)
            project = tree.create_project(work.actor, team, name)
            work.report.change("New projects", project)
            work.memory.keep("project", (wanted.team, id_), {"id": project.pk})
        if project.disabled:
            work.report.note(DISABLED, f"project {project}")
        else:
            work.projects[id_] = project


def _find_or_create(
    work: Work, wanted: WantedTeam, org: Organisation, by_name: dict[str, Team], taken: set[str]
) -> Team:
    """Team names are global, so one that another organisation has gets this one's added."""
    declared = {fold(name): block.name for block in config.current().orgs.values() for name in block.teams}

    def is_free(name: str) -> bool:
        home = by_name[name].org.name if name in by_name else declared.get(name, org.name)
        return name not in taken and home == org.name

    name = next(name for name in _names_for(wanted.name, org.name) if is_free(fold(name)))
    taken.add(fold(name))
    team = by_name.get(fold(name)) or tree.create_team(work.actor, org, name)
    _report(work, "teams", wanted.name, team.name, is_new=fold(name) not in by_name, place=f" in {org}")
    return team


def _narrow_models(work: Work, team: Team, wanted: WantedTeam) -> None:
    """If the two lists share nothing, the team's stays, and the step for keys suspends the source's."""
    present = frozenset(team.allowed_models) or None
    if (models := in_all(present, wanted.models)) and models != present:
        restrictions.set_models(work.actor, team, sorted(models))
        work.report.change("Teams' models", f"{team}: {', '.join(sorted(models))}")


def _narrow_allowlist(work: Work, team: Team, addresses: list[str]) -> None:
    present = tuple(map(network, team.allowlist))
    kept = [each for each in addresses if not present or is_within(ip_address(each), present)]
    if not kept:
        raise ImportFailed(f'team "{team}" could call from none of the addresses that the source allows')
    if tuple(map(network, kept)) != present:
        restrictions.set_allowlist(work.actor, team, kept)
        work.report.change("Teams' allowlists", f"{team}: {', '.join(kept)}")


def _lower_member_limits(work: Work, team: Team, wanted: WantedTeam, last: dict[str, int]) -> None:
    changed = {name: limit for name, limit in wanted.member_limits.items() if limit != last.get(name)}
    if (limits := lowest(team.member_limits, changed)) != team.member_limits:
        restrictions.set_member_limits(work.actor, team, **limits)
        stated = ", ".join(f"{name} {limit:,}" for name, limit in limits.items())
        work.report.change("Teams' member limits", f"{team}: {stated}")


def _report(work: Work, kinds: str, theirs: str, ours: str, *, is_new: bool, place: str = "") -> None:
    work.report.change(f"New {kinds}" if is_new else f"Existing {kinds} that are used", ours + place)
    if fold(ours) != fold(theirs):
        work.report.note("Named otherwise, as the name is taken or not allowed", f"{theirs} is {ours}{place}")


def _former_names(kind: str) -> set[str]:
    blocks = (config.current().orgs if kind == "org" else config.current().teams).values()
    renames = Rename.objects.filter(kind=kind).values_list("former", "current")
    former = [former for former, current in renames if former != current]
    return set(map(fold, [*former, *filter(None, (block.renamed_from for block in blocks))]))


def _names_for(name: str, place: str = "") -> Iterator[str]:
    """Valid names without end, the nearest to `name` first."""
    yield _valid(name, 64)
    if place:
        yield _valid(name := f"{_valid(name, MAX_STEM_LENGTH // 2)}-{place}", 64)
    yield from (f"{_valid(name, MAX_STEM_LENGTH)}-{number}" for number in count(2))


def _valid(name: str, length: int) -> str:
    letters = (
        letter if re.fullmatch(r"[\w.@+-]", letter) or unicodedata.category(letter)[0] == "M" else " "
        for letter in unicodedata.normalize("NFC", name)
    )
    return re.sub(r"^\W+", "", " ".join("".join(letters).split()))[:length].strip() or "unnamed"
