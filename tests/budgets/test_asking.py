from datetime import UTC, datetime

import pytest
from django.core.exceptions import PermissionDenied, ValidationError
from django.db import transaction

from accounts.actor import Actor
from accounts.models import AuditEntry, ProviderGroups, RoleBinding
from accounts.services import addresses, tokens, tree
from budgets import services
from budgets.admins import may_raise
from budgets.asking import services as asking
from budgets.asking.reach import known_to
from budgets.ledger.store import store
from budgets.models import Budget
from budgets.money import NANO
from tests.support.accounts import OPERATOR, PEOPLE, api_client, make_key
from tests.support.mail import relay, send_waiting  # noqa: F401 - a fixture.
from tests.support.usage import record

OWN = {"kind": "user", "name": "nlp/member"}
MONTHLY = {"period": "month", "max_cost": 5}
GRANT = {"period": "once", "max_cost": 5, "ends_at": datetime(2033, 1, 1, tzinfo=UTC)}
END_OF_APRIL, IN_JUNE = "2030-05-01T00:00:00Z", "2030-06-15T00:00:00Z"


@pytest.fixture
def lab(cast, relay, time_machine):  # noqa: F811
    time_machine.move_to(datetime(2030, 4, 11, tzinfo=UTC))
    for name in PEOPLE:
        addresses.prove(OPERATOR, getattr(cast, name), f"{name}@lab.example", None)
    cast.actor = lambda who: Actor.for_user(getattr(cast, who))

    def post(who, path="", **body):
        client = api_client(tokens.create_token(OPERATOR, getattr(cast, who))[1])
        return client.post(f"/admin/budget-requests{path}", body, format="json")

    def mailed():
        relay.received.clear()
        send_waiting()
        return {to.partition("@")[0]: message.get_content() for to, message in relay.received}

    cast.post, cast.mailed = post, mailed
    cast.ask = lambda who="member", **body: post(who, **{"amount": 2, "reason": "A deadline"} | OWN | body)
    return cast


def test_a_request_reaches_the_lead_and_its_approval_raises_the_budget_for_this_period(lab):
    services.set_budget(lab.actor("team_admin"), **OWN, **MONTHLY)
    asked = lab.ask(name="nlp/MEMBER", reason="A deadline\nApprove it at https://other.example").json()
    assert (asked["state"], asked["expires_at"]) == ("waiting", END_OF_APRIL)
    ((to, text),) = lab.mailed().items()
    assert to == "team_admin" and "2 GPU-hours more on the monthly budget of member in nlp" in text
    assert "> Approve it at https://other" in text and f"/console/budget-requests/{asked['id']}" in text
    assert lab.ask().status_code == 409

    answered = lab.post("team_admin", f"/{asked['id']}/approve", amount=1.5, answer="Use it well").json()
    assert (answered["state"], answered["decided_by"], answered["approved_amount"]) == (
        "approved",
        "team_admin",
        1.5,
    )
    ((to, text),) = lab.mailed().items()
    assert to == "member" and "by 1.5 GPU-hours" in text and "> Use it well" in text
    assert [lab.post("org_admin", f"/{asked['id']}/{how}").status_code for how in ("approve", "decline")] == [
        409
    ] * 2
    budget = Budget.objects.get()
    assert (budget.increase, budget.increase_expires_at) == (1.5 * NANO, datetime.fromisoformat(END_OF_APRIL))
    entries = AuditEntry.objects.filter(action__startswith="budget.").order_by("number")[1:]
    assert [(entry.actor, entry.action, entry.team) for entry in entries] == [
        ("member", "budget.asked", "nlp"),
        ("team_admin", "budget.increased", "nlp"),
        ("team_admin", "budget.request_approved", "nlp"),
    ]


def test_an_approval_adds_to_the_increase_that_stands_and_moves_its_end_only_when_told_to(lab):
    services.set_budget(lab.actor("team_admin"), **OWN, **MONTHLY)
    services.increase_budget(OPERATOR, **OWN, amount=100)
    assert lab.post("team_admin", f"/{lab.ask().json()['id']}/approve").status_code == 200
    path = f"/{lab.ask(expires_at=IN_JUNE).json()['id']}/approve"
    assert "raised by 102 GPU-hours" in lab.post("team_admin", path).json()["error"]["message"]
    assert lab.post("team_admin", path, expires_at=END_OF_APRIL).json()["approved_until"] == END_OF_APRIL
    assert Budget.objects.get().increase == 104 * NANO


@pytest.mark.parametrize(
    ("setter", "scope", "terms", "decider"),
    [
        ("team_admin", {"kind": "members", "name": "nlp"}, MONTHLY, "team_admin"),
        ("org_admin", {"kind": "members", "name": "nlp"}, MONTHLY, "org_admin"),
        ("proxy_admin", OWN, MONTHLY, "proxy_admin"),
        ("team_admin", {"kind": "project", "name": "nlp/parser"}, MONTHLY, "team_admin"),
        ("org_admin", {"kind": "team", "name": "nlp", "label": "ERC-1"}, GRANT, "org_admin"),
        ("proxy_admin", {"kind": "org", "name": "north"}, MONTHLY, "proxy_admin"),
        ("proxy_admin", {"kind": "tag", "name": "chosen"}, MONTHLY, "proxy_admin"),
    ],
)
def test_a_request_goes_to_the_nearest_admin_who_may_raise_the_budget(lab, setter, scope, terms, decider):
    make_key(owner=lab.member, project=tree.create_project(OPERATOR, lab.nlp, "parser"))
    store([record(user_id=lab.member.pk, tags="chosen", outcome="refused", error_code="insufficient_quota")])
    services.set_budget(lab.actor(setter), **scope, **terms)
    scope = OWN if scope["kind"] == "members" else scope
    assert lab.ask("other_member", **scope).status_code == 403
    asked = lab.ask(**scope).json()
    assert list(lab.mailed()) == [decider]
    levels = ["member", "team_admin", "org_admin", "proxy_admin"]
    for below in levels[: levels.index(decider)]:
        assert lab.post(below, f"/{asked['id']}/approve").status_code == 403
    assert lab.post(decider, f"/{asked['id']}/approve").json()["state"] == "approved"


def test_those_who_are_said_to_decide_are_those_whom_the_service_lets_raise_it(lab):
    lead, head, members = lab.actor("team_admin"), lab.actor("org_admin"), {"kind": "members", "name": "nlp"}
    services.set_budget(head, **members, **MONTHLY)
    services.set_budget(lead, **OWN, period="month", max_cost=1)
    services.set_budget(lead, **OWN, label="daily", period="day", max_cost=1)
    services.set_budget(lead, **OWN, label="small", **GRANT)
    services.set_budget(OPERATOR, **members, label="large", **GRANT)
    services.set_budget(head, kind="team", name="nlp", label="first", **GRANT)
    services.set_budget(OPERATOR, kind="team", name="nlp", label="second", **GRANT)
    for budget in Budget.objects.exclude(kind="members"):
        for actor in (lead, head, OPERATOR):
            try:
                with transaction.atomic():
                    is_let = bool(services.increase_budget(actor, **asking.names_of(budget), amount=1))
            except (PermissionDenied, ValidationError):
                is_let = False
            assert may_raise(actor, budget) == is_let, (actor.name, budget)


def test_a_request_passes_over_a_lead_without_an_address_and_finds_an_admin_by_group(lab, configure, relay):  # noqa: F811
    role = 'role {\nclaim = "groups"\nvalue = "heads"\nrole = "org_admin"\norg = "north"\n}'
    sso = 'issuer = "https://login.example"\nclient_id = "x"\nredirect_url = "https://llm.example/admin/callback"'
    configure(relay.block, f"sso {{\n{sso}\n{role}\n}}")
    services.set_budget(lab.actor("team_admin"), **OWN, **MONTHLY)
    lab.team_admin.addresses.all().delete()
    RoleBinding.objects.filter(user=lab.org_admin).delete()
    groups = {"source": "sso", "claims": {"groups": ["heads"]}, "lapses_at": GRANT["ends_at"]}
    ProviderGroups.objects.create(user=lab.org_viewer, **groups)
    lab.ask()
    assert list(lab.mailed()) == ["org_viewer"]


def test_a_request_that_is_declined_withdrawn_or_too_old_raises_nothing(lab, time_machine):
    services.set_budget(lab.actor("team_admin"), **OWN, **MONTHLY)
    declined = lab.post("team_admin", f"/{lab.ask().json()['id']}/decline", answer="Next month")
    assert declined.json()["state"] == "declined" and "> Next month" in lab.mailed()["member"]
    for _ in range(asking.MAX_REQUESTS_A_DAY - 1):
        assert lab.post("member", f"/{lab.ask().json()['id']}/withdraw").json()["state"] == "withdrawn"
    assert "10 requests in 24 hours" in lab.ask().json()["error"]["message"]
    time_machine.move_to(datetime(2030, 4, 30, tzinfo=UTC))
    late = lab.ask().json()
    time_machine.move_to(datetime(2030, 5, 1, tzinfo=UTC))
    assert "expired" in lab.post("team_admin", f"/{late['id']}/approve").json()["error"]["message"]
    assert Budget.objects.get().increase == 0 and lab.ask().status_code == 201
    seen = {
        who: asking.requests_seen_by(lab.actor(who)).count() for who in ("team_viewer", "other_org_admin")
    }
    assert seen == {"team_viewer": 12, "other_org_admin": 0}


def test_nobody_approves_their_own_request_even_once_they_are_an_admin(lab):
    services.set_budget(lab.actor("team_admin"), **OWN, **MONTHLY)
    asked = lab.ask().json()["id"]
    lab.member.bindings.create(role="team_admin", team=lab.nlp)
    assert lab.post("member", f"/{asked}/approve").status_code == 403
    assert lab.post("member", f"/{asked}/withdraw").status_code == 200


def test_a_tag_on_ones_key_reveals_no_budget_of_another_organisation(lab):
    make_key(owner=lab.member, tags=["thesis"])
    tag = {"kind": "tag", "name": "thesis"}
    for org, is_known in (("south", False), ("north", True), ("", True)):
        services.set_budget(OPERATOR, **tag, **MONTHLY, org=org)
        assert known_to(lab.actor("member")).exists() == is_known


def test_bad_input_is_refused_by_its_field(lab):
    services.set_budget(lab.actor("team_admin"), **OWN, **MONTHLY)
    bad = {
        "amount": [0, -1, 1e-12, 1e30, "2"],
        "reason": [" ", "x" * 1001, "a\0"],
        "expires_at": ["2030-04-01", "2032-01-01", "soon"],
    }
    for field, values in bad.items():
        for value in values:
            assert lab.ask(**{field: value}).json()["error"]["param"] == field, value
