"""The list of batches, one batch's progress, and cancelling it."""

from datetime import datetime, timedelta
from typing import NamedTuple

from django import forms
from django.db.models import Q
from django.http import HttpResponse
from django.utils import timezone
from django.utils.timesince import timeuntil

from accounts import rights
from llmflow.console import lookups
from llmflow.console.ui.batch_owners import files_of, own_files, why_no_files
from llmflow.console.ui.dialogs import ask, bind, done, errors_on
from llmflow.console.ui.forms import Form, SearchForm
from llmflow.console.ui.links import PageLink, url
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, page, paged, show
from llmflow.core import config
from proxy.batches import oversight
from proxy.batches.models import Batch, File
from proxy.batches.models.batches import CANCELLABLE, OPEN


class State(NamedTuple):
    label: str
    tone: str = ""
    note: str = ""


_KEPT = "What was answered is kept, and the errors name the other lines."
_STATES = {
    "validating": State("Checking", "info"),
    "failed": State("Refused", "bad", "Nothing was run or charged. Correct the file, and upload it again."),
    "in_progress": State("Running", "info"),
    "finalizing": State("Finishing", "info"),
    "completed": State("Completed", "good"),
    "expired": State("Expired", "warn", f"Its time ran out. {_KEPT}"),
    "cancelling": State("Cancelling"),
    "cancelled": State("Cancelled", "", _KEPT),
}


class BatchSearch(SearchForm):
    state = forms.ChoiceField(choices={"": "Any", "open": "Not ended", "ended": "Ended"}, required=False)
    hint = "ID, team, person, key or model"

    def condition(self) -> Q:
        return {"open": Q(status__in=OPEN), "ended": ~Q(status__in=OPEN)}.get(self.cleaned_data["state"], Q())


@page
def batches(request: PageRequest) -> HttpResponse:
    actor, form = request.actor, BatchSearch(request.GET)
    searched = "id", "team__name", "user__name", "key__id", "key__name", "model"
    listing = paged(request, form.narrow(oversight.visible_to(actor), *searched))
    keys = lookups.keys(actor).in_bulk({batch.key_id for batch in listing})
    inputs = own_files(request, (batch.team_id for batch in listing)).in_bulk(
        {batch.input_file_id for batch in listing}
    )
    rows = [
        {
            "batch": batch,
            "title": _title(batch, inputs.get(batch.input_file_id)),
            "state": _state_of(batch),
            "key": keys.get(batch.key_id),
        }
        for batch in listing
    ]
    may_upload = config.current().batches.enabled and rights.teams_for_new_keys(actor).exists()
    header = PageHeader(
        "Batches",
        "Files of requests that run on whatever is idle. Only its owner can read a batch.",
        actions=[PageLink("New batch", url("new-batch"), "primary")] * may_upload,
    )
    return show(request, "batches", header, form=form, listing=listing, rows=rows)


@page
def batch_detail(request: PageRequest, batch: Batch) -> HttpResponse:
    now, own = timezone.now(), files_of(request, batch)
    estimate, title = oversight.estimate(batch, now), _title(batch, own.get("input"))
    return show(
        request,
        "batch",
        PageHeader(title, batch.pk * (title != batch.pk), breadcrumbs=[PageLink("Batches", url("batches"))]),
        batch=batch,
        state=_state_of(batch),
        estimate=estimate,
        time_left=_time_left(batch, estimate.ends_at, now),
        is_late=estimate.ends_at and estimate.ends_at > batch.expires_at,
        key=lookups.keys(request.actor).filter(pk=batch.key_id).first(),
        kept_until=min((file.expires_at for file in own.values()), default=None),
        why_no_files=why_no_files(request, batch),
        links=[link for link, is_offered in _links(request, batch, own) if is_offered],
    )


@page
def cancel_batch(request: PageRequest, batch: Batch) -> HttpResponse:
    form = bind(request, Form)
    rights.require(oversight.may_cancel(request.actor, batch), "cancel someone else's batch")
    if form.is_valid():
        with errors_on(form):
            oversight.cancel(request.actor, batch)
            return done(request, "No more of its lines will start.", url("batch", batch.pk))
    effects = [
        "No more of its lines start.",
        "What is answered is kept, and charged.",
        "It cannot be resumed.",
    ]
    under = PageLink(batch.pk, url("batch", batch.pk))
    return ask(
        request, form, "Cancel this batch?", under, "Cancel batch", effects=effects, way_back="Keep it"
    )


def _title(batch: Batch, input_file: File | None) -> str:
    return input_file.filename if input_file and input_file.has_key else batch.pk


def _state_of(batch: Batch) -> State:
    if batch.is_open and batch.waits_for and batch.status != Batch.Status.CANCELLING:
        return State("Waiting", "warn", batch.why_waiting)
    if batch.status == Batch.Status.COMPLETED and batch.failed:
        return State(
            "Some failed" if batch.completed else "All failed", "warn", "The errors say why for each line."
        )
    if batch.status == Batch.Status.FAILED and batch.total:
        return State("Failed", "bad", "What was answered is kept.")
    return _STATES[batch.status]


def _time_left(batch: Batch, ends_at: datetime | None, now: datetime) -> str:
    if batch.waits_for:
        return "Not known while it waits"
    if batch.status in (Batch.Status.FINALIZING, Batch.Status.CANCELLING):
        return "It is about to end"
    if not ends_at:
        return "Not known until a line has ended"
    left = "Under a minute" if ends_at - now < timedelta(minutes=1) else f"About {timeuntil(ends_at, now)}"
    return f"{left}, at its pace so far"


def _links(request: PageRequest, batch: Batch, own: dict[str, File]) -> list[tuple[PageLink, bool]]:
    """Every button, and whether the session may use it now."""

    def download(label: str, part: str, style: str = "plain") -> tuple[PageLink, bool]:
        return PageLink(label, url("batch-file", batch.pk, part), style), part in own

    def ending(label: str, page: str) -> PageLink:
        return PageLink(label, url(f"batch-{page}", batch.pk), "ending")

    is_own = request.actor.user is not None and batch.user_id == request.actor.user_id
    is_running = batch.status in CANCELLABLE
    return [
        (PageLink("Ask for more", url("ask"), "primary"), batch.waits_for == "insufficient_quota" and is_own),
        download("Download answers", "output", "primary"),
        download("Download errors", "errors"),
        download("Download the input", "input"),
        (ending("Cancel batch", "cancel"), is_running and oversight.may_cancel(request.actor, batch)),
        (ending("Delete its files", "files-remove"), bool(own) and not batch.is_open),
    ]
