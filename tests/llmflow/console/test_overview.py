import pytest

from budgets.ledger.store import store
from proxy import runtime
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
