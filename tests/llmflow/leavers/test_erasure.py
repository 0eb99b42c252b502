import json
import time
from datetime import timedelta
from pathlib import Path

import pytest
from django.core.exceptions import ValidationError
from django.db import connection
from django.db.models import Sum
from django.utils import timezone

from accounts import audit, mail
from accounts.actor import Actor
from accounts.credentials import digest
from accounts.models import AuditEntry, AuditHead, Erasure, Invitation, Key, User
from accounts.scim.models import Resource
from accounts.services import addresses, keys, people, roles, suspension, tokens, tree
from budgets import services
from budgets.alerts import outbox
from budgets.asking import services as asking
from budgets.ledger import after_erasure, erased
from budgets.ledger.store import store
from budgets.models import Adjustment, Budget, Rollup, ScopeSpend, UsageRecord
from budgets.reports.scope_spend import with_spend
from llmflow.core import config
from llmflow.core.db import compaction
from llmflow.leavers import erasure
from proxy import runtime
from proxy.gateway import Gateway
from tests.accounts.scim.provider import ENTERPRISE
from tests.llmflow.console.conftest import Visitor
from tests.llmflow.leavers import searching
from tests.support.accounts import OPERATOR, api_client, make_key
from tests.support.mail import send_waiting
from tests.support.usage import record

FIRST_NAME, NAME, ADDRESS, SUBJECT = "zquill", "Zoë.Ørsted", "z.orsted@north.example", "00u7f3k9Xq2LmN"
SPEND = "/admin/spend?from=2020-01-01&to=2099-01-01&group_by=org,team,model"


@pytest.fixture
def leaver(cast, idp):
    """Someone who has left a trace wherever one can. `needles` is all that they could be found by."""
    claims = {"sub": SUBJECT, "preferred_username": FIRST_NAME, "email": ADDRESS, "email_verified": True}
    profile = {"name": {"givenName": "Zoë", "familyName": "Ørsted"}, "emails": [{"value": ADDRESS}]}
    idp.scim.group("lab", scim_id := idp.scim.user(FIRST_NAME, externalId=SUBJECT, **profile))
    idp.scim.user("student", **{ENTERPRISE: {"manager": {"value": scim_id, "displayName": "Zoë Ørsted"}}})
    idp.browser().sign_in(**claims)
    assert idp.call(**claims) == "nlp"
    idp.scim.change(f"Users/{scim_id}", {"op": "replace", "path": "userName", "value": NAME})
    user = User.objects.get(name=NAME)
    roles.grant_role(OPERATOR, user, "team_admin", cast.nlp)
    actor, synthetic = Actor.for_user(user, request_id="req_of_theirs"), user.keys.get()
    own, user.secret = keys.create_key(actor, team=cast.nlp, owner=user, name="Zoë's laptop")
    teams, _ = keys.create_key(actor, team=cast.nlp, name=f"made by {NAME.upper()}")
    suspension.suspend_key(OPERATOR, teams, f"Ask {ADDRESS}, or Zoë Ørsted.")
    tokens.create_token(actor, user, name="zoë at home")
    for kind, name in [("user", f"nlp/{NAME}"), ("key", synthetic.id), ("team", "nlp")]:
        services.set_budget(OPERATOR, kind=kind, name=name, period="month", max_cost=1)
    spent = f"The budget of user nlp/{NAME} is spent."
    user.records = lambda: [
        *(record(key=key.id, user_id=user.pk, cost=10**9, prompt_tokens=7) for key in (own, synthetic)),
        record(key=synthetic.id, user_id=user.pk, outcome="refused", status=429, error_message=spent),
        record(key=own.id, user_id=user.pk, outcome="refused", status=404, model=FIRST_NAME, pool=""),
    ]
    store(user.records())
    outbox.raise_alerts(with_spend(Budget.objects.all(), timezone.now()), ["webhook"])
    asking.ask(Actor.for_user(user), Budget.objects.get(kind="team"), amount=1, reason="Zoë's thesis")
    for author, scope, reason in [
        (NAME, "team:nlp", f"For {NAME}"),
        ("root", f"user:nlp/{user.pk}", "Zoë was ill"),
    ]:
        whose = {"org": "north", "team": "nlp", "key": synthetic.id, "user_id": user.pk, "cost": 0}
        days = {"day": timezone.now().date(), "booked_on": timezone.now().date()}
        said = {"reason": reason, "created_by": author, "correction": f"adj-{scope[:4]}"}
        Adjustment.objects.create(scope=scope, **said, **whose, **days)
    idp.browser().sign_in(**claims | {"sub": "second", "preferred_username": "member"})
    later = timezone.now() + timedelta(days=1)
    Invitation.objects.create(
        address=ADDRESS, team=cast.chem, role="member", secret_hash="1", expires_at=later
    )
    mail.queue([user, "lead@north.example"], f"{NAME} asks for more", f"Write to {ADDRESS}.", once="ask")
    user.claims, user.synthetic = claims, synthetic.id
    user.needles = [FIRST_NAME, "Zoë", "Ørsted", ADDRESS, SUBJECT, scim_id, synthetic.id[4:], "req_of_theirs"]
    return user


def test_after_an_erasure_nothing_names_them_totals_stand_and_an_old_head_verifies(
    leaver, master, idp, django_capture_on_commit_callbacks
):
    issued = int(time.time())
    head, totals, running = audit.verify(), master.get(SPEND).getvalue(), leaver.records()
    assert set().union(*searching.in_database(leaver.needles).values()) == set(leaver.needles)

    with django_capture_on_commit_callbacks(execute=True):
        answer = master.post(f"/admin/users/{NAME}/erase").json()
    assert searching.in_database(leaver.needles) == {}
    assert json.loads(totals)["data"] and master.get(SPEND).getvalue() == totals
    assert audit.verify(head).number > head.number
    assert not Key.objects.filter(secret_hash=digest(leaver.secret)).exists()

    store(running)
    assert idp.call(**leaver.claims, iat=issued) is None
    assert searching.in_database(leaver.needles) == {}
    key = erased.erased_key_id(leaver.pk)
    assert ScopeSpend.objects.get(scope=f"key:{key}").cost == 2 * 10**9
    with idp.relay.running():
        send_waiting()
    assert idp.relay.subjects() == [("lead@north.example", f"{answer['name']} asks for more")]

    assert idp.call(**leaver.claims, iat=issued + 60) == "nlp"
    assert Key.objects.get(pk=leaver.synthetic).owner != leaver
    assert master.post("/admin/users", {"name": answer["name"]}).status_code == 400
    with pytest.raises(ValidationError, match="was erased"):
        people.rename_user(OPERATOR, leaver, "back again")


@pytest.mark.long
@pytest.mark.django_db(transaction=True)
def test_no_page_names_an_erased_person(leaver, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "running", Gateway(config.current(), tmp_path / "data"))
    operator = Visitor()

    def get(path):
        response = operator.client.get(path)
        assert response.status_code < 500, path
        return response.getvalue().decode()

    assert searching.found_in(get("/console/audit"), leaver.needles)
    assert operator.post(f"people/{NAME}/erase", name="someone else").status_code == 400
    erased_page = operator.post(f"people/{NAME}/erase", name=NAME.lower())["Location"]
    found, pages = searching.in_pages(get, leaver.needles, erased_page)
    assert found == {} and pages > 100


@pytest.mark.django_db(transaction=True)
def test_finishing_clears_the_files_and_the_records_that_another_replica_was_storing(leaver, monkeypatch):
    is_sqlite = connection.vendor == "sqlite"
    if is_sqlite:
        # Some builds of SQLite zero what is deleted, and most do not.
        connection.cursor().execute("PRAGMA secure_delete=OFF")
    erasure.erase(OPERATOR, leaver)
    with monkeypatch.context() as patch:
        patch.setattr(erased, "erased_among", lambda user_ids: set())
        store(leaver.records())
    assert after_erasure.unfinished(timezone.now()) == []

    after_erasure.finish(after_erasure.unfinished(timezone.now() + after_erasure.SETTLE))
    assert searching.in_database(leaver.needles) == {}
    assert Erasure.objects.get().finished_at
    for table in (UsageRecord.objects, Rollup.objects.filter(span="month")):
        assert table.aggregate(Sum("cost"))["cost__sum"] == 4 * 10**9
    if is_sqlite:
        path = Path(connection.settings_dict["NAME"])
        assert searching.in_files(path.parent.glob(f"{path.name}*"), leaver.needles) == {}
        assert compaction.rebuilds.seconds_since_last() < float("inf")


def test_erasure_leaves_what_only_resembles_their_name(cast):
    """They share a name with a role, a team and a project, and others had it before and after them."""
    people.rename_user(OPERATOR, cast.member, "earlier")
    roles.grant_role(OPERATOR, user := people.create_user(OPERATOR, "member"), "member", cast.nlp)
    people.rename_user(OPERATOR, user, "nlp")
    tree.create_project(OPERATOR, cast.nlp, "nlp")
    for name in ("member", "nlp-lead", "nlp@north.example", "ann nlp"):
        roles.grant_role(OPERATOR, other := people.create_user(OPERATOR, name), "member", cast.nlp)
        make_key(owner=other, name=f"of {name}")
        services.set_budget(OPERATOR, kind="user", name=f"nlp/{name}", period="day", max_cost=1)
    columns = ("number", "action", "target", "before", "after")
    before, names = (
        list(AuditEntry.objects.order_by("number").values(*columns)),
        set(Key.objects.values_list("name")),
    )
    assert erasure.namesakes(user) == [
        "the person member",
        "the name of the team: nlp",
        "the name of the project: nlp",
    ]

    erasure.erase(OPERATOR, user)
    changed = [
        old["action"] for old in before if AuditEntry.objects.values(*columns).get(pk=old["number"]) != old
    ]
    assert changed == ["user.created", "user.role_granted", "user.renamed"]
    assert set(Key.objects.values_list("name")) == names


def test_a_common_name_is_left_in_an_organisation_that_the_person_was_never_in(cast):
    roles.grant_role(OPERATOR, user := people.create_user(OPERATOR, "ada"), "member", cast.nlp)
    addresses.prove(OPERATOR, user, ADDRESS, None)
    roles.remove_role(OPERATOR, user, "member", cast.nlp)
    made = [make_key(team, name=f"ada-002, ask {ADDRESS}")[0] for team in ("vision", "chem")]
    erasure.erase(OPERATOR, user)
    expected = [f"{user}-002, ask {user}", f"ada-002, ask {user}"]
    assert [Key.objects.get(pk=key.pk).name for key in made] == expected
    assert [AuditEntry.objects.get(target=key.pk).after["name"] for key in made] == expected


def test_erasure_leaves_a_manager_who_has_the_same_full_name(idp):
    managers = [idp.scim.user(login, displayName="Wei Zhang") for login in ("wz1", "wz2")]
    for manager in managers:
        idp.scim.user(
            f"of-{manager}", **{ENTERPRISE: {"manager": {"value": manager, "displayName": "Wei Zhang"}}}
        )
    erasure.erase(OPERATOR, User.objects.get(name="wz1"))
    left = [each.document.get(ENTERPRISE, {}).get("manager") for each in Resource.objects.all()]
    assert [manager["value"] for manager in left if manager] == managers[1:]


def test_erasure_breaks_no_link_in_mail_that_waits(idp):
    link = "https://llm.example/console/invitation/x-llm_y"
    mail.queue([ADDRESS], "Invited", f"From llm: {link}", once="invited")
    erasure.erase(OPERATOR, people.create_user(OPERATOR, "llm"))
    with idp.relay.running():
        send_waiting()
    assert idp.relay.links_to(ADDRESS) == [link]


def _swap_voucher(number):
    voucher = AuditEntry.objects.filter(action=audit.VOUCHER).latest("number")
    entry = AuditEntry.objects.get(pk=number)
    entry.target = "someone else"
    voucher.after["digests"][str(number)] = entry.compute_digest(f"rewritten {entry.digest}", "a guessed key")
    entry.save()
    voucher.save()


FORGERIES = {
    "edit a rewritten entry": lambda number, old: AuditEntry.objects.filter(pk=number).update(target="other"),
    "put the name back": lambda number, old: old.save(),
    "change its old digest": lambda number, old: AuditEntry.objects.filter(pk=number).update(digest="0" * 64),
    "edit the voucher to match": lambda number, old: _swap_voucher(number),
    "empty the voucher": lambda number, old: AuditEntry.objects.filter(action=audit.VOUCHER).update(
        after=None
    ),
    "delete the voucher": lambda number, old: AuditEntry.objects.filter(action=audit.VOUCHER).delete(),
}


@pytest.mark.parametrize("forge", FORGERIES.values(), ids=FORGERIES)
def test_a_voucher_lets_nobody_alter_the_log(db, forge):
    user = people.create_user(OPERATOR, "ada")
    old = AuditEntry.objects.get()
    erasure.erase(OPERATOR, user)
    forge(old.number, old)
    with pytest.raises(audit.BrokenChain):
        audit.verify()


def test_the_secret_key_does_not_confirm_a_guessed_name(db):
    erasure.erase(OPERATOR, people.create_user(OPERATOR, "ada"))
    guess = AuditEntry.objects.get(action="user.created")
    guess.target, guess.after = "ada", {"name": "ada"}
    for guess.request_id in ["", *AuditEntry.objects.values_list("request_id", flat=True)]:
        assert guess.compute_digest("") != guess.digest


def test_an_altered_entry_is_not_vouched_for_until_a_new_chain_covers_it(db):
    admin, user = people.create_user(OPERATOR, "grace"), people.create_user(OPERATOR, "ada")
    roles.grant_role(OPERATOR, admin, "proxy_admin")
    head = AuditHead.objects.get()
    AuditEntry.objects.filter(target="ada").update(surface="scim")
    with pytest.raises(ValidationError, match=r"Nothing was erased.*entry 2"):
        erasure.erase(OPERATOR, user)
    assert not User.objects.get(name="ada").disabled

    audit.begin_new_chain(OPERATOR)
    erasure.erase(Actor.for_user(admin), user)
    erasure.erase(OPERATOR, admin)
    audit.verify(head)
    assert searching.in_database(["grace", '"ada"']) == {}
    AuditEntry.objects.filter(number=1).update(target="someone else")
    with pytest.raises(audit.BrokenChain):
        audit.verify()


def test_a_person_downloads_all_that_is_theirs_with_no_secret_and_nothing_of_others(
    leaver, cast, master, idp
):
    idp.browser().sign_in(sub="a-stranger", preferred_username=NAME)
    assert searching.in_database(["a-stranger"])
    others, _ = make_key(owner=cast.member)
    own = api_client(tokens.create_token(OPERATOR, leaver)[1])
    text = own.get(f"/admin/users/{NAME}/data").getvalue().decode()
    held = json.loads(text)
    assert searching.found_in(text, leaver.needles) == set(leaver.needles)
    assert held.keys() >= {
        "user",
        "address",
        "identity",
        "session",
        "resource",
        "invitation",
        "mail",
        "budget",
    }
    assert (len(held["key"]), len(held["usage_record"])) == (2, 4)
    assert {"nlp"} == {binding["team"] for binding in held["role_binding"]}
    assert not searching.found_in(
        text, [digest(leaver.secret), "_hash", "password", "sealed", others.id, "a-stranger"]
    )
    master.get(f"/admin/users/{NAME}/data").getvalue()
    assert AuditEntry.objects.get(action="user.data_downloaded").actor == "master key"
