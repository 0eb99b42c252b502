"""Money on the usage page, the statement, and the forms that correct it."""

from datetime import UTC, datetime

import pytest

from accounts.models import Team
from budgets.ledger.store import store
from budgets.models import Adjustment
from budgets.money import NANO
from tests.llmflow.console.conftest import SETTINGS
from tests.support.billing import billed, billing

NEW = "new/adjustment?kind=team&name=nlp"
MARCH = {"first": "2020-03-01", "last": "2020-03-31"}
CREDIT = {"id": "adj_1", "direction": -1, "size": 5, "unit": "amount"}
CREDIT |= {"day": "2020-03-02", "reason": "<b>An outage</b>", "restate": "yes", "grant": "ERC-1"}


@pytest.fixture
def operator(world, configure):
    configure(*SETTINGS, billing(zone="Asia/Kolkata"))
    store([billed("2020-02-29T18:30", cost=4 * NANO, grant="ERC-1"), billed("2020-02-29T18:29", cost=NANO)])
    return world.visit()


def test_only_the_terms_that_were_previewed_are_carried_out_and_only_once(operator):
    digest = operator.post(NEW, **CREDIT).context["digest"]
    assert operator.post(NEW, **CREDIT | {"size": 50}, confirmed=digest).status_code == 200
    assert not Adjustment.objects.filter(correction="adj_1").exists()
    for _ in range(2):
        assert operator.post(NEW, **CREDIT, confirmed=digest).url == "/console/adjustments/adj_1"
    assert Adjustment.objects.get(correction="adj_1").cost == -2 * NANO


def test_whose_usage_to_correct_is_chosen_also_among_what_has_ended(operator):
    Team.objects.filter(name="nlp").update(disabled_at=datetime(2020, 4, 1, tzinfo=UTC))
    (team,) = operator.get("new/adjustment", kind="team", name="NLP").context["choices"]
    (gateway,) = operator.get("new/repricing").context["choices"]
    assert (team.url, gateway.url) == (f"/console/{NEW}", "/console/new/repricing?kind=gateway")
    assert "Reprice usage for the whole gateway" in operator.get("new/repricing", kind="gateway").text


def test_the_usage_page_and_the_statement_show_the_same_money_and_the_correction(operator):
    operator.post(NEW, **CREDIT, confirmed=operator.post(NEW, **CREDIT).context["digest"])
    for days in (MARCH, MARCH | {"last": "2020-03-02"}):
        page = operator.get("usage", **days, group="grant").context
        (row,) = page["rows"]
        assert (row["cells"][0].label, row["adjusted"], row["money"]) == ("ERC-1", -2 * NANO, {"EUR": 5})
        assert (page["totals"]["money"], sum(page["chart"]["series"][0]["values"])) == ({"EUR": 5}, 2)
    statement = operator.get("statements/north/2020-03")
    assert statement.context["statement"].total.amounts == {"EUR": 5}
    assert "&lt;b&gt;An outage" in statement.text and "Provisional" not in statement.text


def test_today_is_the_billing_zones(operator, time_machine, world):
    time_machine.move_to(datetime(2020, 2, 29, 18, 45, tzinfo=UTC))
    visitor = world.visit()
    assert str(visitor.get("usage").context["form"].cleaned_data["last"]) == "2020-03-01"
    assert visitor.get("statements").context["statements"][0].total.amounts == {"EUR": 10}
