"""The audit log, and the History tab of each entity."""

from django import forms
from django.db.models import Q
from django.http import HttpResponse

from accounts.models import AuditEntry, Names, Organisation, Project, Team, User
from accounts.models.audit import concerning_orgs
from budgets.ledger.scopes import spellings_of
from budgets.models import Budget
from llmflow.console.ui.forms import SearchForm
from llmflow.console.ui.links import Entity
from llmflow.console.ui.page_headers import PageHeader, header_of
from llmflow.console.ui.pages import PageRequest, page, paged, show

NEWEST = 10_000
FOLLOWED_RENAMES = 5
_KINDS = {
    "": "Anything",
    "org": "Organisations",
    "team": "Teams",
    "project": "Projects",
    "user": "People and roles",
    "key": "Keys",
    "token": "Admin tokens",
    "budget": "Budgets",
    "model": "Models and prices",
    "pool": "Pools",
    "master_key": "The master key",
}


class AuditSearch(SearchForm):
    about = forms.ChoiceField(choices=_KINDS, required=False)
    hint = "Who, what, team or request ID"

    def condition(self) -> Q:
        return Q(action__startswith=f"{about}.") if (about := self.cleaned_data["about"]) else Q()


@page
def audit_log(request: PageRequest) -> HttpResponse:
    return _entries(request, PageHeader("Audit log", "Who changed what, and when, in UTC"), Q())


@page
def history(request: PageRequest, entity: Entity) -> HttpResponse:
    return _entries(request, header_of(request.actor, entity), _concerning(entity))


def _entries(request: PageRequest, header: PageHeader, condition: Q) -> HttpResponse:
    form = AuditSearch(request.GET)
    visible = AuditEntry.objects.visible_to(request.actor).filter(condition).order_by("-number")
    entries = form.narrow(visible, "actor", "action", "target", "team", "request_id")
    return show(request, "audit", header, form=form, listing=paged(request, entries[:NEWEST]))


def _concerning(entity: Entity) -> Q:
    """The entries about an entity, with all that is inside an organisation or team, or a person did."""
    names = Names.load()
    match entity:
        case Organisation():
            return concerning_orgs(names.every("org", entity.name))
        case Team():
            return Q(team__in=names.every("team", entity.name))
        case User():
            tokens = Q(action__startswith="token.", target__in=entity.tokens.values("pk"))
            return _under_their_names(entity) | tokens | Q(actor_id=entity.pk)
        case Project():
            targets = [f"{team}/{entity.name}" for team in names.every("team", entity.team.name)]
            return Q(action__startswith="project.", target__in=targets)
        case Budget():
            scopes = spellings_of(f"{entity.kind}:{entity.name}", names)
            models = [model and f" on {model}" for model in names.every("model", entity.model)]
            label = entity.label and f" ({entity.label})"
            targets = [scope.replace(":", " ", 1) + model + label for scope in scopes for model in models]
            return Q(action__startswith="budget.", target__in=targets)
        case _:
            return Q(action__startswith="key.", target=str(entity))


def _under_their_names(user: User) -> Q:
    """Entries hold a person's name at the time, which someone else may have had before or since."""
    found, named = Q(), Q(target=user.name)
    for _ in range(FOLLOWED_RENAMES + 1):
        named &= Q(action__startswith="user.", at__gte=user.created_at)
        rename = AuditEntry.objects.filter(named, action="user.renamed").order_by("number").last()
        if not (rename and rename.before):
            return found | named
        found |= named & Q(number__gte=rename.number)
        named = Q(target=rename.before["name"], number__lt=rename.number)
    return found
