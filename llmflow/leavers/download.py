"""All that is held about a person, as one JSON document that is written while it is read."""

from collections.abc import Iterator

import orjson
from django.http import HttpRequest, StreamingHttpResponse
from django.utils import timezone
from django.utils.http import content_disposition_header

from accounts import audit, rights
from accounts.actor import Actor
from accounts.models import User
from accounts.services.base import locked_as
from budgets.reports.download import streamed
from llmflow.leavers.columns import TABLES
from llmflow.leavers.traces import Traces, traces_of


def check_may_download(actor: Actor, user: User) -> None:
    rights.require(rights.may_download_person(actor, user), "download what is held about someone else")


def download(request: HttpRequest, actor: Actor, user: User) -> StreamingHttpResponse:
    check_may_download(actor, user)
    if actor.user != user:
        with locked_as(actor, user) as actor:
            check_may_download(actor, user)
            audit.record(actor, "user.data_downloaded", user)
    response = streamed(request, _lines(traces_of(user)), "json")
    response["Content-Disposition"] = content_disposition_header(True, f"person-{user.pk}.json") or ""
    response["Cache-Control"] = "no-store"
    return response


def _lines(traces: Traces) -> Iterator[str]:
    """A list for each table that has rows about them."""
    yield f'{{"person":{_json(traces.user.name)},"at":{_json(timezone.now())},"cost_unit":"nano-GPU-hours"'
    for table in TABLES:
        rows = table.rows_about(traces)
        if first := next(rows, None):
            yield f",\n{_json(str(table.model._meta.verbose_name).replace(' ', '_'))}:[\n{_json(first)}"
            yield from (f",\n{_json(row)}" for row in rows)
            yield "\n]"
    yield "}\n"


def _json(value: object) -> str:
    return orjson.dumps(value, default=str).decode()
