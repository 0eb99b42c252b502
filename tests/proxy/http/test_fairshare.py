import pytest

from accounts.actor import Actor
from llmflow.core.db.queries import run_query
from proxy.http.fairshare import pools_seen_by
from tests.support.accounts import make_cast
from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool
from tests.support.engine import never


@pytest.fixture
async def busy(start_gateway, engine):
    """Chem holds three slots of four and nlp one; vision waits."""
    gateway = await start_gateway(pool(), model(engine.url, upstream="max_active = 4"), clock=Clock())
    await gateway.chat()
    engine.reply = never()
    for team in ("chem", "chem", "chem", "nlp"):
        gateway.chat(key=await gateway.new_key(team))
    await eventually(lambda: engine.running == 4)
    gateway.chat(key=await gateway.new_key("vision"))
    await eventually(lambda: gateway.metric("llmflow_queue_depth"))
    return gateway


async def test_the_master_key_sees_every_share_queue_and_server(busy):
    (main,) = (await busy.admin("GET", "fairshare")).json()["data"]
    assert (main["pool"], main["capacity"], main["inflight"], main["queued"]) == ("main", 4, 4, 1)
    north, south = main["orgs"]
    assert (north["queued"], north["usage"], north["level"], north["rank"]) == (1, 0.00004, 0.75, 1)
    assert south.pop("debt") >= 0
    assert south == {
        "org": "south",
        "share": 0.25,
        "quota": 1,
        "reserved": 1,
        "paused": 0,
        "inflight": 3,
        "borrowing": 2,
        "queued": 0,
        "usage": 0,
        "level": None,
        "rank": 0,
        "teams": [{"team": "chem", "weight": 1, "inflight": 3, "borrowing": 2, "queued": 0}],
    }
    assert main["servers"] == [
        {"name": "chat/gpu1", "breaker": "closed", "draining": False, "max_active": 4, "inflight": 4}
        | {"state": "in_service", "capacity": None, "capacity_reason": ""}
    ]


async def test_each_role_sees_its_own_organisations_and_teams(busy):
    def seen_by(user):
        (main,) = pools_seen_by(Actor.for_user(user))
        return {org["org"]: [team["team"] for team in org["teams"]] for org in main["orgs"]}, len(
            main["servers"]
        )

    cast = await run_query(make_cast)
    assert await run_query(seen_by, cast.proxy_viewer) == ({"north": ["nlp", "vision"], "south": ["chem"]}, 1)
    assert await run_query(seen_by, cast.org_viewer) == ({"north": ["nlp", "vision"]}, 1)
    assert await run_query(seen_by, cast.member) == ({"north": ["nlp"]}, 0)
    assert await run_query(seen_by, cast.other_team_admin) == ({"south": ["chem"]}, 0)


async def test_an_inference_key_may_not_read_it(gateway):
    assert (await gateway.get("/admin/fairshare")).status == 401
