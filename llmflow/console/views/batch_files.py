"""Uploading a file to run as a batch, and downloading and deleting a batch's files."""

from functools import partial

import orjson
from django import forms
from django.db.models import F
from django.http import Http404, HttpResponse
from django.template.defaultfilters import filesizeformat
from django.views.decorators.http import require_GET

from accounts import rights
from accounts.actor import Actor
from accounts.callers import Caller, caller_of
from accounts.models import Key
from llmflow.console import lookups, transfers
from llmflow.console.ui.batch_owners import files_of, owner_in
from llmflow.console.ui.dialogs import ask, done
from llmflow.console.ui.forms import Form
from llmflow.console.ui.links import PageLink, name_of, url
from llmflow.console.ui.page_headers import PageHeader
from llmflow.console.ui.pages import PageRequest, page, show
from llmflow.core import config
from llmflow.core.addresses import is_within
from llmflow.core.db.queries import run_query
from llmflow.core.http import error_response
from proxy.batches import batches, files, validation
from proxy.batches.models import Batch, File, Owner
from proxy.errors import ApiError, network_not_allowed
from proxy.http import files as http_files
from proxy.http import upload_form
from proxy.http.request import AsgiRequest
from proxy.http.sink import HttpSink
from proxy.limits import memory

OFFERED_KEYS = 100
LINE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {"model": …}}'


class UploadForm(Form):
    file = forms.FileField(help_text=f"One request on each line, all for one model and endpoint: {LINE}")
    key = forms.ChoiceField(label="Run as", help_text="This key's models, limits and budgets apply.")


@page
@require_GET
def new_batch(request: PageRequest) -> HttpResponse:
    settings, actor = config.current().batches, request.actor
    rights.require(settings.enabled, "run batches, since the operator has turned them off")
    keys = rights.chargeable_keys(actor).order_by(F("owner").asc(nulls_last=True), "-created_at")[
        :OFFERED_KEYS
    ]
    form = UploadForm()
    form.choose_from("key", [(key.id, f"{name_of(key)} ({key.team})") for key in keys])
    note = (
        f"Up to {settings.max_lines:,} lines and {filesizeformat(settings.max_file_bytes)}, stored encrypted."
    )
    header = PageHeader("New batch", note, breadcrumbs=[PageLink("Batches", url("batches"))])
    may_create_key = rights.teams_for_new_keys(actor).exists()
    return show(request, "new-batch", header, form=form, has_keys=bool(keys), may_create_key=may_create_key)


@page
def upload(request: PageRequest) -> HttpResponse:
    """A POST takes the form of /v1/files. A GET only says whether one of so many `bytes` would be refused."""
    size = int(text) if (text := request.GET.get("bytes", "")[:20]).isdecimal() else 0
    try:
        key, caller = _chosen_key(request.actor, request.GET.get("key", ""))
        _check_network(request, caller)
        if size > (limit := config.current().batches.max_file_bytes):
            raise upload_form.too_large(limit)
        files.require_room(key.team_id, size, 1)
    except ApiError as error:
        return error_response(error.status, error.message, code=error.code)
    if request.method != "POST":
        return HttpResponse()
    return transfers.hand_over(partial(_store_and_run, request.actor, caller, owner_in(request, key.team_id)))


def _chosen_key(actor: Actor | None, key_id: str) -> tuple[Key, Caller]:
    key = actor and rights.chargeable_keys(actor).filter(pk=key_id.replace("\0", "")).first()
    if not (key and (caller := caller_of(key))):
        raise ApiError(404, "not_found", "You have no live key with this ID. Reload the page.")
    return key, caller


def _check_network(request: PageRequest, caller: Caller) -> None:
    """The console is no way round the networks from which the key may call."""
    address = request.client_address
    if not (is_within(address, config.current().routes.inference.allow) and caller.may_call_from(address)):
        raise network_not_allowed()


async def _store_and_run(
    actor: Actor, caller: Caller, owner: Owner, request: AsgiRequest, sink: HttpSink
) -> None:
    def create(endpoint: str) -> Batch:
        # The session or the key may have ended during the upload.
        _, current = _chosen_key(actor.read_again() if actor.read_again else actor, caller.key_id)
        return batches.create(current, file, endpoint)

    request.belongs_to(caller)
    file = await http_files.receive_upload(request, owner)
    try:
        batch = await run_query(create, await validation.endpoint_of(file))
    except ApiError:
        # The console shows files only with their batch, so nobody could delete this one.
        await run_query(files.delete, file)
        raise
    await sink.respond(200, orjson.dumps({"url": url("batch", batch.pk)}))


@page
@require_GET
def download(request: PageRequest, name: str, part: str) -> HttpResponse:
    batch = lookups.batch(request.actor, name)
    if not (file := files_of(request, batch).get(part)):
        raise Http404("You have no such file. Only a batch's owner can read its files, until they expire.")
    holder = (batch.team.org.name, batch.team.name, f"user-{request.actor.user_id}", batch.key_id or "")
    return transfers.hand_over(partial(_send, file, holder))


async def _send(file: File, holder: memory.Holder, request: AsgiRequest, sink: HttpSink) -> None:
    request.holder = holder
    await http_files.send_content(request, sink, file)


@page
def delete_files(request: PageRequest, batch: Batch) -> HttpResponse:
    if batch.is_open or not (own := files_of(request, batch)):
        raise Http404("You have no files of this batch to delete, or it has not ended.")
    if request.method == "POST":
        for file in own.values():
            files.delete(file)
        return done(request, "The files are deleted.", url("batch", batch.pk))
    effects = [f"{file.filename if file.has_key else file.pk} is deleted." for file in own.values()]
    effects.append("This cannot be undone.")
    under = PageLink(batch.pk, url("batch", batch.pk))
    return ask(request, Form(), "Delete this batch's files?", under, "Delete files", effects=effects)
