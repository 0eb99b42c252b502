import pytest

from accounts.services import keys
from budgets import services
from budgets.ledger.store import store
from llmflow.console.views.overview import SHOWN_WARNINGS
from proxy import runtime
from tests.support.accounts import OPERATOR, make_key
from tests.support.usage import record


def warnings_of(visitor):
    return [warning.title for warning in visitor.get("").context["warnings"]]


def test_a_server_that_is_down_is_named_to_operators_and_felt_by_members(world):
    operator, member = world.visit(), world.visit("member")
    assert warnings_of(operator) == []
    (server,) = runtime.gateway().cluster.servers.values()
    server.health.set_unlisted({model.served_name for model in runtime.gateway().catalogue.models.values()})
    assert warnings_of(operator) == ["1 server down in main", "2 models have no working server"]
    assert warnings_of(member) == ["2 models have no working server"]
    assert [row["up"] for row in member.get("models").context["rows"]] == [0, 0]


def test_failures_and_a_gateway_that_refuses_calls_need_attention(world, monkeypatch):
    store([record(outcome="failed", status=502)])
    monkeypatch.setattr(runtime.gateway().ledger.spool, "has_room", lambda: False)
    assert warnings_of(world.visit("team_admin")) == [
        "The gateway is refusing calls",
        "1 request failed today",
    ]


@pytest.mark.parametrize(("cost", "unit"), [(1, "GPU-hours"), (0, "Requests")])
def test_models_without_a_price_are_charted_by_their_requests(world, cost, unit):
    store([record(org="south", team="chem", cost=cost)])
    assert world.visit("other_team_admin").get("").context["chart"]["unit"] == unit


def test_every_warning_is_shown_but_none_about_a_revoked_key(world):
    made = [make_key(name=f"spent-{number}")[0] for number in range(SHOWN_WARNINGS + 2)]
    for key in made:
        services.set_budget(OPERATOR, kind="key", name=key.id, model="chat", period="day", max_cost=0)
    keys.revoke_key(OPERATOR, made[0])
    text = world.visit("team_admin").get("").text
    assert [key for key in made if f"{key.name} on chat has used up" in text] == made[1:]
