import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import OperationalError, connection

from accounts.models import AuditEntry, Organisation, RoleBinding, Team, User
from accounts.scim import reconcile
from accounts.services.roles import grant_role
from tests.accounts.scim.people import roles_of
from tests.accounts.scim.provider import listed, op, refusal, scim_block
from tests.support.accounts import OPERATOR

MEMBER, LEAD = ("member", "nlp", "scim"), ("team_admin", "nlp", "scim")


@pytest.fixture
def remap(configure, tmp_path):
    return lambda mappings: configure(scim_block(tmp_path, mappings))


def test_roles_follow_membership_and_leave_those_granted_by_hand(idp):
    ada = idp.user("ada")
    grant_role(OPERATOR, User.objects.get(), "member", Team.objects.get(name="nlp"))
    by_hand = ("member", "nlp", "manual")

    lab, leads = idp.group("LAB nlp", ada), idp.group("Lab NLP Leads", ada)
    assert roles_of("ada") == {by_hand, MEMBER, LEAD}

    idp.change(f"Groups/{lab}", op("remove", "members", listed(ada)))
    assert roles_of("ada") == {by_hand, LEAD}

    idp.send("DELETE", f"Groups/{leads}")
    assert roles_of("ada") == {by_hand}


def test_roles_go_with_deactivation_and_return_after_it(idp):
    ada = idp.user("ada", active=False)
    idp.group("Lab NLP", ada)
    for active, expected in [(False, set()), (True, {MEMBER}), (False, set())]:
        idp.change(f"Users/{ada}", op("replace", "active", active))
        assert roles_of("ada") == expected


def test_renaming_a_group_changes_what_it_gives_at_every_depth(idp):
    outer = idp.group("Lab NLP", idp.group("Students", idp.user("ada")))
    idp.change(f"Groups/{outer}", op("replace", "displayName", "Lab NLP Leads"))
    assert roles_of("ada") == {LEAD}


def test_nested_groups_are_expanded_through_a_cycle(idp):
    inner = idp.group("Students", idp.user("ada"))
    middle = idp.group("Researchers", inner, idp.user("bob"))
    lab = idp.group("Lab NLP", middle)
    idp.change(f"Groups/{inner}", op("add", "members", listed(lab, inner)))
    assert roles_of("ada") == roles_of("bob") == {MEMBER}

    idp.change(f"Groups/{middle}", op("remove", "members", listed(inner)))
    assert (roles_of("ada"), roles_of("bob")) == (set(), {MEMBER})

    idp.send("DELETE", f"Groups/{middle}")
    assert roles_of("bob") == set()


def test_a_role_stays_while_any_group_gives_it(idp):
    ada = idp.user("ada")
    lab = idp.group("Lab NLP", ada, idp.group("Students", ada))
    idp.change(f"Groups/{lab}", op("remove", "members", listed(ada)))
    assert roles_of("ada") == {MEMBER}


def test_a_leading_slash_is_ignored_but_paths_stay_distinct(idp, remap):
    active = remap('group "lab" { team = "nlp" }\ngroup "/a/admins" { team = "chem" }')
    for name, group in {"ada": "/lab", "bob": "lab", "cyd": "/a/admins", "dee": "/b/admins"}.items():
        idp.group(group, idp.user(name))
    expected = {("ada", "nlp"), ("bob", "nlp"), ("cyd", "chem")}
    assert set(RoleBinding.objects.values_list("user__name", "team__name")) == expected

    RoleBinding.objects.all().delete()
    reconcile.reconcile_all(active)
    assert set(RoleBinding.objects.values_list("user__name", "team__name")) == expected


def test_start_up_applies_a_changed_configuration(idp, remap, configure):
    idp.group("Lab NLP", idp.group("Students", idp.user("ada")))

    reconcile.reconcile_all(remap('group "Lab NLP" { team = "vision" }'))
    assert roles_of("ada") == {("member", "vision", "scim")}

    reconcile.reconcile_all(configure())
    assert roles_of("ada") == set()


def test_a_missing_team_is_logged_and_not_created(idp, remap, caplog):
    active = remap('group "Optics" { team = "optics" }')
    idp.group("Optics", idp.user("ada"))
    reconcile.reconcile_all(active)
    assert "team optics is missing" in caplog.text
    assert roles_of("ada") == set()

    Team.objects.create(name="optics", org=Organisation.objects.get(name="north"))
    reconcile.reconcile_all(active)
    assert roles_of("ada") == {("member", "optics", "scim")}


def test_a_change_reconciles_only_the_people_it_affects(idp):
    lab = idp.group("Lab NLP", idp.user("ada"))
    RoleBinding.objects.all().delete()
    idp.change(f"Groups/{lab}", op("add", "members", listed(idp.user("bob"))))
    assert (roles_of("ada"), roles_of("bob")) == (set(), {MEMBER})


def test_a_push_interrupted_between_batches_is_finished_by_its_retry(idp, monkeypatch):
    monkeypatch.setattr(reconcile, "BATCH_SIZE", 2)
    lab = idp.group("Lab NLP")
    add = op("add", "members", listed(*(idp.user(f"user{number}") for number in range(5))))

    def lose_the_database(*_):
        raise OperationalError

    with monkeypatch.context() as broken:
        broken.setattr(reconcile, "catch_up", lose_the_database)
        assert refusal(idp.patch(f"Groups/{lab}", add)) == (503, None)
    assert RoleBinding.objects.count() == 2

    idp.change(f"Groups/{lab}", add)
    assert RoleBinding.objects.count() == 5


@pytest.mark.django_db(transaction=True)
def test_replicas_that_start_together_grant_each_role_once(idp, remap, monkeypatch):
    monkeypatch.setattr(reconcile, "BATCH_SIZE", 3)
    idp.group("Optics", *(idp.user(f"user{number}") for number in range(12)))
    active, together = remap('group "Optics" { team = "chem" }'), threading.Barrier(4)

    def start(_):
        together.wait(10)
        try:
            reconcile.reconcile_all(active)
        finally:
            connection.close()

    with ThreadPoolExecutor(4) as replicas:
        list(replicas.map(start, range(4)))

    assert RoleBinding.objects.count() == AuditEntry.objects.filter(action="user.role_granted").count() == 12
