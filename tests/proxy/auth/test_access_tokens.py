import asyncio
import hmac
import time

import pytest
import time_machine
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from accounts import credentials
from accounts.identity import linking
from accounts.identity.provider import FRESH_SECONDS, MAX_KEY_AGE_SECONDS
from accounts.models import Key, Team, User
from accounts.services import people, roles
from llmflow.core.db.queries import run_query
from proxy import runtime
from tests.support.accounts import OPERATOR
from tests.support.clock import Clock, eventually
from tests.support.configuration import model, pool, write_config
from tests.support.oidc import public_jwk, rsa_key, segment

MAPS = """
map {
  value = "lab"
  team  = "nlp"
}
map {
  claim   = "department"
  value   = "chemistry"
  team    = "chem"
  project = "eval"
}
map {
  value = "ghosts"
  team  = "absent"
}
"""


@pytest.fixture
def clock():
    return Clock()


def jwt_block(provider, settings="", maps=MAPS):
    return f'jwt {{\nissuer = "{provider.issuer}"\naudience = "llmflow"\n{settings}\n{maps}\n}}'


@pytest.fixture
def start(start_gateway, engine, provider, clock):
    async def start(settings='type = "at+jwt"', top=""):
        return await start_gateway(pool(), model(engine.url), top, jwt_block(provider, settings), clock=clock)

    return start


async def status(gateway, token):
    return (await gateway.get("/v1/models", key=token)).status


async def test_an_imported_key_with_two_dots_is_not_taken_for_an_access_token(start):
    gateway, secret = await start(), "sk-my.own.key"
    await run_query(lambda: Key.objects.update(secret_hash=credentials.digest(secret)))
    assert await status(gateway, secret) == 200


async def synthetic_keys():
    return await run_query(lambda: list(Key.objects.filter(id__startswith="jwt-").select_related("owner")))


def signed_with_the_public_key(provider):
    pem = rsa_key("first").public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    signed = f"{segment({'alg': 'HS256', 'kid': 'first', 'typ': 'at+jwt'})}.{segment(provider.claims())}"
    return f"{signed}.{segment(hmac.digest(pem, signed.encode(), 'sha256'))}"


async def test_all_of_a_persons_tokens_share_one_key_and_its_limits(start, provider):
    gateway = await start("rpm = 2")
    replies = [await gateway.chat(key=provider.token(jti=str(number))) for number in range(3)]
    assert [reply.status for reply in replies] == [200, 200, 429]
    (key,) = await synthetic_keys()
    assert (key.owner.name, key.rpm, key.secret_hash) == ("ada", 2, None)
    assert {(record.key, record.team) for record in await gateway.records()} == {(key.id, "nlp")}
    assert (await gateway.chat(key=provider.token(sub="s-2", preferred_username="bo"))).status == 200


async def test_every_bad_token_gets_the_same_answer_and_only_the_log_says_why(start, provider, caplog):
    gateway, token = await start(), provider.token
    refused = {
        f"{segment({'alg': 'none'})}.{segment(provider.claims())}.": "'none' is not accepted",
        signed_with_the_public_key(provider): "'HS256' is not accepted",
        token(key=rsa_key("forged")): "signature is wrong",
        token(iss=provider.issuer.rstrip("/")): "Invalid issuer",
        token(iss=None): '"iss"',
        token(aud="other"): "Audience",
        token(aud=None): '"aud"',
        token(exp=int(time.time()) - 61): "expired",
        token(exp=None): '"exp"',
        token(exp="9999999999"): "exp is not a time",
        token(nbf=2**63): "not yet valid",
        token(sub=None): '"sub"',
        token(header={"typ": "JWT"}): "typ is not at+jwt",
        token(typ="ID"): "an ID token",
        token(header={"crit": ["unheard-of"]}): "critical",
        token(padding="x" * 33_000): "longer than",
        token(groups=["other"]): "no map block matches ada",
        token(groups=["ghosts"]): "absent, which does not exist",
        token(groups=None, _claim_names={"groups": "src1"}): "withheld the groups",
        "a.b.c": "Invalid header",
    }
    expected = await gateway.get("/v1/models", key="llmf-wrong")
    for bad, why in refused.items():
        caplog.clear()
        reply = await gateway.get("/v1/models", key=bad)
        assert (reply.status, reply.body) == (401, expected.body), why
        assert why in caplog.text and bad not in caplog.text
    assert not await run_query(User.objects.exists)
    assert await status(gateway, token(header={"typ": "application/AT+JWT"}, aud=["other", "llmflow"])) == 200


async def test_the_first_matching_map_gives_the_team_and_the_key_follows_the_person(start, provider):
    gateway = await start()
    for claims in ({"department": "chemistry"}, {"department": "chemistry", "groups": None}):
        await gateway.chat(key=provider.token(**claims))
    first, second = await gateway.records()
    assert (first.team, second.team, second.project) == ("nlp", "chem", "eval")
    assert first.key == second.key


async def test_provisioned_membership_stands_in_for_withheld_groups_only(start, provider):
    def provision():
        user = people.create_user(OPERATOR, "Ada")
        linking.link(OPERATOR, user, provider.issuer, "s-1")
        roles.grant_role(OPERATOR, user, "member", Team.objects.get(name="nlp"), source="scim")

    gateway = await start()
    await run_query(provision)
    assert await status(gateway, provider.token(groups=None, _claim_names={"groups": "src1"})) == 200
    assert await status(gateway, provider.token(groups=None)) == 401


async def test_a_cached_token_stops_with_its_person_and_a_reused_name_inherits_nothing(start, provider):
    gateway, token = await start(), provider.token()
    assert await status(gateway, token) == 200
    assert await status(gateway, provider.token(sub="s-2")) == 401
    ada = (await synthetic_keys())[0].owner
    for change, expected in [
        (people.deactivate_user, 401),
        (people.reactivate_user, 200),
        (people.disable_user, 401),
    ]:
        await run_query(change, OPERATOR, ada)
        assert await status(gateway, token) == expected


async def test_revoking_a_persons_key_bars_them_alone_in_every_team_until_it_is_restored(start, provider):
    gateway = await start()
    assert await status(gateway, provider.token()) == 200
    (key,) = await synthetic_keys()
    await gateway.admin("DELETE", f"keys/{key.id}")
    assert await status(gateway, provider.token()) == 401
    assert await status(gateway, provider.token(groups=None, department="chemistry")) == 401
    assert await status(gateway, provider.token(sub="s-2", preferred_username="bo")) == 200
    await gateway.admin("POST", f"keys/{key.id}/restore")
    assert await status(gateway, provider.token()) == 200


async def test_an_address_that_the_provider_has_not_verified_names_nobody(start, provider):
    gateway = await start('username_claim = "email"')
    assert await status(gateway, provider.token(email="root@example.org", email_verified=False)) == 200
    assert [key.owner.name for key in await synthetic_keys()] == ["s-1"]


async def test_a_teams_allowlist_and_its_end_apply_to_tokens(start, provider):
    gateway, token = await start(), provider.token()
    assert await status(gateway, token) == 200
    await gateway.admin("PUT", "allowlists", {"kind": "team", "name": "nlp", "cidrs": ["192.0.2.0/24"]})
    assert await status(gateway, token) == 403
    await gateway.admin("DELETE", "teams/nlp")
    assert await status(gateway, token) == 401


async def test_claims_can_be_named_as_a_provider_names_them(start, provider):
    gateway = await start('subject_claim = "uid"\nusername_claim = "sub"\ngroups_claim = "roles"')
    for name in ("ada@example.org", "renamed@example.org"):
        assert await status(gateway, provider.token(sub=name, uid="00u1", roles=["lab"], groups=None)) == 200
    assert [key.owner.name for key in await synthetic_keys()] == ["ada@example.org"]


async def test_a_token_is_served_from_the_cache_until_it_expires(start, provider, monkeypatch):
    gateway, token = await start(), provider.token()
    tokens = gateway.gateway.authenticator.tokens
    # The first request creates the person, a change that its own lookup overlaps.
    assert [await status(gateway, token) for _ in range(2)] == [200, 200]
    monkeypatch.setattr(tokens, "find_caller", None)
    assert await status(gateway, token) == 200
    with time_machine.travel(time.time() + 361):
        assert await status(gateway, token) == 401
        await tokens.refresh()
    assert not tokens.cache._known


async def test_a_flood_of_unknown_kids_causes_one_fetch_and_holds_nobody_else_up(start, provider, clock):
    gateway = await start(top="auth_failures_per_minute = 0")
    assert await status(gateway, provider.token()) == 200
    clock.advance(61)
    provider.answering.clear()
    forged = [f"{segment({'alg': 'RS256', 'kid': str(number)})}.e30.AA" for number in range(200)]
    flood = [gateway.get("/v1/models", key=token) for token in forged[:100]]
    await eventually(lambda: provider.calls["jwks"] == 2)
    assert [await status(gateway, key) for key in (gateway.key, provider.token(jti="new"))] == [200, 200]
    provider.answering.set()
    await asyncio.gather(*flood)
    flood += [await gateway.get("/v1/models", key=token) for token in forged[100:]]
    assert {reply.status for reply in flood} == {401}
    assert provider.calls["jwks"] == 2


async def test_a_new_key_is_learnt_and_a_withdrawn_one_forgotten(start, provider, clock):
    gateway, old = await start(), provider.token()
    new = provider.token(key=rsa_key("second"), header={"kid": "second"})
    assert [await status(gateway, token) for token in (old, new)] == [200, 401]
    provider.keys.append(public_jwk(rsa_key("second"), "second"))
    clock.advance(61)
    assert await status(gateway, new) == 200
    del provider.keys[0]
    clock.advance(FRESH_SECONDS)
    await gateway.gateway.authenticator.tokens.refresh()
    assert [await status(gateway, token) for token in (old, new)] == [401, 200]


async def test_a_provider_that_is_down_at_start_up_stops_only_tokens(start, provider, clock):
    provider.down = {"discovery"}
    gateway = await start(top="auth_failures_per_minute = 2")
    assert [await status(gateway, provider.token()) for _ in range(4)] == [503] * 4
    assert await status(gateway, gateway.key) == 200
    assert provider.calls["discovery"] == 1
    provider.down = set()
    clock.advance(5)
    assert await status(gateway, provider.token()) == 200


async def test_known_keys_outlast_an_outage_by_a_day_and_failed_fetches_are_throttled(start, provider, clock):
    gateway = await start(f'jwks_url = "{provider.issuer}jwks"')
    assert await status(gateway, provider.token()) == 200
    provider.down = {"jwks"}
    clock.advance(FRESH_SECONDS)
    for _ in range(3):
        await gateway.gateway.authenticator.tokens.refresh()
    assert provider.calls == {"jwks": 2}
    assert await status(gateway, provider.token()) == 200
    clock.advance(MAX_KEY_AGE_SECONDS)
    assert await status(gateway, provider.token()) == 503


async def test_bad_tokens_count_against_their_network(start, provider):
    gateway = await start(top="auth_failures_per_minute = 2")
    assert [await status(gateway, provider.token(aud=other)) for other in "abc"] == [401, 401, 429]


async def test_a_persons_first_requests_may_come_all_at_once(start, provider):
    gateway = await start()
    tokens = [provider.token(jti=str(number), groups=None, department="chemistry") for number in range(8)]
    assert await asyncio.gather(*(status(gateway, token) for token in tokens)) == [200] * 8
    assert len(await synthetic_keys()) == 1


async def test_an_id_token_is_refused_though_no_type_is_set(start, provider):
    gateway, plain = await start(""), {"header": {"typ": "JWT"}}
    for claim in ("nonce", "at_hash", "c_hash"):
        for mark in (plain, plain | {"scope": ""}):
            assert await status(gateway, provider.token(**mark, **{claim: "x"})) == 401, claim
    assert await status(gateway, provider.token(**plain, token_use="id")) == 401
    assert await status(gateway, provider.token(**plain)) == 200
    for mark in ({"typ": "Bearer"}, {"scope": "openid"}, {"scp": ["use"]}, {"header": {"typ": "at+jwt"}}):
        assert await status(gateway, provider.token(nonce="x", **plain | mark)) == 200, mark


async def test_cached_tokens_follow_a_reload_that_adds_changes_or_removes_the_block(
    gateway, engine, provider, tmp_path
):
    token = provider.token()

    async def status_after(*block):
        write_config(tmp_path, pool(), model(engine.url), *block)
        await runtime.reload()
        return (await gateway.chat(key=token)).status

    assert await status_after() == 401
    assert await status_after(jwt_block(provider)) == 200
    # An edit that leaves the issuer alone keeps its signing keys.
    provider.down.add("jwks")
    assert await status_after(jwt_block(provider, maps=MAPS.replace('"lab"', '"other"'))) == 401
    assert await status_after(jwt_block(provider, "rpm = 9", MAPS.replace('"nlp"', '"vision"'))) == 200
    assert [(key.rpm, key.owner.name) for key in await synthetic_keys()] == [(9, "ada")]
    assert [record.team for record in await gateway.records()] == ["nlp", "vision"]
    assert await status_after(jwt_block(provider).replace('"llmflow"', '"other"')) == 401
    assert await status_after(jwt_block(provider)) == 200
    provider.down.clear()
    assert await status_after() == 401
    assert await status_after(jwt_block(provider)) == 200
    assert await status_after(jwt_block(provider).replace(provider.issuer, f"{provider.issuer}v2")) == 401


async def test_a_key_that_is_replaced_under_its_kid_is_fetched_once_in_min_refresh(start, provider, clock):
    gateway = await start()
    assert await status(gateway, provider.token()) == 200
    provider.keys = [public_jwk(rsa_key("second"), "first")]
    clock.advance(61)
    tokens = [provider.token(rsa_key("second")), provider.token(rsa_key("forged"))]
    assert [await status(gateway, token) for token in tokens] == [200, 401]
    assert provider.calls["jwks"] == 2


async def test_a_flood_of_bad_tokens_is_logged_as_a_count(start, provider, caplog, monkeypatch):
    monkeypatch.setattr("proxy.auth.access_tokens.MAX_REFUSALS_LOGGED_PER_CHECK", 2)
    caplog.set_level("INFO")
    gateway = await start()
    tokens = gateway.gateway.authenticator.tokens
    await tokens.refresh()
    for _ in range(5):
        await tokens.find_caller("a.b.c")
    await tokens.refresh()
    assert caplog.text.count("refused an access token") == 2
    assert "refused 3 more access tokens" in caplog.text
