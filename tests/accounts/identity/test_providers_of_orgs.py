import html
import re
from urllib.parse import urlsplit

import pytest
import time_machine
from django.db import transaction
from django.test import Client
from django.utils import timezone

from accounts.changes import Change, changed
from accounts.identity import claims_seen, provider
from accounts.identity.models import ClaimsSeen
from accounts.models import Organisation, User
from accounts.services import roles, tokens, tree
from llmflow.admin_work import gate
from llmflow.core import config
from llmflow.core.config.secret_checks import secret_problems
from llmflow.core.config.warnings import warnings
from llmflow.core.db.queries import run_query
from llmflow.doctor.dependencies import check_identity
from proxy import runtime
from proxy.declared.apply import apply
from tests.accounts.identity.test_reach import NORTHS, SOUTHS, by_hand, call, push, pushed, sign_in
from tests.accounts.identity.test_sso import Browser, reason
from tests.accounts.scim.provider import Provider
from tests.support.accounts import OPERATOR, api_client
from tests.support.clock import eventually
from tests.support.configuration import write_config
from tests.support.oidc import public_jwk, rsa_key
from tests.support.providers import SECRET, TOP, org_block, scim_token


def test_a_file_that_lets_a_provider_out_of_its_organisation_is_refused(tmp_path):
    south = org_block(tmp_path, "south", "chem", "https://south.example")
    north = org_block(tmp_path, "north", "nlp", "https://north.example")
    leads = 'role = "team_admin"\nteam = "nlp"'
    for old, new, message in [
        (leads, 'role = "proxy_viewer"', "proxy_viewer needs the top-level sso block"),
        (leads, 'role = "org_admin"\norg = "south"', 'and not in "south"'),
        (leads, 'role = "member"\nteam = "chem"', 'team "chem" is in org "south"'),
        ('team  = "nlp"', 'team = "chem"', 'team "chem" is in org "south"'),
        ('{ team = "nlp" }', '{ team = "chem" }', 'team "chem" is in org "south"'),
        ('["north.example"]', '["@SOUTH.example"]', "already a domain of org"),
        ('["north.example"]', '["*.north.example"]', "must be a domain"),
        ("https://north.example", "https://south.example", "same issuer and audience"),
        (SECRET, "", "client_secret_file is required"),
        ("north.token", "south.token", "has the same token"),
    ]:
        path = write_config(tmp_path, south, north.replace(old, new), base='cache_isolation = "none"')
        with pytest.raises(config.ConfigError, match=re.escape(message)):
            config.load(path, secret_problems)


def test_a_provider_without_domains_gets_a_warning(configure, tmp_path):
    north = org_block(tmp_path, "north", "nlp", "https://north.example")
    south = org_block(tmp_path, "south", "chem", "https://south.example").replace('"south.example"', "")
    assert not list(warnings(configure(north.replace(SECRET, ""), base=TOP)))
    found = " ".join(problem.message for problem in warnings(configure(north, south, base=TOP)))
    assert 'org "south" has no domains' in found


def test_the_sign_in_page_finds_the_provider_from_an_address_or_a_list(institutions, configure, tmp_path):
    south = org_block(tmp_path, "south", "chem", institutions.south.issuer)
    south = south.replace('"south.example"', '"south.example", "chem.north.example", "süd.example"')
    configure(base=institutions.file(south=south, own=""))
    client = Client()
    page = client.get("/admin/login?next=/console/keys", follow=True).text
    assert re.findall(r'href="/admin/login\?org=(\w+)&amp;next=/console/keys"', page) == ["north", "south"]
    for typed, org in {
        " Ada@North.Example ": "north",
        "Ada L <ada@students.north.example>": "north",
        "ada@chem.north.example": "south",
        "ada@SÜD.example": "south",
        "ada@notnorth.example": None,
        "ada": None,
    }.items():
        answer = client.post("/console/sign-in", {"address": typed})
        assert answer.get("Refresh") == (org and f"0; url=/admin/login?org={org}&next=/console/"), typed
        assert answer.status_code == (200 if org else 400)
    assert client.get("/admin/login?org=nowhere").status_code == 404


def test_a_refusal_offers_another_account_at_the_same_provider(institutions):
    browser = sign_in(institutions, "south", "sam", SOUTHS, groups=[])
    link = urlsplit(re.search(r'href="([^"]*)">Use another account', reason(browser.answer))[1])
    onward = browser.get(f"{link.path}?{link.query}")["Location"]
    assert onward.startswith(institutions.south.issuer) and "prompt=login" in onward


def test_a_code_that_was_sent_to_another_provider_signs_nobody_in(institutions):
    at_south, at_north = Browser(institutions.south, "south"), Browser(institutions.north, "north")
    from_south = at_south.leave()
    assert at_north.come_back(at_north.leave() | {"code": from_south["code"]}).status_code == 400
    assert "used already" in reason(at_south.come_back(from_south), 400)


def test_a_sign_in_that_only_changes_groups_is_announced(institutions, monkeypatch):
    sam, announced = sign_in(institutions, "north", "sam", NORTHS).person, []
    monkeypatch.setattr(transaction, "on_commit", lambda function: function())
    monkeypatch.setattr(changed, "send", lambda sender, change: announced.append(change))
    sign_in(institutions, "north", "sam", NORTHS, groups=[])
    assert Change("user", str(sam.pk)) in announced


def test_a_provider_follows_its_organisation_through_a_rename(institutions, configure, tmp_path):
    sam, browser = pushed("north", "sam", NORTHS), sign_in(institutions, "north", "sam", NORTHS)
    before = config.current()
    renamed = org_block(
        tmp_path, "boreal", "nlp", institutions.north.issuer, home="north", extra='renamed_from = "north"'
    )
    apply(after := configure(base=institutions.file(north=renamed)))
    # The first is a replica that has not reloaded yet.
    for active, name in ((before, "north"), (after, "boreal")):
        config.activate(active)
        institutions.boreal = institutions.north
        assert sorted(browser.roles) == ["member", "team_admin"]
        assert sign_in(institutions, "north", "sam", NORTHS).person == sam
        assert call(institutions, name, "sam", NORTHS).org == "boreal"
        assert push("north", "sam", NORTHS).status_code == 409
        assert Provider(scim_token("north")).get("Users").json()["totalResults"] == 1


def test_a_provider_ends_with_its_block_or_its_organisation(institutions, configure):
    north, south = (sign_in(institutions, org, "sam", f"sam@{org}.example") for org in ("north", "south"))
    configure(base=institutions.file(north='org "north" { share = 0.25 }'))
    assert north.who is None and south.who
    assert push("north", "ada", NORTHS).status_code == 401
    tree.disable_org(OPERATOR, Organisation.objects.get(name="south"))
    assert south.who is None
    assert push("south", "ada", SOUTHS).status_code == 403
    assert south.get("/admin/login?org=south").status_code == 404


def test_doctor_tries_each_provider(institutions):
    institutions.south.down.add("discovery")
    findings = check_identity(config.current())
    failed = {finding.subject for finding in findings if " answered 503" in finding.message}
    assert failed == {"sso of south", "jwt of south"}
    assert institutions.north.calls["jwks"] == 2


def test_an_organisations_admin_sees_the_claims_that_its_provider_sent(institutions):
    sign_in(institutions, "north", "sam", NORTHS, groups=["lab", "choir"], birthdate="1999-01-01")
    sign_in(institutions, "north", "kim", "kim@north.example", sub="s-kim", groups=["Lab", "<b>\0"])
    sign_in(institutions, "south", "sam", SOUTHS)
    roles.grant_role(OPERATOR, head := by_hand("head"), "org_admin", Organisation.objects.get(name="north"))
    admin = api_client(secret := tokens.create_token(OPERATOR, head)[1])
    kim, sam = admin.get("/admin/sign-ins").json()["data"]
    assert (sam["user"], sam["claims"]["groups"]) == ("sam@north", ["lab", "choir"])
    assert sam["claims"]["birthdate"] is None
    assert [(role["value"], role["role"], role["team"]) for role in sam["roles"]] == [
        ("lab", "team_admin", "nlp")
    ]
    assert (kim["user"], kim["roles"]) == (None, []) and "no role" in kim["refusal"]
    (console := Client()).post("/console/sign-in", {"secret": secret})
    assert html.escape("<b>") in console.get(f"/console/sign-ins/{ClaimsSeen.objects.get(name='kim')}").text
    assert console.get(f"/console/sign-ins/{ClaimsSeen.objects.get(org__name='south').pk}").status_code == 404
    with time_machine.travel(timezone.now() + claims_seen.LIFETIME):
        assert admin.get("/admin/sign-ins").json()["data"] == []


async def test_old_claims_are_deleted_though_nobody_signs_in(start_gateway):
    await start_gateway()
    for name, age in (("old", 1), ("recent", 0.9)):
        at = timezone.now() - claims_seen.LIFETIME * age
        await run_query(ClaimsSeen(pk=name, at=at, claims={}, roles=[]).save)
    await claims_seen.job().work()
    assert await run_query(lambda: ClaimsSeen.objects.get().pk) == "recent"


def test_strangers_claims_are_bounded_and_a_like_token_writes_nothing(institutions, monkeypatch):
    monkeypatch.setattr(claims_seen, "MAX_UNLINKED", 2)
    for number in range(3):
        sign_in(institutions, "north", f"guest{number}", "", sub=f"s{number}", groups=[])
    assert sorted(ClaimsSeen.objects.values_list("name", flat=True)) == ["guest1", "guest2"]
    call(institutions, "north", "sam", NORTHS)
    first = User.objects.get().claims_seen.get().at
    call(institutions, "north", "sam", NORTHS)
    assert User.objects.get().claims_seen.get().at == first


async def test_a_provider_that_hangs_holds_up_no_other(start_gateway, providers, monkeypatch):
    monkeypatch.setattr(provider, "MAX_WAITING", 10)
    providers.south.answering.clear()
    gateway = await start_gateway(base=providers.file())
    anonymous = {"headers": {"authorization": ""}}
    stuck = [gateway.get("/admin/login?org=south", **anonymous) for _ in range(12)]
    token = gateway.get("/v1/models", key=providers.south.token())
    await eventually(lambda: sum(reply.status == 503 for reply in stuck) == 2)
    assert (await gateway.get("/admin/login?org=north", **anonymous)).status == 302
    assert (await gateway.get("/console/sign-in", **anonymous)).status == 200
    assert (await gateway.get("/v1/models", key=providers.north.token())).status == 200
    assert (sum(reply.status is None for reply in stuck), token.status) == (10, None)
    providers.south.answering.set()
    assert sorted([(await reply).status for reply in stuck]) == [302] * 10 + [503] * 2
    assert (await token).status == 200
    await eventually(
        lambda: not any((gate.queue.total.open, gate.queue.total.begun, gate.queue.total.running))
    )


async def test_a_token_is_checked_with_its_own_providers_keys_as_of_the_last_reload(
    start_gateway, providers, tmp_path
):
    providers.south.keys = [public_jwk(rsa_key("second"), "first")]
    gateway = await start_gateway(base=providers.file())
    norths, souths = providers.north.token(), providers.south.token(rsa_key("second"))
    forged = providers.north.token(iss=providers.south.issuer)

    async def statuses():
        return [(await gateway.get("/v1/models", key=token)).status for token in (norths, souths, forged)]

    assert await statuses() == [200, 200, 401]
    names = await run_query(lambda: sorted(User.objects.values_list("name", flat=True)))
    assert names == ["ada@north", "ada@south"]
    write_config(tmp_path, base=providers.file(north='org "north" {\nshare = 0.25\nteam "nlp" {}\n}'))
    await runtime.reload()
    assert await statuses() == [401, 200, 401]
