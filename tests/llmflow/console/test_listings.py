import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from accounts.services import people, roles, tokens, tree
from budgets import services
from budgets.ledger.store import store
from llmflow.console.ui.pages import PER_PAGE
from tests.llmflow.console.test_permissions import LISTINGS, ROWS, fill
from tests.support.accounts import OPERATOR, make_key
from tests.support.usage import record


def grow(world, numbers):
    for number in numbers:
        name = f"more-{number}"
        org, team = tree.create_org(OPERATOR, name), tree.create_team(OPERATOR, world.north, name)
        person, project = people.create_user(OPERATOR, name), tree.create_project(OPERATOR, world.nlp, name)
        for user, scope in (
            (person, world.nlp),
            (person, world.north),
            (world.colleague, team),
            (person, org),
        ):
            roles.grant_role(OPERATOR, user, "viewer", scope)
        key, _ = make_key(owner=world.member, project=project, name=name)
        make_key(owner=world.colleague, project=world.project)
        tokens.create_token(OPERATOR, world.colleague)
        for kind, scope in (("team", name), ("key", key.id), ("user", f"nlp/{name}")):
            services.set_budget(OPERATOR, kind=kind, name=scope, period="week", max_cost=1)
        store([record(team=name, key=key.id, user_id=world.member.pk, model=name, cost=10**9)])


@pytest.mark.parametrize("who", ["proxy_admin", "org_admin"])
def test_no_page_makes_more_queries_as_the_accounts_grow(world, who):
    def queries():
        counts = {}
        for path in {fill(row.path, world) for row in ROWS} | {"usage?group=user&then=key", "usage?then=day"}:
            with CaptureQueriesContext(connection) as made:
                assert visitor.get(path).status_code < 500
            counts[path] = len(made)
        return counts

    visitor = world.visit(who)
    grow(world, range(1))
    few = queries()
    grow(world, range(1, 4))
    assert queries() == few
    # Erasure's preview searches every table.
    assert [path for path, count in few.items() if count > 25 and not path.endswith("/erase")] == []


def test_paging_keeps_the_search(world):
    for number in range(PER_PAGE + 1):
        make_key(name=f"batch {number}")
    admin = world.visit("team_admin")
    assert 'href="?q=nlp+BATCH&amp;page=2"' in admin.get("keys", q="nlp BATCH").text
    assert [key.name for key in admin.get("keys", q="nlp BATCH", page=2).context["listing"]] == ["batch 0"]


@pytest.mark.parametrize(
    "query",
    [
        {"page": "-1", "q": "%_\\'"},
        {"page": "9" * 30, "q": "\0", "team": "\0", "id": "\0"},
        {"state": "x", "kind": "x", "outcome": "x", "about": "x", "group": "x", "hours": "x"},
        {"first": "0001-01-01", "last": "9999-12-31"},
        {"first": "1970-01-01", "last": "8999-12-31"},
        {"first": "", "last": "yesterday"},
    ],
)
def test_a_mangled_query_breaks_no_page(world, query):
    operator = world.visit()
    assert [path for path in LISTINGS if operator.get(path, **query).status_code >= 500] == []


def test_a_requests_page_shows_the_very_counts_that_were_charged_for(world):
    store([charged := record(prompt_tokens=11_430, completion_tokens=7, cached_tokens=0, estimated=True)])
    assert "11,430 in (0 cached), 7 out" in world.visit().get(f"requests/{charged.id}").text
