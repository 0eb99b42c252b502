import pytest

from accounts import change_rates
from accounts.actor import Actor
from accounts.models import Key
from accounts.services import keys, tokens
from tests.llmflow.console.conftest import Visitor
from tests.support.accounts import OPERATOR, api_client
from tests.support.clock import Clock


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(change_rates, "limit", change_rates.ChangeLimit(clock := Clock()))
    return clock


def client_of(user):
    return api_client(tokens.create_token(OPERATOR, user)[1])


@pytest.mark.parametrize(
    ("who", "allowed"), [("member", 60), ("org_viewer", 60), ("team_admin", 5000), ("proxy_admin", 6000)]
)
def test_how_many_changes_someone_may_make_at_once(cast, clock, who, allowed):
    actor = Actor.for_user(getattr(cast, who))
    assert sum(not change_rates.limit.take(actor) for _ in range(6000)) == allowed


def test_past_the_rate_a_person_can_only_end_things_until_they_have_waited(cast, clock, monkeypatch):
    monkeypatch.setattr(change_rates, "MEMBER_RATE", change_rates.Rate(2, 6))
    api, console = client_of(cast.member), Visitor(cast.member)
    first, second = (api.post("/admin/keys", {"team": "nlp"}).json()["id"] for _ in range(2))
    for refused in (api.post("/admin/users/member/tokens"), console.post("new/key")):
        assert (refused.status_code, refused["Retry-After"]) == (429, "10")
    assert client_of(cast.other_member).post("/admin/keys", {"team": "chem"}).status_code == 201
    assert api.post(f"/admin/keys/{first}/suspend").status_code == 200
    assert api.delete(f"/admin/keys/{first}").status_code == 204
    assert console.post(f"keys/{second}/revoke").status_code == 303
    clock.advance(10)
    assert [api.post("/admin/keys", {"team": "nlp"}).status_code for _ in range(2)] == [201, 429]


def test_a_member_has_a_hundred_keys_unless_the_team_says_otherwise(cast, master):
    Key.objects.bulk_create(
        Key(team=cast.nlp, owner=cast.member, secret_hash=str(n)) for n in range(keys.DEFAULT_MAX_KEYS - 1)
    )
    api = client_of(cast.member)
    assert api.post("/admin/keys", {"team": "nlp"}).status_code == 201
    assert "100 live keys" in api.post("/admin/keys", {"team": "nlp"}).json()["error"]["message"]
    master.put("/admin/teams/nlp/member-limits", {"max_keys": 101})
    assert api.post("/admin/keys", {"team": "nlp"}).status_code == 201
