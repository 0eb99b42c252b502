"""The page on which to choose the scope of a budget or an adjustment."""

from collections.abc import Iterator, Sequence
from typing import Any

from django import forms
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import Q, QuerySet
from django.http import HttpResponse

from accounts import rights
from accounts.actor import Actor
from accounts.models import Key, Organisation, Project, RoleBinding, Team, User
from accounts.roles import Role
from budgets.adjustments.summaries import GATEWAY
from budgets.models import Budget, ScopeKind
from budgets.scope_names import find_scope
from llmflow.console.ui.forms import SearchForm
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, show
from llmflow.core import config
from llmflow.core.config.values import name_problem

MAX_CHOICES = 50
_KINDS = {GATEWAY: "The whole gateway", **dict(ScopeKind.choices)}


class ScopeSearch(SearchForm):
    kind = forms.ChoiceField(label="For")


def chosen_scope(request: PageRequest) -> Budget | None:
    """The one in the query, as `find_scope` gives it."""
    kind, name = (request.GET.get(field, "") for field in ("kind", "name"))
    try:
        return find_scope(request.actor, kind, name) if name and "\0" not in name else None
    except (PermissionDenied, ValidationError):
        return None


def choose_scope(
    request: PageRequest, title: str, kinds: Sequence[str], trail: list[PageLink], *, with_ended: bool = False
) -> HttpResponse:
    """Also for a name that leads nowhere, which is then searched for."""
    query = request.GET.copy()
    query.setdefault("kind", str(kinds[0]))
    query.setdefault("q", query.get("name", "").replace("/", " "))
    form = ScopeSearch(query)
    form.choose_from("kind", [(str(kind), _KINDS[kind]) for kind in kinds])
    route = request.resolver_match.url_name if request.resolver_match else ""
    choices = [
        PageLink(label, url(route or "", kind=form.cleaned_data["kind"], name=name))
        for name, label in (_choices(request.actor, form, with_ended) if form.is_valid() else ())
    ]
    header = PageHeader(title, "Choose what it is for", breadcrumbs=trail)
    status = 400 if request.method == "POST" else 200
    shown = {"choices": choices[:MAX_CHOICES], "has_more": len(choices) > MAX_CHOICES}
    return show(request, "choose-scope", header, status, form=form, **shown)


def _choices(actor: Actor, form: ScopeSearch, with_ended: bool) -> Iterator[tuple[str, str]]:
    """Each scope's name as the services take it, and as it is shown."""

    def found(rows: QuerySet[Any], *columns: str) -> QuerySet[Any, Any]:
        return (
            form.narrow(rows, *columns).values_list(*columns).order_by(*columns).distinct()[: MAX_CHOICES + 1]
        )

    kind, active = form.cleaned_data["kind"], Q() if with_ended else Q(disabled_at=None)
    teams = _teams_in_care(actor, kind).filter(active)
    keys = (Key.objects.all() if with_ended else Key.objects.live()).filter(team__in=teams)
    match kind:
        case ScopeKind.ORG:
            yield from ((name, name) for (name,) in found(Organisation.objects.filter(active), "name"))
        case ScopeKind.TEAM | ScopeKind.MEMBERS:
            yield from ((name, f"{name} in {org}") for name, org in found(teams, "name", "org__name"))
        case ScopeKind.PROJECT:
            projects = Project.objects.filter(active, team__in=teams)
            for name, team in found(projects, "name", "team__name"):
                yield f"{team}/{name}", f"{name} in {team}"
        case ScopeKind.USER:
            roles = RoleBinding.objects.filter(role__in=[Role.MEMBER, Role.TEAM_ADMIN], team__in=teams)
            keys = keys.filter(owner__in=User.objects.filter(active))
            people = {*found(roles, "user__name", "team__name"), *found(keys, "owner__name", "team__name")}
            yield from ((f"{team}/{name}", f"{name} in {team}") for name, team in sorted(people))
        case ScopeKind.KEY:
            for name, owner, team, key in found(keys, "name", "owner__name", "team__name", "id"):
                yield key, f"{name or 'Unnamed'}{f' of {owner}' if owner else ''} in {team} ({key})"
        case ScopeKind.TAG:
            yield from _tags(form.cleaned_data["q"])
        case _:
            yield "", "Everyone's usage"


def _teams_in_care(actor: Actor, kind: str) -> QuerySet[Team]:
    if rights.admin_authority(actor, None):
        return Team.objects.all()
    led = () if kind == ScopeKind.TEAM else actor.teams_as(Role.TEAM_ADMIN)
    return Team.objects.filter(Q(org__name__in=actor.orgs_as(Role.ORG_ADMIN)) | Q(name__in=led))


def _tags(searched: str) -> Iterator[tuple[str, str]]:
    on_keys = Key.objects.live().exclude(tags=[]).values_list("tags", flat=True).distinct()
    known = {*config.current().tags.allowed, *(tag for tags in on_keys for tag in tags)}
    yield from ((tag, tag) for tag in sorted(known) if searched.casefold() in tag.casefold())
    if searched and searched not in known and not name_problem(searched):
        yield searched, f"{searched}, which no key has yet"
