"""What may be set as a grant, a default or a tag's budget, and by whom."""

from types import SimpleNamespace

import pytest
from django.utils import timezone

from accounts.models import User
from accounts.services import tokens
from budgets import defaults
from budgets.models import Budget, ScopeSpend
from llmflow.core.config.problems import ConfigError
from tests.support.accounts import OPERATOR, api_client
from tests.support.configuration import model, pool

MONTHLY = {"period": "month", "max_cost": 10}
GRANT = {"period": "once", "label": "ANR", "max_cost": 10, "starts_at": "2030-01-01", "ends_at": "2090-01-01"}
MEMBER, MEMBERS = {"kind": "user", "name": "nlp/member"}, {"kind": "members", "name": "nlp"}
TAG = {"kind": "tag", "name": "thesis", **MONTHLY}


@pytest.fixture
def api(cast, master):
    people = {"org": cast.org_admin, "lead": cast.team_admin, "other_lead": cast.other_team_admin}
    clients = {who: api_client(tokens.create_token(OPERATOR, user)[1]) for who, user in people.items()}
    return SimpleNamespace(master=master, **clients)


def put(client, terms):
    return client.put("/admin/budgets", terms)


def new_key(client, team):
    return client.post("/admin/keys", {"team": team, "tags": ["thesis"]})


def test_bad_terms_are_refused_by_their_field_and_change_nothing(api):
    put(api.master, MEMBER | GRANT)
    for change, field in [
        ({"label": ""}, "label"),
        ({"label": "anr"}, "label"),
        ({"label": "a\nb"}, "label"),
        ({"ends_at": None}, "ends_at"),
        ({"ends_at": "2030-01-01"}, "ends_at"),
        ({"period": "month"}, "ends_at"),
        ({"org": "north"}, "org"),
    ]:
        reply = put(api.master, MEMBER | GRANT | change)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
    assert [str(budget) for budget in Budget.objects.all()] == ["user nlp/member (ANR)"]


@pytest.mark.parametrize("holder", [MEMBER, MEMBERS])
def test_a_lead_can_lift_no_grant_or_default_from_above(api, holder):
    for terms in (GRANT, MONTHLY):
        assert put(api.org, holder | terms).status_code == 200
    lifting = [
        MEMBER | MONTHLY | {"max_cost": 11},
        MEMBER | GRANT | {"ends_at": "2091-01-01"},
        MEMBER | GRANT | {"starts_at": "2029-01-01"},
        MEMBER | GRANT | {"label": "another"},
        MEMBERS | GRANT | {"label": "another"},
    ]
    assert [put(api.lead, terms).status_code for terms in lifting] == [403] * 5
    assert api.lead.post("/admin/budgets/increase", MEMBER | {"amount": 1}).status_code == 403
    tightening = [MEMBER | GRANT | {"ends_at": "2089-01-01"}, MEMBER | MONTHLY | {"label": "more"}]
    assert [put(api.lead, terms).status_code for terms in tightening] == [200, 200]


@pytest.mark.parametrize(("first", "second"), [(MEMBER, MEMBERS), (MEMBERS, MEMBER | {"name": "nlp/late"})])
def test_no_person_gets_two_grants_with_one_code_by_way_of_a_default(api, configure, cast, first, second):
    """A call would be charged to both."""
    configure(pool(), model("http://gpu.example"))
    put(api.master, first | GRANT)
    User.objects.create(name="late").bindings.create(role="member", team=cast.nlp)
    for clash in ({"model": "chat"}, {"label": "anr"}):
        assert put(api.master, second | GRANT | clash).json()["error"]["param"] == "label"
    assert put(api.master, second | GRANT).status_code == 200


def test_a_person_returns_to_the_default_when_their_own_budget_goes(api):
    put(api.lead, MEMBERS | MONTHLY)
    assert put(api.lead, MEMBER | MONTHLY | {"max_cost": 50}).json()["is_default"] is False
    removals = [api.lead.delete("/admin/budgets?kind=user&name=nlp/member").status_code for _ in range(2)]
    raised = api.lead.post("/admin/budgets/increase", MEMBER | {"amount": 5}).json()
    assert (removals, raised["effective_limit"], raised["is_default"]) == ([204, 400], 15, True)


def test_only_so_many_people_without_an_account_keep_a_copy_and_unused_ones_make_room(api, monkeypatch):
    monkeypatch.setattr(defaults, "MAX_COPIES_WITHOUT_ACCOUNT", 2)
    put(api.lead, MEMBERS | MONTHLY)
    for name in "xabac":
        defaults.cover_newcomers([scope := f"user:nlp/unknown-{name}"])
        if name != "x":
            ScopeSpend.objects.get_or_create(scope=scope, day=timezone.now().date(), cost=1)
    copies = Budget.objects.filter(kind="user", user=None)
    assert sorted(budget.name for budget in copies) == ["nlp/unknown-a", "nlp/unknown-b"]
    own = put(api.lead, {"kind": "user", "name": "nlp/unknown-a"} | MONTHLY | {"max_cost": 20})
    assert own.json()["effective_limit"] == 20


def test_a_shared_tag_is_for_a_gateway_admin_to_give_and_an_owned_one_for_its_organisation(api):
    assert put(api.master, TAG).json()["org"] is None
    key = new_key(api.master, "nlp").json()
    assert [new_key(api.lead, "nlp").status_code, new_key(api.org, "nlp").status_code] == [403, 403]
    assert api.lead.patch(f"/admin/keys/{key['id']}", {"tags": ["thesis", "free"]}).status_code == 200
    put(api.master, TAG | {"org": "north"})
    assert put(api.master, TAG | {"label": "daily"}).json()["org"] == "north"
    assert [new_key(api.lead, "nlp").status_code, new_key(api.other_lead, "chem").status_code] == [201, 403]
    plain = api.other_lead.post("/admin/keys", {"team": "chem"}).json()
    assert api.other_lead.patch(f"/admin/keys/{plain['id']}", {"tags": ["thesis"]}).status_code == 403


def test_a_tag_that_was_taken_before_it_had_a_budget_is_not_shared_unasked(api):
    new_key(api.lead, "nlp")
    assert put(api.master, TAG).json()["org"] == "north"
    api.master.delete("/admin/budgets?kind=tag&name=thesis")
    new_key(api.other_lead, "chem")
    assert "Keys of north and south have this tag" in put(api.master, TAG).text
    assert put(api.master, TAG | {"org": ""}).json()["org"] is None


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ('time_zone = "Europe/Pariss"', "Europe/Paris"),
        ('currency = "EUR"', "needs per_gpu_hour"),
        ("per_gpu_hour = 2", "needs currency"),
        ('currency = "euro"\nper_gpu_hour = 2', "three capital letters"),
        ('currency = "EUR"\nper_gpu_hour = 0.0000001', "6 decimal places"),
    ],
)
def test_a_wrong_billing_block_is_refused(configure, settings, problem):
    with pytest.raises(ConfigError, match=problem):
        configure(f"billing {{\n{settings}\n}}")
