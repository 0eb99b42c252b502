"""Suspending keys by hand and through lost roles, and the secrets that people take with them."""

import pytest

from accounts.actor import Actor
from accounts.identity import session_store
from accounts.models import AuditEntry, Key, Team
from accounts.services import people, roles, tokens
from llmflow.core import config
from llmflow.core.config.reloading import reread
from llmflow.core.db.queries import run_query
from tests.support.access import NO_ROLE, refusal_of
from tests.support.accounts import OPERATOR, api_client, make_key
from tests.support.configuration import write_config
from tests.support.serve import manage


def as_person(user, made_by=OPERATOR):
    return api_client(tokens.create_token(made_by, user)[1])


def post(client, path, **body):
    return client.post(f"/admin/{path}", body, format="json")


async def test_the_holder_of_a_suspended_key_is_told_why_at_once_and_is_not_counted_as_a_guesser(gateway):
    def make_member():
        user = people.create_user(OPERATOR, "ada")
        roles.grant_role(OPERATOR, user, "member", Team.objects.get(name="nlp"))
        return make_key(owner=user)

    key, secret = await run_query(make_member)
    assert (await gateway.chat(key=secret)).status == 200
    await gateway.admin("DELETE", "users/ada/roles?role=member&team=nlp")
    for _ in range(gateway.gateway.config.auth_failures_per_minute + 1):
        refused = await gateway.chat(key=secret)
    assert (refused.status, refused.error["code"]) == (403, "key_suspended")
    assert NO_ROLE in refused.error["message"]
    assert (await gateway.chat(key=await gateway.new_key())).status == 200

    await gateway.admin("POST", f"keys/{key}/suspend", {"note": "under inquiry"})
    await gateway.admin("PUT", "users/ada/roles", {"role": "member", "team": "nlp"})
    refused = await gateway.chat(key=secret)
    assert refused.error["message"] == "This key is suspended. It was suspended by a gateway admin."
    await gateway.admin("POST", f"keys/{key}/resume")
    assert (await gateway.chat(key=secret)).status == 200


@pytest.mark.parametrize(
    ("who", "role", "scope"),
    [("member", "member", "nlp"), ("org_admin", "org_admin", "north"), ("proxy_admin", "proxy_admin", None)],
)
def test_own_keys_stop_with_the_last_role_that_reaches_their_team_and_resume_with_it(cast, who, role, scope):
    user, scope = getattr(cast, who), scope and getattr(cast, scope)
    roles.grant_role(OPERATOR, user, "member", cast.chem)
    roles.grant_role(OPERATOR, user, "team_admin", cast.nlp)
    roles.grant_role(OPERATOR, user, "viewer", cast.nlp)
    (key, own), (_, elsewhere), (_, teams) = make_key(owner=user), make_key("chem", owner=user), make_key()
    roles.remove_role(OPERATOR, user, "team_admin", cast.nlp)
    assert not refusal_of(own)
    roles.remove_role(OPERATOR, user, role, scope)
    assert NO_ROLE in refusal_of(own)
    assert not refusal_of(elsewhere) + refusal_of(teams)
    roles.grant_role(OPERATOR, user, role, scope)
    assert not refusal_of(own)
    history = AuditEntry.objects.filter(target=key.id, team="nlp").order_by("number")
    assert [entry.action for entry in history] == ["key.created", "key.suspended", "key.resumed"]


def test_a_key_that_an_admin_gave_to_a_viewer_or_an_outsider_needs_no_more_than_they_had(cast):
    viewers, outsiders = make_key(owner=cast.team_viewer)[1], make_key(owner=cast.other_member)[1]
    assert not refusal_of(viewers)
    roles.remove_role(OPERATOR, cast.other_member, "member", cast.chem)
    roles.remove_role(OPERATOR, cast.team_viewer, "viewer", cast.nlp)
    assert NO_ROLE in refusal_of(viewers)
    assert not refusal_of(outsiders)


@pytest.mark.parametrize(
    ("owner", "suspender", "refused", "resumer"),
    [
        ("member", "member", [], "member"),
        ("member", "team_admin", ["member"], "team_admin"),
        ("member", "org_admin", ["member", "team_admin"], "proxy_admin"),
        ("team_admin", "second_lead", ["team_admin"], "org_admin"),
    ],
)
def test_a_suspension_is_not_lifted_from_below(cast, owner, suspender, refused, resumer):
    cast.second_lead = people.create_user(OPERATOR, "second_lead")
    roles.grant_role(OPERATOR, cast.second_lead, "team_admin", cast.nlp)
    key, secret = make_key(owner=getattr(cast, owner))
    answer = post(as_person(getattr(cast, suspender)), f"keys/{key}/suspend", note="leaked").json()
    assert answer["suspended_for"] == ("owner" if suspender == owner else "admin")
    for who in refused:
        client = as_person(getattr(cast, who))
        assert post(client, f"keys/{key}/suspend").json()["suspension_note"] == "leaked"
        assert post(client, f"keys/{key}/resume").status_code == 403
    secret = post(as_person(getattr(cast, owner)), f"keys/{key}/rotate").json()["key"]
    assert "suspended by" in refusal_of(secret)
    assert post(as_person(getattr(cast, resumer)), f"keys/{key}/resume").json()["suspended_for"] is None
    assert not refusal_of(secret)


def test_resuming_does_not_stand_in_for_a_lost_role(cast, master):
    key, secret = make_key(owner=cast.member)
    roles.remove_role(OPERATOR, cast.member, "member", cast.nlp)
    assert post(master, f"keys/{key}/resume").status_code == 409
    assert NO_ROLE in refusal_of(secret)


def test_the_keys_whose_secret_a_person_was_given_are_listed_until_that_secret_ends(cast, master):
    def known():
        return [key["id"] for key in master.get("/admin/users/team_admin/known-keys").json()["data"]]

    lead, (rotated, _) = as_person(cast.team_admin), make_key()
    made = [
        post(lead, "keys", team="nlp", owner=owner).json()["id"] for owner in (None, "member", "team_admin")
    ]
    post(lead, f"keys/{rotated}/rotate")
    master.delete("/admin/users/team_admin")
    assert known() == [rotated.id, *made[:2]]
    post(master, f"keys/{rotated}/rotate")
    post(master, f"keys/{made[0]}/rotate", grace_period="1h")
    assert known() == made[:2]


@pytest.fixture
def made_for_others(cast):
    """Says whether each way in that the gateway admin made for the member still works."""
    maker = Actor.for_user(cast.proxy_admin)
    token = tokens.create_token(maker, cast.member)[1]
    link, spent = (session_store.create_login_link(maker, cast.member) for _ in range(2))
    by_token, by_link = api_client(""), api_client("")
    by_token.post("/console/sign-in", {"secret": token}, format="multipart")
    by_link.post(f"/console/link/{spent}")
    clients = [api_client(token), by_token, by_link]

    def work():
        return [client.get("/admin/whoami").status_code == 200 for client in clients]

    assert work() == [True] * 3
    return work, link


@pytest.mark.parametrize("end", [people.disable_user, people.deactivate_user])
def test_what_a_disabled_admin_made_for_others_ends(cast, master, made_for_others, end):
    (work, link), own = made_for_others, as_person(cast.member)
    end(OPERATOR, cast.proxy_admin)
    assert work() == [False] * 3
    assert session_store.use_login_link(link) is None
    listed = own.get("/admin/users/member/tokens").json()["data"]
    assert [(token["created_by"], bool(token["revoked_at"])) for token in listed] == [
        ("proxy_admin", True),
        (None, False),
    ]


def test_what_a_demoted_admin_made_for_others_stops_and_their_own_token_does_not(
    cast, master, made_for_others
):
    (work, link), own = made_for_others, as_person(cast.proxy_admin, Actor.for_user(cast.proxy_admin))
    roles.remove_role(OPERATOR, cast.proxy_admin, "proxy_admin")
    assert work() == [False] * 3
    assert session_store.use_login_link(link) is None
    assert master.get("/admin/users/member/tokens").json()["data"][0]["suspended"]
    assert own.get("/admin/whoami").status_code == 200


@pytest.mark.parametrize("limit", ["rpm", "tpm", "max_inflight", "max_keys"])
def test_a_limit_of_zero_is_refused_and_lifts_nothing(master, limit):
    key, _ = make_key(rpm=5, tpm=5, max_inflight=5)
    answers = [master.put("/admin/teams/nlp/member-limits", {limit: 0}, format="json")]
    if limit != "max_keys":
        answers.append(master.patch(f"/admin/keys/{key}", {limit: 0}, format="json"))
        answers.append(post(master, "keys", team="nlp", **{limit: 0}))
    for answer in answers:
        assert (answer.status_code, answer.json()["error"]["param"]) == (400, limit)
        assert "null removes a limit" in answer.text
        assert "/suspend" in answer.text
    assert list(Key.objects.values_list("rpm", "tpm", "max_inflight")) == [(5, 5, 5)]


def test_a_file_with_a_zero_jwt_limit_starts_but_no_reload_brings_one_in(configure, tmp_path):
    block = (
        'jwt {{\nissuer = "https://id.example"\naudience = "a"\n{}\nmap {{\nvalue = "v"\nteam = "nlp"\n}}\n}}'
    )
    running = configure(block.format("rpm = 0\ntpm = 9"))
    assert reread(running)[0].jwt.rpm == 0
    write_config(tmp_path, block.format("rpm = 0\ntpm = 0"))
    with pytest.raises(config.ConfigError, match="tpm must be 1 or more"):
        reread(running)
    assert "rpm must be 1 or more" in manage("check-config", "-c", running.path).stderr
