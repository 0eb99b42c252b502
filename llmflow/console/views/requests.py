from datetime import timedelta

from django import forms
from django.db.models import Q
from django.http import Http404, HttpResponse, HttpResponseRedirect
from django.utils import timezone

from accounts.models import User
from budgets.models import Outcome, UsageRecord
from llmflow.console.explanations import NOTABLE_MS, explain, phases_of
from llmflow.console.forms import Search
from llmflow.console.headers import Header
from llmflow.console.links import Link, url
from llmflow.console.pages import PageRequest, page, paged, show

# Counting all of a busy day's requests would cost more than showing them.
NEWEST = 1000

_OUTCOMES = {
    "": ("Any", Q()),
    "completed": ("Completed", Q(outcome=Outcome.COMPLETED)),
    "queued": ("Waited for a slot", Q(queue_ms__gte=NOTABLE_MS)),
    "refused": ("Refused", Q(outcome=Outcome.REFUSED)),
    "errors": ("Failed", Q(outcome__in=[Outcome.FAILED, Outcome.PARTIAL])),
    "aborted": ("The client left", Q(outcome=Outcome.ABORTED)),
}


class RequestSearch(Search):
    outcome = forms.ChoiceField(
        choices={name: label for name, (label, _) in _OUTCOMES.items()}, required=False
    )
    hours = forms.TypedChoiceField(
        label="Within", coerce=int, choices={1: "An hour", 24: "A day", 168: "A week"}, initial=24
    )

    def condition(self) -> Q:
        since = timezone.now() - timedelta(hours=self.cleaned_data["hours"])
        return _OUTCOMES[self.cleaned_data["outcome"]][1] & Q(finished_at__gte=since)


@page
def requests(request: PageRequest) -> HttpResponse:
    if wanted := request.GET.get("id", "").lower().removeprefix("x-request-id:").strip(" \t\"'"):
        return HttpResponseRedirect(url("request", _find(request, wanted).id))
    form = RequestSearch(request.GET)
    visible = UsageRecord.objects.visible_to(request.actor).order_by("-finished_at")
    records = form.narrow(visible, "team", "key", "model", "error_code")
    header = Header("Requests", f"The newest {NEWEST:,} that match. Prompts and answers are never stored.")
    return show(request, "requests", header, form=form, listing=paged(request, records[:NEWEST]))


@page
def request_detail(request: PageRequest, name: str) -> HttpResponse:
    record = _find(request, name)
    return show(
        request,
        "request",
        Header("Request", record.id, trail=[Link("Requests", url("requests"))]),
        record=record,
        person=User.objects.filter(pk=record.user_id).first(),
        reasons=explain(record),
        phases=phases_of(record),
    )


def _find(request: PageRequest, name: str) -> UsageRecord:
    visible = UsageRecord.objects.visible_to(request.actor)
    if "\0" in name or not (record := visible.filter(pk=name).first()):
        raise Http404(
            "You can see no request with this ID. A record appears just after its request ends. "
            "A call with a wrong key, or from a network that is not allowed, leaves none."
        )
    return record
