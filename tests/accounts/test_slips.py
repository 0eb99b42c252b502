"""A parameter or a field that a route does not know is refused, on every route of the admin API."""

import re

import pytest
from django.urls import get_resolver

from accounts.api.base import AdminView
from accounts.identity.api import BrowserView
from accounts.models import AuditEntry, Team
from accounts.services import tokens, tree
from tests.support.accounts import OPERATOR, make_key


def routes(patterns=None, prefix="/"):
    for entry in patterns or get_resolver().url_patterns:
        path = prefix + str(entry.pattern)
        if hasattr(entry, "url_patterns"):
            yield from routes(entry.url_patterns, path)
        elif path.startswith("/admin/") and path not in ("/admin/login", "/admin/callback"):
            view = entry.callback.cls
            assert issubclass(view, AdminView), path
            methods = [name for name in ("get", "post", "put", "patch", "delete") if hasattr(view, name)]
            yield from ((method, path) for method in methods if not issubclass(view, BrowserView))


@pytest.mark.parametrize("slip", ["parameter", "field"])
def test_every_route_refuses_what_it_does_not_know_and_changes_nothing(cast, master, slip, idle_gateway):
    tree.create_project(OPERATOR, cast.nlp, "nlp")
    names = {"key_id": make_key()[0].id, "token_id": tokens.create_token(OPERATOR, cast.member)[0].id}
    names |= {"org": "north", "notice_id": "1"}
    entries, accepted = AuditEntry.objects.count(), []
    for method, route in routes():
        name = {"users": "member", "orgs": "north"}.get(route.split("/")[2], "nlp")
        name = "member" if "/people/" in route else name
        path = re.sub(r"<(?:\w+:)?(\w+)>", lambda part, name=name: names.get(part[1], name), route)
        query, body = ("?colour=red", "") if slip == "parameter" else ("", '{"colour": "red"}')
        reply = master.generic(method.upper(), path + query, body, "application/json")
        # No batch, request or invitation has been made, so there is none to find.
        is_missing = reply.status_code in (403, 404) and re.search("(batches|requests|invitations)/<", route)
        if not is_missing and (reply.status_code != 400 or reply.json()["error"]["param"] != "colour"):
            accepted.append((method, route, reply.status_code))
    assert not accepted
    assert AuditEntry.objects.count() == entries and not Team.objects.get(name="nlp").disabled


@pytest.mark.parametrize("query", ["team=nlp&limit=1", "team=chem&team=nlp"])
def test_a_deletion_takes_no_paging_and_no_parameter_twice(cast, master, query):
    assert master.delete(f"/admin/users/member/roles?role=member&{query}").status_code == 400
    assert cast.member.bindings.exists()
