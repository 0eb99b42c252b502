"""What a script that was written for LiteLLM asks for."""

from decimal import Decimal

import pytest

from tests.support.configuration import model, pool


async def test_its_health_checks_need_no_key_and_give_no_reason(gateway, monkeypatch):
    async def check(name):
        reply = await gateway.get(f"/health/{name}", headers={"authorization": ""}, client="192.0.2.1")
        return reply.status, reply.json()

    assert await check("readiness") == (200, {"status": "healthy"})
    monkeypatch.setattr(gateway.gateway, "problem", lambda: "Redis is down")
    assert await check("readiness") == (503, {"status": "unavailable"})
    assert await check("liveliness") == await check("liveness") == (200, "I'm alive!")


@pytest.mark.parametrize(
    ("billing", "unit", "rate"),
    [("", "GPU-hours", 1), ('billing {\ncurrency = "EUR"\nper_gpu_hour = 2\n}', "EUR", 2)],
)
async def test_key_info_shows_the_calling_key_and_no_other(start_gateway, engine, billing, unit, rate):
    gateway = await start_gateway(pool(), model(engine.url), billing)
    fields = {"team": "nlp", "name": "notebook", "rpm": 60, "models": ["chat"]}
    key = (await gateway.admin("POST", "keys", fields)).json()
    budget = {"kind": "key", "name": key["id"], "period": "week", "max_cost": 5}
    assert (await gateway.admin("PUT", "budgets", budget)).status == 200
    await gateway.chat(key=key["key"])
    cost = (await gateway.record()).cost

    info = (await gateway.get(f"/key/info?key={key['key']}", key=key["key"])).json()["info"]
    expected = {"key_alias": "notebook", "team_id": "nlp", "models": ["chat"], "rpm_limit": 60, "unit": unit}
    expected |= {
        "max_budget": 5 * rate,
        "budget_duration": "7d",
        "spend": float(Decimal(cost * rate) / 10**9),
    }
    assert {name: info[name] for name in expected} == expected
    plain = (await gateway.get("/key/info")).json()["info"]
    assert (plain["models"], plain["max_budget"], plain["spend"], plain["expires"]) == ([], None, 0, None)
    assert (await gateway.get(f"/key/info?key={key['key']}")).status == 403
    assert (await gateway.get("/key/info", key="wrong")).status == 401


async def test_a_key_uses_only_the_models_that_both_it_and_its_team_list(start_gateway, engine):
    gateway = await start_gateway(
        pool(), *(model(engine.url, name=name) for name in ("chat", "big", "small"))
    )
    key = (await gateway.admin("POST", "keys", {"team": "nlp", "models": ["chat", "big"]})).json()

    async def listed():
        return [entry["id"] for entry in (await gateway.get("/models", key=key["key"])).json()["data"]]

    assert await listed() == ["chat", "big"]
    assert (await gateway.chat(key=key["key"], model="small")).error["code"] == "model_not_found"
    await gateway.admin("PUT", "teams/nlp/models", {"models": ["small"]})
    assert await listed() == []
    assert (await gateway.get("/key/info", key=key["key"])).json()["info"]["models"] == ["no-default-models"]
    await gateway.admin("PATCH", f"keys/{key['id']}", {"models": []})
    assert await listed() == ["small"]
