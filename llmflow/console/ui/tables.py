"""The tables that several pages show, as context for their templates in console/parts/."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django import forms
from django.db.models import Count, Q, QuerySet
from django.utils import timezone

from accounts import held_roles
from accounts.models import Key, Names, Organisation, Team
from accounts.services.provider_groups import NOTICE
from budgets.reports.scope_spend import spend_of
from llmflow.console import lookups
from llmflow.console.ui import role_rows
from llmflow.console.ui.forms import SearchForm, StateSearch
from llmflow.console.ui.pages import PageRequest, paged
from llmflow.console.ui.warnings import EXPIRING_WITHIN

UNUSED_FOR = timedelta(days=30)


class KeySearch(SearchForm):
    state = forms.ChoiceField(
        choices={
            "live": "Live",
            "expiring": "Expiring soon",
            "unused": "Unused for 30 days",
            "suspended": "Suspended",
            "lapsing": "Lapsing soon",
            "unrotated": "Rotation failing",
            "known": "Known to a former admin",
            "ended": "Ended",
        },
        initial="live",
    )
    hint = "Name, ID, team, project or owner"

    def condition(self) -> Q:
        now = timezone.now()
        live = Q(revoked_at=None) & ~Q(expires_at__lte=now)
        if self.cleaned_data["state"] == "known":
            return Q(pk__in=held_roles.known_to_former_admins(Key.objects.all()).values("pk"))
        return {
            "live": live,
            "expiring": live & Q(expires_at__lte=now + EXPIRING_WITHIN),
            "unused": live & Q(created_at__lt=now - UNUSED_FOR) & ~Q(last_used_at__gte=now - UNUSED_FOR),
            "suspended": live
            & (~Q(pk__in=Key.objects.unsuspended()) | Q(owner__deactivated_at__isnull=False)),
            "lapsing": live & Q(lapses_at__lte=now + NOTICE),
            "unrotated": live & Q(rotation__failure__gt=""),
            "ended": ~live,
        }[self.cleaned_data["state"]]


def key_table(request: PageRequest, within: Q) -> dict[str, Any]:
    form = KeySearch(request.GET)
    visible = lookups.keys(request.actor).filter(within).order_by("-created_at", "pk")
    found = form.narrow(visible, "id", "name", "team__name", "project__name", "owner__name")
    return {"form": form, "listing": paged(request, found)}


def team_table(request: PageRequest, within: Q) -> dict[str, Any]:
    actor, form = request.actor, StateSearch(request.GET)
    visible = Team.objects.visible_to(actor).filter(within).select_related("org").order_by("name")
    listing = paged(request, form.narrow(visible, "name", "org__name"))
    shown = list(listing)
    keys = count_by(Key.objects.visible_to(actor).live().filter(team__in=shown), "team")
    people = role_rows.count_people(actor, shown)
    spent = spent_this_month(Team.objects.readable_by(actor), shown)
    rows = [
        {
            "team": team,
            "keys": keys.get(team.pk, 0),
            "people": people.get(team.pk, 0),
            "spent": spent.get(team.name),
        }
        for team in shown
    ]
    return {"form": form, "listing": listing, "rows": rows}


def count_by(rows: QuerySet[Any], by: str, of: str = "pk") -> dict[int, int]:
    return dict(rows.values_list(by).annotate(Count(of, distinct=True)).order_by())


def spent_this_month(readable: QuerySet[Any], shown: Sequence[Organisation | Team]) -> dict[str, int]:
    """The spend of each organisation or team that is shown, by name, if it is among the readable ones."""
    scopes = {
        f"{node.kind}:{node}": node.name for node in readable.filter(pk__in=[node.pk for node in shown])
    }
    spent = spend_of(scopes, ["month"], timezone.now().timestamp(), Names.load())
    return {name: spent[scope]["month"] for scope, name in scopes.items()}
