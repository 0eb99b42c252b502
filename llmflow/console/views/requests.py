"""The list of recent requests, and one request's page."""

from datetime import timedelta

from django import forms
from django.db.models import OuterRef, Q, Subquery
from django.http import Http404, HttpResponse, HttpResponseRedirect
from django.utils import timezone

from accounts.models import Key, Names, User
from budgets.models import Outcome, UsageRecord
from budgets.money import money_of
from llmflow.console import lookups
from llmflow.console.ui.explanations import NOTABLE_MS, explain, phases_of
from llmflow.console.ui.forms import Form, SearchForm
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader, first_step
from llmflow.console.ui.pages import PageRequest, page, paged, show

# The list stops at this many, since counting all of a busy day's requests for the pager is slow.
NEWEST = 1000
NOT_FOUND = (
    "You can see no request with this ID. A record appears just after its request ends. "
    "A call with an unknown key, or from a network that the whole gateway bars, leaves none."
)

_OUTCOMES = {
    "": ("Any", Q()),
    "completed": ("Completed", Q(outcome=Outcome.COMPLETED)),
    "queued": ("Waited for a slot", Q(queue_ms__gte=NOTABLE_MS)),
    "refused": ("Refused", Q(outcome=Outcome.REFUSED)),
    "errors": ("Failed", Q(outcome__in=[Outcome.FAILED, Outcome.PARTIAL])),
    "aborted": ("The client left", Q(outcome=Outcome.ABORTED)),
}


class RequestLookup(Form):
    id = forms.CharField(
        label="Why was this slow or refused?",
        max_length=200,
        widget=forms.TextInput({"placeholder": "Paste the x-request-id of its answer: req_\u2026"}),
    )

    def clean_id(self) -> str:
        pasted: str = self.cleaned_data["id"]
        return pasted.lower().removeprefix("x-request-id:").strip(" \t\"'")


class RequestSearch(SearchForm):
    outcome = forms.ChoiceField(
        choices={name: label for name, (label, _) in _OUTCOMES.items()}, required=False
    )
    hours = forms.TypedChoiceField(
        label="Within", coerce=int, choices={1: "An hour", 24: "A day", 168: "A week"}, initial=24
    )
    hint = "Team, person, key, model or error code"

    def condition(self) -> Q:
        since = timezone.now() - timedelta(hours=self.cleaned_data["hours"])
        return _OUTCOMES[self.cleaned_data["outcome"]][1] & Q(finished_at__gte=since)


@page
def requests(request: PageRequest) -> HttpResponse:
    visible = UsageRecord.objects.visible_to(request.actor)
    lookup, form = RequestLookup(request.GET if "id" in request.GET else None), RequestSearch(request.GET)
    if lookup.is_valid():
        if visible.filter(pk=lookup.cleaned_data["id"]).exists():
            return HttpResponseRedirect(url("request", lookup.cleaned_data["id"]))
        lookup.add_error("id", NOT_FOUND)
    names = Names.load()
    searched = {
        "team_now": names.current_in_sql("team"),
        "model_now": names.current_in_sql("model"),
        "person": Subquery(User.objects.filter(pk=OuterRef("user_id")).values("name")),
        "key_name": Subquery(Key.objects.filter(pk=OuterRef("key")).values("name")),
    }
    records = form.narrow(visible.alias(**searched).order_by("-finished_at"), "key", "error_code", *searched)
    listing = paged(request, records[:NEWEST])
    keys = lookups.keys(request.actor).in_bulk({record.key for record in listing})
    header = PageHeader(
        "Requests", f"The newest {NEWEST:,} that match. Prompts and answers are never stored."
    )
    return show(
        request,
        "requests",
        header,
        status=404 if lookup.errors else 200,
        lookup=lookup,
        form=form,
        listing=listing,
        rows=[(record.under_current_names(names), keys.get(record.key)) for record in listing],
        step=first_step(request.actor),
    )


@page
def request_detail(request: PageRequest, name: str) -> HttpResponse:
    if not (record := UsageRecord.objects.visible_to(request.actor).filter(pk=name).first()):
        raise Http404(NOT_FOUND)
    return show(
        request,
        "request",
        PageHeader("Request", record.id, breadcrumbs=[PageLink("Requests", url("requests"))]),
        record=record.under_current_names(Names.load()),
        person=User.objects.filter(pk=record.user_id).first(),
        key=lookups.keys(request.actor).filter(pk=record.key).first(),
        money=money_of(record.cost, record.price),
        reasons=explain(record),
        phases=phases_of(record),
    )
