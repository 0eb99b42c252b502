"""The list of past requests, its download, and one request's page."""

from datetime import timedelta

from django import forms
from django.db.models import OuterRef, Q, Subquery
from django.http import Http404, HttpResponse, HttpResponseBase, HttpResponseRedirect
from django.utils import timezone

from accounts.actor import Actor
from accounts.models import Key, Names, User
from budgets.models import Outcome, UsageRecord
from budgets.money import money_of
from budgets.reports import past_requests
from budgets.reports.ranges import Range
from llmflow.console import lookups
from llmflow.console.ui.dialogs import errors_on
from llmflow.console.ui.explanations import NOTABLE_MS, explain, explain_many, phases_of
from llmflow.console.ui.forms import Form, SearchForm, UtcTimeField
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader, first_step
from llmflow.console.ui.pages import PageRequest, csv_download, page, paged, show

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
    "paused": ("Was paused or moved", Q(pauses__gt=0) | Q(moves__gt=0)),
    "refused": ("Refused", Q(outcome=Outcome.REFUSED)),
    "errors": ("Failed", Q(outcome__in=[Outcome.FAILED, Outcome.PARTIAL])),
    "aborted": ("The client left", Q(outcome=Outcome.ABORTED)),
}


class RequestLookup(Form):
    id = forms.CharField(
        label="Why was this slow or refused?",
        max_length=200,
        widget=forms.TextInput({"placeholder": "Paste its answer's id or x-request-id"}),
    )

    def clean_id(self) -> str:
        pasted: str = self.cleaned_data["id"]
        id = pasted.rpartition(":")[2].strip(" \t\"',")
        # An engine's IDs have both cases, and the gateway's do not.
        return id.lower() if id.lower().startswith("req_") else id


class RequestSearch(SearchForm):
    outcome = forms.ChoiceField(
        choices={name: label for name, (label, _) in _OUTCOMES.items()}, required=False
    )
    user = forms.CharField(label="Person", required=False, max_length=300)
    hours = forms.TypedChoiceField(
        label="Within", coerce=int, choices={1: "An hour", 24: "A day", 168: "A week"}, initial=24
    )
    before = UtcTimeField("Before", required=False)
    hint = "Team, person, key, model or error code"

    def condition(self) -> Q:
        return _OUTCOMES[self.cleaned_data["outcome"]][1]

    def records(self, actor: Actor, names: Names) -> past_requests.Records:
        if not self.is_valid():
            return UsageRecord.objects.none()
        before, length = self.cleaned_data["before"], timedelta(hours=self.cleaned_data["hours"])
        now = timezone.now()
        # An open end lies ahead, since another replica's clock may too.
        range = Range((before or now) - length, before or now + length)
        searched = {
            "team_now": names.current_in_sql("team"),
            "model_now": names.current_in_sql("model"),
            "person": Subquery(User.objects.filter(pk=OuterRef("user_id")).values("name")),
            "key_name": Subquery(Key.objects.filter(pk=OuterRef("key")).values("name")),
        }
        records = past_requests.ended_within(actor, names, range, self.cleaned_data["user"])
        return self.narrow(records.alias(**searched), "key", "error_code", *searched)


@page
def requests(request: PageRequest) -> HttpResponse:
    lookup = RequestLookup(request.GET if "id" in request.GET else None)
    if lookup.is_valid():
        if record := past_requests.with_id(request.actor, lookup.cleaned_data["id"]):
            return HttpResponseRedirect(url("request", record.id))
        lookup.add_error("id", NOT_FOUND)
    return _show(request, lookup, RequestSearch(request.GET))


@page
def requests_download(request: PageRequest) -> HttpResponseBase:
    """All that match, and not only those that the page lists."""
    form, names = RequestSearch(request.GET), Names.load()
    if form.is_valid():
        with errors_on(form):
            report = past_requests.report(form.records(request.actor, names), names)
            return csv_download(request, report, "requests")
    return _show(request, RequestLookup(), form)


def _show(request: PageRequest, lookup: RequestLookup, form: RequestSearch) -> HttpResponse:
    names = Names.load()
    newest = form.records(request.actor, names)[:NEWEST]
    listing = paged(request, newest)
    keys = lookups.keys(request.actor).in_bulk({record.key for record in listing})
    header = PageHeader(
        "Requests", f"The newest {NEWEST:,} that match. A record holds no prompt and no answer."
    )
    return show(
        request,
        "requests",
        header,
        status=404 if lookup.errors else 400 if form.non_field_errors() else 200,
        download=url("requests-download"),
        lookup=lookup,
        form=form,
        listing=listing,
        reasons=explain_many(newest),
        rows=[(record.under_current_names(names), keys.get(record.key)) for record in listing],
        step=first_step(request.actor),
    )


@page
def request_detail(request: PageRequest, name: str) -> HttpResponse:
    if not (record := past_requests.with_id(request.actor, name)):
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
