"""OpenAI's lists, which a client pages through by the ID of the last item that it has."""

from typing import Any

import orjson
from django.db.models import Q, QuerySet

from proxy.errors import invalid
from proxy.http.request import AsgiRequest


def page(rows: QuerySet[Any], request: AsgiRequest, default_limit: int, max_limit: int) -> bytes:
    """Each row has a `created_at` and a `describe`."""
    limit, order, after = (
        (request.query(name) or [default])[-1]
        for name, default in (("limit", str(default_limit)), ("order", "desc"), ("after", ""))
    )
    if not (limit.isdecimal() and 1 <= float(limit) <= max_limit):
        raise invalid("limit", f'"limit" must be a whole number from 1 to {max_limit}.')
    if order not in ("asc", "desc"):
        raise invalid("order", '"order" must be "asc" or "desc".')
    sign, later = ("", "gt") if order == "asc" else ("-", "lt")
    if after:
        rows = rows.filter(_beyond(rows, after, later))
    size = int(float(limit))
    found = list(rows.order_by(f"{sign}created_at", f"{sign}pk")[: size + 1])
    data = [row.describe() for row in found[:size]]
    first_id, last_id = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    has_more = len(found) > size
    return orjson.dumps(
        {"object": "list", "data": data, "first_id": first_id, "last_id": last_id, "has_more": has_more}
    )


def _beyond(rows: QuerySet[Any], after: str, later: str) -> Q:
    if not (last := after.isprintable() and rows.filter(pk=after).first()):
        raise invalid("after", '"after" must be the ID of an item of this list. Start again without it.')
    is_tied = Q(created_at=last.created_at, **{f"pk__{later}": last.pk})
    return Q(**{f"created_at__{later}": last.created_at}) | is_tied
