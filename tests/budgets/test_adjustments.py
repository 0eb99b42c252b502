from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from accounts.actor import Actor
from accounts.models import AuditEntry, User
from budgets import services as budgets
from budgets.adjustments import repricing, services
from budgets.adjustments.summaries import first_rows, summaries_of
from budgets.defaults import cover_newcomers
from budgets.ledger.store import store
from budgets.models import Adjustment, UsageRecord
from budgets.money import gpu_hours
from budgets.reports.ranges import Days
from budgets.reports.scope_spend import budgets_with_spend
from tests.support.accounts import OPERATOR
from tests.support.billing import billed, billing, exported
from tests.support.configuration import model, pool

CHAT = model("http://gpu.example")
TENFOLD = CHAT.replace("output_per_mtok = 10", "output_per_mtok = 100")
# One GPU-hour at the right price.
TOKENS = (0, 100_000, 0)
REPRICE = {"kind": "gateway", "from": "2026-10-09", "to": "2026-10-10", "reason": "A typo"}
CREDIT = {"kind": "team", "name": "nlp", "reason": "An outage"}


@pytest.fixture
def api(master, cast, configure, time_machine):
    """On 9 October, nlp and chem each made a call at ten times its price. nlp made a right one on the 8th."""
    time_machine.move_to(datetime(2026, 10, 20, 12, tzinfo=UTC))
    configure(pool(), TENFOLD, billing())
    store([billed("2026-10-09T10:00", TOKENS, user_id=cast.member.pk, tags="pilot")])
    store([billed("2026-10-09T10:00", TOKENS, org="south", team="chem", tags="pilot-2")])
    configure(pool(), CHAT, billing())
    store([billed("2026-10-08T10:00", TOKENS)])
    budgets.set_budget(OPERATOR, kind="team", name="nlp", period="month", max_cost=5)
    return master


def reprice(api, **changes):
    return api.post("/admin/adjustments/reprice", REPRICE | changes, format="json")


def adjust(api, **changes):
    return api.post("/admin/adjustments", CREDIT | changes, format="json")


def grant(label, kind="team", name="nlp", ends=2028):
    dates = {"starts_at": datetime(2026, 10, 1, tzinfo=UTC), "ends_at": datetime(ends, 1, 1, tzinfo=UTC)}
    budgets.set_budget(OPERATOR, kind=kind, name=name, period="once", label=label, max_cost=9, **dates)


def figures(month="2026-10", following="2026-11"):
    """nlp's GPU-hours and money, once every kind of report and its statement are seen to agree."""
    found, period = set(), ("--from", f"{month}-01", "--to", f"{following}-01")
    in_time = ("--from", f"{month}-01T00:00:00+02:00", "--to", f"{following}-01T00:00:00+02:00")
    asked = [
        (*ends, "--group-by", groups) for ends in (period, in_time) for groups in ("team", "day,key,team")
    ]
    for arguments in [("--statement", month), *asked]:
        rows = [row for row in exported(*arguments) if row["team"] == "nlp"]
        found.add(tuple(sum(Decimal(row[column]) for row in rows) for column in ("gpu_hours", "amount")))
    (only,) = found
    return only


def spent(**which):
    return gpu_hours(budgets_with_spend(OPERATOR).get(**which or {"label": ""}).spent)


def test_a_wrong_token_price_is_previewed_then_corrected_once_everywhere(api):
    records = list(UsageRecord.objects.values())
    previewed = reprice(api, preview=True)
    assert (previewed.status_code, previewed.json()["total"]) == (
        200,
        {"gpu_hours": -18, "amounts": {"EUR": -45}},
    )
    assert (figures(), spent()) == ((11, Decimal("27.50")), 11)
    assert reprice(api).json()["lines"] == previewed.json()["lines"]
    assert (figures(), spent()) == ((2, 5), 2)
    for again in (
        {},
        {"kind": "team", "name": "nlp", "from": "2026-10-01"},
        {"kind": "tag", "name": "pilot"},
    ):
        reply = reprice(api, **again)
        assert (reply.status_code, reply.json()["lines"]) == (200, [])
    lines = exported("--statement", "2026-10", "--org", "north")
    assert [(line["kind"], line["amount"], line["reason"]) for line in lines] == [
        ("usage", "27.50", ""),
        ("adjustment", "-22.50", "A typo"),
    ]
    (row,) = exported("--from", "2026-10-09", "--to", "2026-10-10", "--org", "north")
    assert (Decimal(row["adjusted_gpu_hours"]), row["adjusted_amount"]) == (-9, "-22.50")
    assert list(UsageRecord.objects.values()) == records


def test_repricings_of_money_and_of_tokens_build_on_each_other_in_any_order(api):
    steps = [
        ({"per_gpu_hour": 0.25}, (11, 5)),
        ({"per_gpu_hour": 0.25}, (11, 5)),
        ({"model": "chat", "output_per_mtok": 20}, (3, 3)),
        ({"model": "chat", "output_per_mtok": 0}, (1, Decimal("2.50"))),
        ({}, (2, 5)),
    ]
    for prices, expected in steps:
        assert reprice(api, **prices).status_code in (200, 201)
        assert (figures(), spent()) == (expected, expected[0]), prices


@pytest.mark.parametrize("scope", ["org:north", "user:nlp/member", "tag:pilot"])
def test_only_the_named_scope_is_repriced(api, scope):
    kind, name = scope.split(":")
    made = reprice(api, kind=kind, name=name).json()
    assert (made["name"], [line["team"] for line in made["lines"]]) == (name, ["nlp"])


def test_repricing_never_takes_back_a_discount_on_batches(api, configure):
    configure(pool(), CHAT.replace("cost {", "cost {\nbatch_factor = 0.5"), billing())
    assert "batch_factor" in reprice(api).json()["error"]["message"]
    assert reprice(api, per_gpu_hour=0.25).status_code == 201


def test_rounding_each_request_is_not_taken_for_a_wrong_price(api, configure):
    configure(pool(), CHAT.replace("= 10", "= 0.0014"), billing())
    store(billed("2026-10-12T10:00", (0, 1, 0)) for _ in range(50))
    assert reprice(api, **{"from": "2026-10-12", "to": "2026-10-13"}).json()["lines"] == []


def test_two_admins_who_reprice_at_once_correct_once(api, monkeypatch):
    terms = services.Repricing(kind="gateway", reason="A typo", days=Days.month_of(date(2026, 10, 1)))
    lock = services.locked_as

    def overtaken(actor):
        monkeypatch.setattr(services, "locked_as", lock)
        services.adjust(OPERATOR, terms)
        return lock(actor)

    monkeypatch.setattr(services, "locked_as", overtaken)
    assert (services.adjust(OPERATOR, terms).lines, spent()) == ([], 2)


@pytest.mark.parametrize(("restate", "october", "november"), [(False, 11, -9), (True, 2, 0)])
def test_an_ended_months_statement_changes_only_if_asked(api, time_machine, restate, october, november):
    time_machine.move_to(datetime(2026, 11, 3, tzinfo=UTC))
    assert reprice(api, restate=restate).status_code == 201
    assert (figures()[0], figures("2026-11", "2026-12")[0], spent()) == (october, november, 0)
    assert reprice(api, restate=not restate).json()["lines"] == []


def test_an_amount_counts_in_its_budgets_and_its_grant_and_survives_a_repricing(api):
    grant("ERC-1")
    assert adjust(api, amount=-1.25, id="ticket-7").json()["lines"][0]["grant"] == "ERC-1"
    assert adjust(api, amount=-1.25, id="ticket-7").status_code == 409
    adjust(api, kind="user", name="nlp/member", gpu_hours=2)
    reprice(api)
    assert (figures(), spent(), spent(label="ERC-1")) == ((3.5, 8.75), 3.5, 1.5)
    grant("ERC-2")
    assert "ERC-1, ERC-2" in adjust(api, gpu_hours=1).json()["error"]["message"]


def test_a_repricing_refills_each_grant_by_what_that_grant_was_overcharged(api, cast, configure):
    """The wrong price used up the organisation's first grant, so calls went on to its second."""
    configure(pool(), TENFOLD, billing())
    for team, grants in [
        ("nlp", {"team:nlp": "ANR", "org:north": "EU-1"}),
        ("nlp", {"team:nlp": "ANR", "org:north": "EU-2"}),
        ("vision", {"org:north": "EU-2"}),
    ]:
        codes = {"grants": grants, "grant": next(iter(grants.values()))}
        store([billed("2026-10-12T10:00", TOKENS, team=team, user_id=cast.member.pk, **codes)])
    configure(pool(), CHAT, billing())
    grant("EU-1", "org", "north")
    grant("EU-2", "org", "north")
    # A share of the team's grant, given after these calls.
    grant("ANR", "user", "nlp/member")
    assert reprice(api, **{"from": "2026-10-12", "to": "2026-10-13"}).status_code == 201
    # One that is set again has its spend back, as corrected.
    grant("ANR")
    assert [spent(label="EU-1"), spent(label="EU-2")] == [1, 2]
    assert [spent(label="ANR", kind="team"), spent(label="ANR", kind="user")] == [2, 0]


def test_an_amount_counts_in_the_grants_above_also_on_a_day_without_calls(api):
    grant("ANR")
    grant("EU-2", "org", "north")
    grant("EU-1", "org", "north", ends=2027)
    assert adjust(api, gpu_hours=2).status_code == 201
    # No grant had begun on this day.
    assert adjust(api, gpu_hours=-1, day="2026-09-30").json()["lines"][0]["grant"] == ""
    assert [spent(label=label) for label in ("ANR", "EU-1", "EU-2")] == [2, 2, 0]


def test_a_front_ends_user_without_an_account_takes_no_adjustment(api):
    budgets.set_budget(OPERATOR, kind="members", name="nlp", period="month", max_cost=5)
    cover_newcomers(["user:nlp/unknown-a"])
    whose = {"kind": "user", "name": "nlp/unknown-a"}
    for reply in (adjust(api, **whose, gpu_hours=1), reprice(api, **whose)):
        assert (reply.status_code, "no account" in reply.text) == (400, True)


def test_each_reader_sees_only_their_part_of_an_adjustment_and_of_its_audit(api, cast):
    reprice(api)
    for who, teams in {"member": ["nlp"], "other_org_admin": ["chem"], "other_member": []}.items():
        actor = Actor.for_user(getattr(cast, who))
        summaries = summaries_of(actor, list(first_rows(actor)))
        assert [line.team for summary in summaries for line in summary.lines] == teams
    entries = AuditEntry.objects.filter(action="adjustment.made")
    assert {entry.org: entry.after["amount"] for entry in entries} == dict.fromkeys(
        ("north", "south"), "-22.50 EUR"
    )
    assert [made["total"]["gpu_hours"] for made in api.get("/admin/adjustments").json()["data"]] == [-18]


def test_an_adjustment_keeps_no_name_of_its_maker(api, cast):
    services.adjust(Actor.for_user(cast.proxy_admin), services.Amount(**CREDIT, gpu_hours=Decimal(1)))
    User.objects.filter(pk=cast.proxy_admin.pk).update(name="renamed")
    assert api.get("/admin/adjustments").json()["data"][0]["created_by"] == "renamed"
    assert "proxy_admin" not in str(Adjustment.objects.values().get())


def test_bad_terms_are_refused_with_their_cause_and_store_nothing(api, monkeypatch):
    monkeypatch.setattr(repricing, "MAX_ROWS", 1)
    for send, changes, words in [
        (adjust, {}, "either GPU-hours or"),
        (adjust, {"gpu_hours": 0}, "cannot be 0"),
        (adjust, {"gpu_hours": 1e30}, "over 100,000,000"),
        (adjust, {"amount": 1.234}, "more decimal places"),
        (adjust, {"amount": 1, "kind": "tag"}, "org, team"),
        (adjust, {"amount": 1, "name": "nobody"}, "no such team"),
        (adjust, {"amount": 1, "grant": "ERC-9"}, "funding code"),
        (adjust, {"amount": 1, "day": "2026-10-21"}, "not come yet"),
        (reprice, {"name": "nlp"}, "Leave the name out"),
        (reprice, {"to": "2026-10-09"}, "1 to 366 days"),
        (reprice, {"model": "absent"}, "no such model"),
        (reprice, {"input_per_mtok": 1}, "Name the model"),
        (reprice, {"per_gpu_hour": -1}, "from 0 to"),
        (reprice, {}, "too much to reprice"),
    ]:
        reply = send(api, **changes)
        assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True), changes
    assert not Adjustment.objects.exists()
