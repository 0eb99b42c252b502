"""Limits that hold: against those below whoever set them, and against an exception that nobody sees."""

from datetime import timedelta
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db import connection
from django.utils import timezone

from accounts import auth_failures
from accounts.callers import caller_of
from accounts.models import Key, Team
from accounts.services import renames, tokens
from budgets.models import Budget
from tests.support.access import refusal_of
from tests.support.accounts import OPERATOR, api_client, make_key
from tests.support.configuration import ROTATION, model, pool

LIMITS = "/admin/teams/nlp/member-limits"
MODELS = "/admin/teams/nlp/models"
WIDE, NARROW = "192.0.2.0/24", "192.0.2.128/25"


@pytest.fixture
def api(cast, master, configure):
    configure(pool(), *(model("http://gpu.example", name=name) for name in ("chat", "coder", "large")))
    people = {"org": cast.org_admin, "lead": cast.team_admin, "member": cast.member}
    clients = {who: api_client(tokens.create_token(OPERATOR, user)[1]) for who, user in people.items()}
    return SimpleNamespace(master=master, **clients)


def members_key(api, **fields):
    return f"/admin/keys/{api.member.post('/admin/keys', {'team': 'nlp', **fields}).json()['id']}"


def test_a_lead_can_tighten_the_models_and_go_back_but_no_further(api):
    api.org.put(MODELS, {"models": ["chat", "coder"]})
    tries = [[], ["large"], ["chat"], ["chat", "large"], ["chat", "coder"]]
    replies = [api.lead.put(MODELS, {"models": models}) for models in tries]
    assert [reply.status_code for reply in replies] == [403, 403, 200, 403, 200]
    assert "An admin of its organisation allows only chat, coder" in replies[0].text
    api.org.put(MODELS, {"models": []})
    assert [api.lead.put(MODELS, {"models": models}).status_code for models in (["large"], [])] == [200, 200]


def test_a_bound_on_models_follows_a_rename(api):
    api.org.put(MODELS, {"models": ["chat", "coder"]})
    api.lead.put(MODELS, {"models": ["coder"]})
    renames.rename(OPERATOR, "model", "chat", "large")
    assert api.lead.put(MODELS, {"models": ["large"]}).json() == {"models": ["large"]}


@pytest.mark.parametrize(
    ("kind", "above", "below"), [("org", "master", "org"), ("team", "org", "lead"), ("key", "org", "lead")]
)
def test_networks_can_only_be_narrowed_from_below(api, kind, above, below):
    name = {"org": "north", "team": "nlp", "key": make_key()[0].id}[kind]

    def put(who, *cidrs):
        return (
            getattr(api, who)
            .put("/admin/allowlists", {"kind": kind, "name": name, "cidrs": cidrs})
            .status_code
        )

    assert (put(below, WIDE), put(above, WIDE)) == (200, 200)
    for wider in ([], ["192.0.2.0/23"], [NARROW, "::/0"], ["::/120"]):
        assert put(below, *wider) == 403, wider
    assert (put(below, NARROW), put(below, WIDE), put(above), put(below)) == (200, 200, 200, 200)


def test_members_limits_from_above_hold_on_the_team_and_on_each_members_key(api):
    key = members_key(api)
    api.master.put(LIMITS, {"rpm": 20})
    api.org.put(LIMITS, {"rpm": 10, "max_keys": 2})
    assert api.org.put(LIMITS, {"rpm": 21}).status_code == 403
    assert api.lead.put(LIMITS, {"rpm": 11}).status_code == 403
    assert api.lead.patch(key, {"rpm": 11}).status_code == 403
    assert api.lead.put(LIMITS, {"rpm": 5, "tpm": 9}).json() == {
        "rpm": 5,
        "tpm": 9,
        "max_inflight": None,
        "max_keys": 2,
    }
    assert api.lead.put(LIMITS, {}).json() == {"rpm": 10, "tpm": None, "max_inflight": None, "max_keys": 2}


@pytest.mark.parametrize("owner", [None, "member"])
def test_a_keys_limit_and_expiry_from_above_hold(api, owner):
    soon, later = ((timezone.now() + timedelta(days=days)).isoformat() for days in (1, 2))
    made = api.org.post("/admin/keys", {"team": "nlp", "owner": owner, "rpm": 10, "expires_at": soon})
    key = f"/admin/keys/{made.json()['id']}"
    for lifted in ({"rpm": 11}, {"expires_at": later}, {"expires_at": None}):
        assert api.lead.patch(key, lifted).status_code == 403
    assert [api.lead.patch(key, {"rpm": rpm}).json()["rpm"] for rpm in (3, None)] == [3, 10]
    assert api.org.patch(key, {"rpm": None, "expires_at": None}).json()["rpm"] is None
    assert api.lead.patch(key, {"rpm": 11}).status_code == 200


def test_exceptions_are_listed_and_can_be_ended_and_an_emptied_limit_returns_to_the_cap(api):
    high, emptied, low, unlimited = (members_key(api) for _ in range(4))
    for key, rpm in ((high, 30), (emptied, 30), (low, 2)):
        api.lead.patch(key, {"rpm": rpm})
    # The first release let an admin lift one key's limit altogether.
    Key.objects.filter(pk=unlimited.rpartition("/")[2]).update(granted_limits={"rpm": None})
    api.lead.put(LIMITS, {"rpm": 5})
    assert [key["rpm"] for key in api.lead.get(f"{LIMITS}/exceptions").json()["data"]] == [30, 30, None]
    assert api.lead.patch(emptied, {"rpm": None}).json()["rpm"] == 5
    assert api.lead.delete(f"{LIMITS}/exceptions").status_code == 204
    assert [api.lead.get(key).json()["rpm"] for key in (high, emptied, low, unlimited)] == [5, 5, 2, 5]
    assert not api.lead.get(f"{LIMITS}/exceptions").json()["data"]
    assert api.member.patch(high, {"rpm": 30}).status_code == 400
    assert [api.member.patch(high, {"rpm": rpm}).json()["rpm"] for rpm in (1, None)] == [1, 5]


def drawn_from(key):
    """The requests a minute of each bucket that the key's calls count in."""
    caller = caller_of(Key.objects.get(pk=key.rpartition("/")[2]))
    return {bucket.name: bucket.limits.rpm for bucket in caller.buckets}


def test_a_members_limit_from_above_is_shared_by_keys_that_a_lead_limits_and_by_access_tokens(api, cast):
    api.org.put(LIMITS, {"rpm": 10})
    plain, granted = members_key(api), members_key(api)
    tokens_key = Key.objects.create(id="jwt-member", team=cast.nlp, owner=cast.member).id
    from_above = drawn_from(plain)
    assert list(from_above.values()) == [10]
    api.lead.put(LIMITS, {"rpm": 2})
    api.lead.patch(granted, {"rpm": 10})
    assert all(from_above.items() < drawn_from(key).items() for key in (plain, granted, tokens_key))
    assert sorted(drawn_from(plain).values()) == [2, 10]
    assert sorted(drawn_from(granted).values()) == [10, 10]
    api.org.patch(granted, {"rpm": 50})
    assert list(drawn_from(granted).values()) == [50]


def test_lowering_a_keys_limit_from_above_leaves_its_bucket_alone(api):
    key = f"/admin/keys/{api.org.post('/admin/keys', {'team': 'nlp', 'rpm': 10}).json()['id']}"
    from_above = drawn_from(key)
    api.lead.patch(key, {"rpm": 1})
    assert from_above.items() < drawn_from(key).items()


def test_an_exception_can_come_down_from_below_and_never_go_up(api):
    kept, ended = members_key(api), members_key(api)
    api.org.patch(ended, {"rpm": 100})
    api.org.put(LIMITS, {"rpm": 5})
    api.org.delete(f"{LIMITS}/exceptions")
    api.org.patch(kept, {"rpm": 100})
    tries = [(ended, 6), (kept, 50), (kept, 51)]
    assert [api.lead.patch(key, {"rpm": rpm}).status_code for key, rpm in tries] == [403, 200, 403]


def test_a_lead_cannot_give_a_member_more_keys_than_are_allowed_from_above(api):
    api.org.put(LIMITS, {"max_keys": 1})
    new = {"team": "nlp", "owner": "member"}
    made = [client.post("/admin/keys", new).status_code for client in (api.lead, api.lead, api.org)]
    assert made == [201, 403, 201]


def test_a_bar_on_someones_access_tokens_is_lifted_only_from_as_high(api, cast):
    key = f"/admin/keys/{Key.objects.create(id='jwt-member', team=cast.nlp, owner=cast.member).id}"
    api.org.delete(key)
    assert [client.post(f"{key}/restore").status_code for client in (api.lead, api.org)] == [403, 200]
    api.lead.delete(key)
    assert api.lead.post(f"{key}/restore").status_code == 200


def test_a_rotation_schedule_from_above_can_only_be_shortened(api, configure):
    configure(ROTATION)
    path = f"/admin/keys/{make_key()[0].id}/rotation"

    def put(client, every, grace="2h"):
        schedule = {"every": every, "grace_period": grace, "target": "vault:secret/keys/nlp/app#key"}
        return client.put(path, schedule).status_code

    put(api.org, "24h")
    assert [put(api.lead, *terms) for terms in (["25h"], ["0s"], ["24h", "3h"], ["12h"])] == [403] * 3 + [200]
    assert [put(api.org, "0s"), put(api.lead, "48h")] == [200, 200]


def test_an_allowlist_quotes_a_wrong_entry_and_reads_a_mapped_address_as_ipv4(api):
    def put(*cidrs):
        return api.lead.put("/admin/allowlists", {"kind": "team", "name": "nlp", "cidrs": cidrs})

    assert "'192.0.2.300' must be" in put(WIDE, "192.0.2.300").text
    assert put("::ffff:127.0.0.1", "::ffff:192.0.2.0/120").json()["cidrs"] == ["127.0.0.1/32", WIDE]


def test_an_expired_key_gets_no_secret_that_would_not_work(api):
    key = members_key(api)
    Key.objects.update(expires_at=timezone.now())
    assert "has expired" in api.member.post(f"{key}/rotate").json()["error"]["message"]


def test_only_an_admin_tags_a_new_key(api):
    new = {"team": "nlp", "tags": ["grant"]}
    assert [client.post("/admin/keys", new).status_code for client in (api.member, api.lead)] == [403, 201]


def test_a_lead_cannot_take_a_key_out_of_the_budget_of_a_tag_from_above(api):
    key = f"/admin/keys/{api.org.post('/admin/keys', {'team': 'nlp', 'tags': ['grant']}).json()['id']}"
    tries = [[], ["other"], ["grant", "other"], ["grant"]]
    assert [api.lead.patch(key, {"tags": tags}).status_code for tags in tries] == [403, 403, 200, 200]
    assert api.org.patch(key, {"tags": []}).json()["tags"] == []
    assert api.lead.patch(key, {"tags": ["other"]}).status_code == 200


def test_an_admin_can_hold_a_key_to_the_limit_that_it_has(api):
    api.lead.put(LIMITS, {"rpm": 10, "tpm": 900})
    key = members_key(api, rpm=3)
    api.lead.patch(key, {"rpm": 3, "tpm": 900})
    assert api.member.patch(key, {"rpm": 4}).status_code == 400
    # Sending back the members' limit, as a script that edits what it has read does, makes no exception.
    assert Key.objects.get(owner__name="member").granted_limits == {"rpm": 3}
    api.org.patch(key, {"rpm": 3})
    assert api.lead.patch(key, {"rpm": 4}).status_code == 403


@pytest.mark.parametrize(
    ("kind", "name", "above", "below"),
    [("team", "nlp", "master", "org"), ("user", "nlp/member", "org", "lead")],
)
def test_a_budget_from_above_can_only_be_lowered(api, kind, name, above, below):
    scope, tomorrow = {"kind": kind, "name": name}, (timezone.now() + timedelta(days=1)).isoformat()

    def put(who, max_cost, period="month"):
        return getattr(api, who).put("/admin/budgets", scope | {"period": period, "max_cost": max_cost})

    def increase(who, amount):
        raised = scope | {"amount": amount, "expires_at": tomorrow}
        return getattr(api, who).post("/admin/budgets/increase", raised)

    def remove(who):
        return getattr(api, who).delete(f"/admin/budgets?kind={kind}&name={name}")

    assert (put(below, 50).status_code, put(above, 10).status_code) == (200, 200)
    for refused in (put(below, 11), put(below, 10, "day"), increase(below, 1), remove(below)):
        assert refused.status_code == 403 and "allows at most 10 GPU-hours a month" in refused.text
    allowed = (put(below, 0), put(below, 10), increase(above, 5), increase(below, 0))
    assert [reply.json()["effective_limit"] for reply in allowed] == [0, 10, 15, 10]
    assert (remove(above).status_code, put(below, 50).status_code) == (204, 200)


@pytest.mark.parametrize("insisting", [{}, {"grace_period": "1h", "end_earlier_grace": True}])
def test_a_second_rotation_ends_a_promised_grace_period_only_when_told_to(master, insisting):
    key, first = make_key()
    path = f"/admin/keys/{key}/rotate"
    master.post(path, {"grace_period": "168h"})
    refused = master.post(path, {"grace_period": "1h"})
    assert refused.status_code == 409 and "end_earlier_grace" in refused.text and not refusal_of(first)
    assert master.post(path, insisting).status_code == 200 and refusal_of(first)


def test_what_was_set_before_the_upgrade_binds_too(api):
    api.org.put(MODELS, {"models": ["chat"]})
    api.master.put(LIMITS, {"rpm": 5})
    api.lead.put("/admin/allowlists", {"kind": "team", "name": "nlp", "cidrs": [WIDE]})
    Team.objects.update(bounds={})
    migration = import_module("accounts.migrations.0011_bounds_from_the_audit_log")
    migration.fill_in(apps, SimpleNamespace(connection=connection))
    assert Team.objects.get(name="nlp").bounds == {"models": {"3": ["chat"]}, "rpm": {"4": 5}}


def test_so_does_a_budget(api):
    scopes = [("team", "nlp", ""), ("user", "nlp/member", "chat"), ("user", "nlp/member", "")]
    for who, (kind, name, model_name) in zip((api.master, api.org, api.lead), scopes, strict=True):
        terms = {"kind": kind, "name": name, "model": model_name, "period": "day", "max_cost": 1}
        assert who.put("/admin/budgets", terms).status_code == 200
    Budget.objects.update(bounds={})
    migration = import_module("budgets.migrations.0005_bounds_from_the_audit_log")
    migration.fill_in(apps, SimpleNamespace(connection=connection))
    limit = {"period": "day", "max_cost": 10**9}
    stored = [budget.bounds for budget in Budget.objects.order_by("pk")]
    assert stored == [{"limit": {"4": limit}}, {"limit": {"3": limit}}, {}]


def test_others_failures_lock_out_no_token_but_a_short_master_key_cannot_be_guessed(api, monkeypatch):
    monkeypatch.setattr(auth_failures.limit, "retry_after", lambda address: 30)
    monkeypatch.setattr("accounts.api.authentication.is_master_key", lambda secret: True)
    clients = (api.member, api_client("x" * 32), api_client("short"))
    assert [client.get("/admin/whoami").status_code for client in clients] == [200, 200, 429]


@pytest.mark.parametrize(
    ("listing", "fields", "path", "above", "below"),
    [
        ("teams", {"org": "north", "name": "lab"}, "teams/lab", "master", "org"),
        ("teams/nlp/projects", {"name": "pilot"}, "teams/nlp/projects/pilot", "org", "lead"),
    ],
)
def test_what_is_disabled_from_above_is_not_restored_from_below(api, listing, fields, path, above, below):
    above, below = getattr(api, above), getattr(api, below)

    def restored_by(*admins):
        return [admin.post(f"/admin/{listing}", fields).status_code for admin in admins]

    restored_by(below)
    for disablers in ([above], [below, above], [above, below]):
        for admin in disablers:
            assert admin.delete(f"/admin/{path}").status_code == 204
        assert restored_by(below, above) == [403, 201]
    below.delete(f"/admin/{path}")
    assert restored_by(below) == [201]
