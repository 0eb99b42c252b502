import json
import random
from collections import Counter
from datetime import datetime
from decimal import Decimal

import pytest
from django.core.management import CommandError

from accounts.services import tokens
from budgets.ledger.store import store
from budgets.money import NANO
from budgets.periods import DAY
from llmflow.core.db.queries import run_query
from proxy.scheduling.history import ShareHistory
from tests.support.accounts import OPERATOR, api_client
from tests.support.billing import billed, billing, exported
from tests.support.configuration import model, pool
from tests.support.usage import at

# For each zone, UTC times on both sides of a local midnight, and the local day of each.
EDGES = {
    "Europe/Paris": {
        "02-28T22:59:59": "02-28",
        "02-28T23:00:00": "03-01",
        # The 29th of March has 23 hours, so March begins in one offset and ends in another.
        "03-28T23:00:00": "03-29",
        "03-29T21:59:59": "03-29",
        "03-29T22:00:00": "03-30",
        "03-31T21:59:59": "03-31",
        "03-31T22:00:00": "04-01",
        "09-30T22:00:00": "10-01",
        # The 25th of October has 25 hours.
        "10-24T22:00:00": "10-25",
        "10-25T22:59:59": "10-25",
        "10-25T23:00:00": "10-26",
        "10-31T22:59:59": "10-31",
        "10-31T23:00:00": "11-01",
    },
    "Asia/Kolkata": {
        "03-29T18:29:59": "03-29",
        "03-29T18:30:00": "03-30",
        "03-31T18:29:59": "03-31",
        "03-31T18:30:00": "04-01",
        "10-25T18:29:59": "10-25",
        "10-31T18:29:59": "10-31",
        "10-31T18:30:00": "11-01",
    },
}
YEAR = ("--from", "2026-01-01", "--to", "2027-01-01")


def statements(*months):
    return [row for month in months for row in exported("--statement", f"2026-{month:02}")]


def total(rows, column="amount", by=None):
    sums = Counter()
    for row in rows:
        sums[by and row[by]] += Decimal(row[column] or 0)
    return dict(sums) if by else sums[None]


@pytest.mark.parametrize("zone", EDGES)
async def test_a_call_and_its_slots_count_in_the_local_day_and_month(
    start_gateway, engine, time_machine, zone
):
    gateway = await start_gateway(pool(), model(engine.url), billing(1000, zone))
    for moment in EDGES[zone]:
        time_machine.move_to(datetime.fromisoformat(f"2026-{moment}+00:00"), tick=False)
        assert (await gateway.chat()).status == 200
        await ShareHistory(lambda: [("main", "south", [3600] * 6)]).flush()
    await gateway.records()
    days = [f"2026-{day}" for day in EDGES[zone].values()]
    by_day = await run_query(exported, *YEAR, "--group-by", "day")
    assert total(by_day, "requests", "day") == Counter(days)
    rows = await run_query(statements, 2, 3, 4, 9, 10, 11)
    months = Counter(day[:7] for day in days)
    assert total((row for row in rows if row["kind"] == "usage"), "requests", "month") == months
    assert total((row for row in rows if row["org"] == "south"), "received_slot_hours", "month") == months


def test_twelve_statements_add_up_to_the_years_export_however_it_is_grouped(cast, configure):
    dice, start, exact = random.Random(22), at("2025-12-30T00:00"), Decimal(0)
    whose = [("north", "nlp"), ("north", "vision"), ("south", "chem")]
    for third, (price, zone) in enumerate([("2.37", "Europe/Paris"), ("0.999", "Asia/Kolkata"), (31, "UTC")]):
        configure(billing(price, zone))
        records = [
            billed(
                finished_at=start + (third + dice.random()) * 123 * DAY,
                **dict(zip(("org", "team"), dice.choice(whose), strict=True)),
                key=f"key-{dice.randrange(9)}",
                grant=dice.choice(["", "ERC-1"]),
                cost=dice.randrange(NANO // 50),
            )
            for _ in range(150)
        ]
        exact += sum(Decimal(price) * each.cost / NANO for each in records if each.day.startswith("2026"))
        store(records)
    lines = statements(*range(1, 13))
    # Rounding has drifted by more than a cent, so rounding the year's sum by itself would not agree.
    assert Decimal("0.01") < abs(total(lines) - exact) < Decimal("0.005") * len(lines)
    for groups in ("org", "org,team", "org,key", "org,day,grant", "org,month,user"):
        year = exported(*YEAR, "--group-by", groups)
        for column in ("amount", "gpu_hours"):
            assert total(year, column, "org") == total(lines, column, "org"), groups
    assert total(exported(*YEAR, "--group-by", "grant"), by="grant") == total(lines, by="grant")


def test_another_zone_price_or_currency_alters_no_past_month(cast, configure):
    configure(billing())
    store(billed(f"2026-{moment}", cost=NANO) for moment in EDGES["Europe/Paris"])

    def past():
        return statements(3, 4, 10), exported(*YEAR, "--group-by", "day"), exported(*YEAR)

    before = past()
    assert total(before[0], by="month") == {"2026-03": Decimal("12.50"), "2026-04": 2.5, "2026-10": 12.5}
    for later in (billing(99, "Pacific/Auckland", "NZD"), billing(1, "America/Los_Angeles"), ""):
        configure(later)
        assert past() == before


def test_each_price_has_its_line_and_currencies_are_never_added(cast, configure):
    for block in ("", billing(2), billing(3), billing("150.5", currency="JPY")):
        configure(block)
        store([billed("2026-10-02T10:00", cost=NANO)])
    assert [(row["per_gpu_hour"], row["amount"], row["currency"]) for row in statements(10)] == [
        ("", "", ""),
        ("2.00", "2.00", "EUR"),
        ("3.00", "3.00", "EUR"),
        ("150.5", "151", "JPY"),
    ]
    assert total(exported(*YEAR), by="currency") == {"": 0, "EUR": 5, "JPY": 151}


def test_the_api_gives_what_the_command_does_to_those_who_read_the_whole_organisation(
    cast, configure, master
):
    configure(billing())
    store([billed("2026-10-02T10:00", cost=NANO), billed("2026-10-02T10:00", org="south", team="chem")])
    _, *rows = master.get("/admin/statements?month=2026-10&format=csv").getvalue().decode().splitlines()
    assert [row.split(",") for row in rows] == [list(row.values()) for row in statements(10)]
    for who, orgs in {"org_viewer": ["north"], "other_org_admin": ["south"], "team_admin": []}.items():
        client = api_client(tokens.create_token(OPERATOR, getattr(cast, who))[1])
        data = json.loads(client.get("/admin/statements?month=2026-10").getvalue())["data"]
        assert [row["org"] for row in data] == orgs
    assert "2026-10" in master.get("/admin/statements?month=October").json()["error"]["message"]
    with pytest.raises(CommandError, match="no such organisation"):
        exported("--statement", "2026-10", "--org", "east")
