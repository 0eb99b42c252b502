import errno
from datetime import timedelta
from zipfile import ZipFile

import pytest
from django.core.management import CommandError
from django.db import connection, connections

from accounts import audit, credentials
from accounts.models import AuditEntry, AuditHead, Key, RoleBinding, RotationSchedule, Team, User
from accounts.models.keys import UNKNOWN_HOLDERS, Reach
from accounts.scim.access import provider_actor
from accounts.scim.models import Membership, Resource
from accounts.scim.reconcile import reconcile_all
from accounts.scim.services import groups, users
from accounts.services import (
    front_ends,
    keys,
    offboarding,
    people,
    provider_groups,
    roles,
    rotation,
    suspension,
    tokens,
    tree,
)
from budgets.ledger import Ledger, Record
from llmflow.core import config, files
from llmflow.core.db.connections import using_database
from llmflow.core.db.migrations import missing_migrations
from llmflow.leavers import erasure
from tests.support.accounts import OPERATOR, make_key
from tests.support.configuration import ROTATION
from tests.support.databases import command, migrate, restart
from tests.support.redis import running_redis

pytestmark = pytest.mark.long

SCIM = """
scim {
  token_file = "engine.key"
  group "lab" {
    team = "nlp"
    role = "member"
  }
}
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "backups/llmflow.zip"


def fill():
    migrate()
    tree.create_declared(OPERATOR, config.current())
    return people.create_user(OPERATOR, "ann")


def names():
    return sorted(User.objects.values_list("name", flat=True))


def refused(reason, *arguments):
    with pytest.raises(CommandError, match=reason):
        command(*arguments)


def test_each_backup_replaces_the_last_and_restores_with_its_key_head_and_spool(
    install, vendor, file, monkeypatch
):
    folder = install(vendor)
    fill()
    command("backup", file)
    people.create_user(OPERATOR, "bob")
    ledger = Ledger(folder / "spool", config.current().store)
    assert ledger.reserve()
    ledger.append(Record(id="unstored", org="north", team="nlp", key="key", endpoint="chat"))
    spool = {path.name: path.read_bytes() for path in (folder / "spool").iterdir()}
    (file.parent / "llmflow.zip.draft-of-a-killed-run").mkdir()
    connection.cursor().execute("CREATE TABLE budgets_copy_of_an_operator (id integer)")
    live, verify = connection.settings_dict, audit.verify

    def verify_while_another_writes():
        head = verify()
        with using_database(live):
            people.create_user(OPERATOR, "meanwhile")
        return head

    with monkeypatch.context() as patch:
        patch.setattr(audit, "verify", verify_while_another_writes)
        head = command("backup", file)
    ledger.spool.close()
    assert [(path, path.stat().st_mode & 0o777) for path in file.parent.iterdir()] == [(file, 0o600)]

    def no_room(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    people.create_user(OPERATOR, "eve")
    with monkeypatch.context() as patch:
        patch.setattr(files, "sync", no_room)
        refused("the disk is full", "backup", file)
    assert list(file.parent.iterdir()) == [file]

    restored = install(vendor, name="second")
    command("restore", file)
    restart()
    assert names() == ["ann", "bob"]
    assert {path.name: path.read_bytes() for path in (restored / "spool").iterdir()} == spool
    people.create_user(OPERATOR, "newcomer")
    command("audit", "verify", "--head", head)
    assert [path for path in restored.rglob("*") if path.stat().st_mode & 0o077] == []


def test_a_database_is_replaced_only_when_told_and_unused_and_withdrawn_access_stays_so(
    install, vendor, file
):
    install(vendor)
    ann, bob, nlp = fill(), people.create_user(OPERATOR, "bob"), Team.objects.get(name="nlp")
    (kept, _), (leaked, _), (rotated, _) = make_key(), make_key(), make_key()
    token, _ = tokens.create_token(OPERATOR, ann)
    for role in ("team_admin", "viewer"):
        roles.grant_role(OPERATOR, ann, role, nlp)
    command("backup", file)
    keys.revoke_key(OPERATOR, leaked)
    rotation.rotate_key(OPERATOR, rotated)
    suspension.suspend_key(OPERATOR, kept)
    tokens.revoke_token(OPERATOR, token)
    roles.remove_role(OPERATOR, ann, "team_admin", nlp)
    people.disable_user(OPERATOR, bob)
    people.create_user(OPERATOR, "later")
    live = set(Key.objects.live().values_list("pk", "secret_hash"))

    refused("holds data", "restore", file)
    other = connections["default"].copy()
    other.cursor().execute("SELECT count(*) FROM accounts_user").fetchall()
    refused("in use", "restore", file, "--overwrite")
    other.close()
    assert "later" in names()

    command("restore", file, "--overwrite")
    assert names() == ["ann", "bob"]
    assert set(Key.objects.live().values_list("pk", "secret_hash")) == live
    assert {pk for pk, _ in live} == {kept.pk, rotated.pk}
    assert (ann.tokens.live().count(), User.objects.get(name="bob").disabled) == (0, True)
    assert [binding.role for binding in RoleBinding.objects.all()] == ["viewer"]
    assert Key.objects.get(pk=kept.pk).suspended_at
    audit.verify()


def test_a_front_end_does_not_get_back_the_reach_or_signing_secret_that_it_lost(install, file):
    install("sqlite")
    fill()
    front_ends.mark(OPERATOR, key := make_key()[0])
    front_ends.new_signing_secret(OPERATOR, key)
    command("backup", file)
    front_ends.mark(OPERATOR, key, Reach.ORG)
    secret = front_ends.new_signing_secret(OPERATOR, key)
    command("restore", file, "--overwrite")
    key = Key.objects.get(pk=key.pk)
    assert (key.reach, key.signing_secret) == (Reach.ORG, secret)


def test_a_secret_that_was_on_its_way_to_vault_and_then_rotated_out_stays_out(install, file, monkeypatch):
    install("sqlite", ROTATION)
    ann, vault = fill(), {}
    monkeypatch.setattr(rotation, "write_secret", lambda target, secret, _: vault.update({target: secret}))
    (key, _), (unscheduled, _) = make_key(), make_key()
    for each in (key, unscheduled):
        periods = {"every": timedelta(days=30), "grace_period": timedelta(hours=1)}
        rotation.schedule_rotation(OPERATOR, each, target=f"vault:secret/keys/nlp/{each}#key", **periods)
        rotation.rotate_key(OPERATOR, each)
    Key.objects.update(secret_given_to=ann)
    command("backup", file)
    rotation.clear_schedule(OPERATOR, unscheduled)
    latest = rotation.rotate_key(OPERATOR, key)
    Key.objects.filter(pk=key.pk).update(secret_given_to=people.create_user(OPERATOR, "later"))

    command("restore", file, "--overwrite")
    assert [rotation.rotate_if_due(OPERATOR, due) for due in rotation.due_keys(9)] == [True]
    key.refresh_from_db()
    assert list(vault.values()) == [latest]
    assert (key.secret_hash, key.is_in_grace) == (credentials.digest(latest), False)
    assert (key.secret_given_to, RotationSchedule.objects.get().key) == (None, key)


def test_a_secret_whose_holder_the_backup_lacks_does_not_pass_for_its_owners_alone(install, file):
    install("sqlite")
    fill()
    key, _ = make_key()
    command("backup", file)
    secret = rotation.rotate_key(OPERATOR, key)
    Key.objects.update(secret_given_to=people.create_user(OPERATOR, "later"))
    command("restore", file, "--overwrite")
    assert Key.objects.get().holders_of(credentials.digest(secret)) == {UNKNOWN_HOLDERS}


def test_secrets_that_went_to_vault_before_an_upgrade_are_known_as_such(install):
    install("sqlite", ROTATION)
    fill()
    (key, _), (unscheduled, _) = make_key(), make_key()
    periods = {"every": timedelta(days=30), "grace_period": timedelta(hours=1)}
    rotation.schedule_rotation(OPERATOR, key, target="vault:secret/keys/nlp/app#key", **periods)
    rotation.rotate_key(OPERATOR, key)
    rotation.clear_schedule(OPERATOR, key)
    for each in (key, unscheduled):
        rotation.rotate_key(OPERATOR, each)
    command("migrate", "accounts", "0019")
    command("migrate")
    marks = Key.objects.values_list("secret_shared_with", "previous_secret_shared_with")
    assert (marks.get(pk=key.pk), marks.get(pk=unscheduled.pk)) == (([], [UNKNOWN_HOLDERS]), ([], []))


def test_offboardings_and_erasures_since_the_backup_are_repeated(install, vendor, file):
    install(vendor)
    ann, bob, team = fill(), people.create_user(OPERATOR, "bob"), Team.objects.get(name="nlp")
    command("backup", file)
    offboarding.offboard(OPERATOR, bob, team.org)
    erasure.erase(OPERATOR, ann)

    command("restore", file, "--overwrite")
    assert "ann" not in names() and not AuditEntry.objects.filter(target="ann").exists()
    assert bob.offboardings.in_force().exists()
    command("audit", "verify")


def test_what_the_identity_provider_withdrew_is_not_granted_again_after_the_start(install, file):
    install("sqlite", SCIM)
    ann, provider = fill(), provider_actor()
    stays, leaves, deactivated, lab = (Resource() for _ in range(4))
    groups.save_group(provider, lab, {"displayName": "lab"}, [])
    for name, user in {"stays": stays, "leaves": leaves, "deactivated": deactivated}.items():
        users.create_user(provider, user, {"userName": name})
        Membership.objects.create(group=lab, member=user)
    reconcile_all(config.current())
    provider_groups.note_sign_in(OPERATOR, None, ann, {"groups": ["staff", "admins"]}, set())
    provider_groups.note_access_token(OPERATOR, None, ann, Team.objects.get(name="nlp"), {})
    command("backup", file)
    leaves.memberships.all().delete()
    users.update_user(provider, deactivated, deactivated.document | {"active": False})
    reconcile_all(config.current())
    provider_groups.note_sign_in(OPERATOR, None, ann, {"groups": ["staff"]}, set())
    provider_groups.note_access_token(OPERATOR, None, ann, None, {})

    command("restore", file, "--overwrite")
    deactivated = Resource.objects.get(pk=deactivated.pk)
    users.update_user(provider, deactivated, deactivated.document | {"title": "Dr"})
    reconcile_all(config.current())
    assert [binding.user.name for binding in RoleBinding.objects.all()] == ["stays"]
    assert list(ann.provider_groups.values_list("claims", "team")) == [({"groups": ["staff"]}, None)]


@pytest.mark.parametrize("setting", ["", 'secret_key_file = "data/secret.key"'], ids=["generated", "named"])
def test_a_secret_key_that_was_replaced_since_the_backup_does_not_come_back(install, file, setting):
    key_file, new_key = install("sqlite", setting) / "secret.key", "new-" * 10
    key_file.write_text("leaked-" * 6)
    fill()
    head = command("backup", file)
    key_file.write_text(new_key)
    restart()
    command("audit", "new-chain")

    command("restore", file, "--overwrite")
    assert [path.read_text() for path in key_file.parent.glob("secret.key*")] == [new_key]
    restart()
    people.create_user(OPERATOR, "bob")
    command("audit", "verify", "--head", head)


def test_withdrawals_are_read_from_a_database_that_is_not_upgraded_yet(install, file):
    install("sqlite")
    fill()
    key, _ = make_key()
    command("backup", file)
    latest = rotation.rotate_key(OPERATOR, key)
    command("migrate", "accounts", "0001")
    command("restore", file, "--overwrite")
    assert Key.objects.get().secret_hash == credentials.digest(latest)


def test_a_backup_whose_log_does_not_verify_replaces_nothing(install, vendor, file, monkeypatch):
    install(vendor)
    fill()
    people.create_user(OPERATOR, "bob")
    altered = AuditEntry.objects.filter(number=2)
    actor = altered.get().actor
    altered.update(actor="someone else")
    refused("entry 2 was altered", "backup", file)
    with monkeypatch.context() as patch:
        patch.setattr(audit, "verify", AuditHead.objects.get)
        command("backup", file)
    altered.update(actor=actor)
    refused("entry 2 was altered", "restore", file, "--overwrite")
    audit.verify()


def test_a_backup_is_safe_from_a_new_database_and_restores_over_it_or_over_a_damaged_one(
    install, file, tmp_path
):
    install("sqlite")
    fill()
    command("migrate", "accounts", "0001")
    command("backup", file)
    with running_redis(tmp_path / "redis") as redis:
        folder = install("sqlite", redis.hcl, name="second")
        fill()
        refused("has lost data", "backup", file)
        (notes := tmp_path / "notes.txt").write_text("not a backup")
        refused("is no backup", "backup", notes)
        (damaged := tmp_path / "damaged.zip").write_bytes(
            file.read_bytes()[:900] + bytes(9) + file.read_bytes()[909:]
        )
        refused("is damaged", "restore", damaged, "--overwrite")

        other_key = (folder / "secret.key").read_text()
        redis.client.set("llmflow:4:spent:1:2", 5)
        connection.close()
        (folder / "llmflow.sqlite3").write_bytes(b"no database" * 1000)
        refused("holds data", "restore", file)
        command("restore", file, "--overwrite")
        assert redis.client.keys("llmflow:4:spent:*") == []
    assert (names(), missing_migrations()) == (["ann"], [])
    assert (folder / "secret.key").read_bytes() == ZipFile(file).read("secret.key")
    assert [path.read_text() for path in folder.glob("secret.key.*")] == [other_key]
