"""The dialogs for a new budget or grant, and the page on which to choose what it is for."""

from collections.abc import Iterator
from typing import Any

from django import forms
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import Q, QuerySet
from django.http import HttpResponse
from django.utils import timezone

from accounts import rights
from accounts.actor import Actor
from accounts.models import Key, Organisation, Project, RoleBinding, Team, User
from accounts.roles import Role
from accounts.services.base import locked_as
from budgets import services
from budgets.models import Budget, ScopeKind
from budgets.periods import local_day
from budgets.scope_names import find_scope
from budgets.wording import holder_of
from llmflow.console import lookups
from llmflow.console.ui.budget_forms import DAY_FIELDS, NewBudget, NewGrant, terms_for_service
from llmflow.console.ui.dialogs import ask, bind, done, errors_on
from llmflow.console.ui.forms import Form, SearchForm
from llmflow.console.ui.gauges import gauges_of
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, page, show
from llmflow.core import config
from llmflow.core.config.values import name_problem
from proxy import runtime

MAX_CHOICES = 50
_OFFERED = ("team", "org", "members", "user", "project", "key", "tag")


class ScopeSearch(SearchForm):
    kind = forms.ChoiceField(label="For")


def settable_kinds(actor: Actor) -> list[ScopeKind]:
    return [ScopeKind(kind) for kind in _OFFERED if rights.may_set_budget_somewhere(actor, kind)]


@page
def new_budget(request: PageRequest) -> HttpResponse:
    return _new(
        request, NewBudget, "Set a budget", "Set budget", "What this period has spent already counts."
    )


@page
def new_grant(request: PageRequest) -> HttpResponse:
    note = "From now on, its calls are refused whenever no grant in force has anything left."
    return _new(request, NewGrant, "Add a grant", "Add grant", note)


def _new(request: PageRequest, terms: type[Form], title: str, button: str, note: str) -> HttpResponse:
    actor, scope = request.actor, {name: request.GET.get(name, "") for name in ("kind", "name")}
    rights.require(bool(settable_kinds(actor)), "set budgets")
    if not (draft := _draft(actor, **scope)):
        return _choose_scope(request, title)
    form = bind(request, terms, first_day=local_day(timezone.now().timestamp()))
    models = ((name, name) for name in runtime.gateway().catalogue.models)
    form.choose_from("model", [("", "All models together"), *models])
    if draft.kind == ScopeKind.TAG:
        _offer_organisations(form)
    if form.is_valid():
        with errors_on(form, DAY_FIELDS), locked_as(actor) as actor:
            given = terms_for_service(form.cleaned_data)
            # A person's copy of their team's default is there to be replaced.
            if Budget.objects.filter(
                scope=draft.scope, model=given["model"], label=given["label"], default=None
            ):
                raise ValidationError(
                    {"label": "It has this one already. Edit that, or give this another label."}
                )
            budget = services.set_budget(actor, kind=scope["kind"], name=scope["name"], **given)
            return done(request, "The grant is added." if budget.is_grant else "The budget is set.", budget)
    if draft.kind == ScopeKind.MEMBERS:
        note = f"Each gets this much, newcomers too, unless they have a budget of their own. {note}"
    standing = gauges_of(actor, lookups.budgets(request.actor).filter(scope=draft.scope).order_by("pk"))
    under = PageLink("Budgets", url("budgets"))
    return ask(request, form, f"{title} for {holder_of(draft)}", under, button, note, standing=standing)


def _draft(actor: Actor, kind: str, name: str) -> Budget | None:
    try:
        return find_scope(actor, kind, name) if name and "\0" not in name else None
    except (PermissionDenied, ValidationError):
        return None


def _offer_organisations(form: Form) -> None:
    names = Organisation.objects.filter(disabled_at=None).order_by("name").values_list("name", flat=True)
    form.fields["org"] = forms.TypedChoiceField(
        label="Whose keys may use the tag",
        choices=[("", "As now"), ("*", "Any organisation's"), *((name, name) for name in names)],
        coerce=lambda name: name.strip("*"),
        empty_value=None,
        required=False,
    )


def _choose_scope(request: PageRequest, title: str) -> HttpResponse:
    """Also for a name that leads nowhere, which is then searched for."""
    kinds, query = settable_kinds(request.actor), request.GET.copy()
    query.setdefault("kind", kinds[0].value)
    query.setdefault("q", query.get("name", "").replace("/", " "))
    form = ScopeSearch(query)
    form.choose_from("kind", [(kind.value, kind.label) for kind in kinds])
    route = request.resolver_match.url_name if request.resolver_match else ""
    choices = [
        PageLink(label, url(route or "", kind=form.cleaned_data["kind"], name=name))
        for name, label in (_choices(request.actor, form) if form.is_valid() else ())
    ]
    header = PageHeader(title, "Choose what it is for", breadcrumbs=[PageLink("Budgets", url("budgets"))])
    status = 400 if request.method == "POST" else 200
    shown = {"choices": choices[:MAX_CHOICES], "has_more": len(choices) > MAX_CHOICES}
    return show(request, "choose-scope", header, status, form=form, **shown)


def _choices(actor: Actor, form: ScopeSearch) -> Iterator[tuple[str, str]]:
    """Each scope's name as the services take it, and as it is shown."""

    def found(rows: QuerySet[Any], *columns: str) -> QuerySet[Any, Any]:
        return (
            form.narrow(rows, *columns).values_list(*columns).order_by(*columns).distinct()[: MAX_CHOICES + 1]
        )

    teams, kind = _teams_in_care(actor, form.cleaned_data["kind"]), form.cleaned_data["kind"]
    match kind:
        case ScopeKind.ORG:
            yield from (
                (name, name) for (name,) in found(Organisation.objects.filter(disabled_at=None), "name")
            )
        case ScopeKind.TEAM | ScopeKind.MEMBERS:
            yield from ((name, f"{name} in {org}") for name, org in found(teams, "name", "org__name"))
        case ScopeKind.PROJECT:
            projects = Project.objects.filter(team__in=teams, disabled_at=None)
            for name, team in found(projects, "name", "team__name"):
                yield f"{team}/{name}", f"{name} in {team}"
        case ScopeKind.USER:
            roles = RoleBinding.objects.filter(role__in=[Role.MEMBER, Role.TEAM_ADMIN], team__in=teams)
            keys = Key.objects.live().filter(owner__in=User.objects.filter(disabled_at=None), team__in=teams)
            people = {*found(roles, "user__name", "team__name"), *found(keys, "owner__name", "team__name")}
            yield from ((f"{team}/{name}", f"{name} in {team}") for name, team in sorted(people))
        case ScopeKind.KEY:
            keys = Key.objects.live().filter(team__in=teams)
            for name, owner, team, key in found(keys, "name", "owner__name", "team__name", "id"):
                yield key, f"{name or 'Unnamed'}{f' of {owner}' if owner else ''} in {team} ({key})"
        case _:
            yield from _tags(form.cleaned_data["q"])


def _teams_in_care(actor: Actor, kind: str) -> QuerySet[Team]:
    active = Team.objects.filter(disabled_at=None)
    if rights.admin_authority(actor, None):
        return active
    led = () if kind == ScopeKind.TEAM else actor.teams_as(Role.TEAM_ADMIN)
    return active.filter(Q(org__name__in=actor.orgs_as(Role.ORG_ADMIN)) | Q(name__in=led))


def _tags(searched: str) -> Iterator[tuple[str, str]]:
    on_keys = Key.objects.live().exclude(tags=[]).values_list("tags", flat=True).distinct()
    known = {*config.current().tags.allowed, *(tag for tags in on_keys for tag in tags)}
    yield from ((tag, tag) for tag in sorted(known) if searched.casefold() in tag.casefold())
    if searched and searched not in known and not name_problem(searched):
        yield searched, f"{searched}, which no key has yet"
