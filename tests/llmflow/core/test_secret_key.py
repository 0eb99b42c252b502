"""A database is written under one secret key only."""

import contextlib
import re

import pytest
from django.core.management import CommandError

from accounts import audit
from accounts.models import AuditEntry, AuditHead, User
from accounts.services.people import create_user
from llmflow.core import config
from llmflow.core.db.migrations import missing_migrations
from llmflow.core.secret_key import WrongKey
from llmflow.doctor.dependencies import check_database
from tests.support.accounts import OPERATOR
from tests.support.configuration import write_config
from tests.support.databases import POSTGRES, command, migrate, restart
from tests.support.gateway import Harness
from tests.support.processes import running, wait_until
from tests.support.serve import MANAGE, manage

OTHER = "another-secret-key-0123456789abcdefghijk"


@pytest.fixture
def key_file(install):
    folder = install("sqlite")
    migrate()
    create_user(OPERATOR, "ann")
    return folder / "secret.key"


def put(key_file, key):
    key_file.write_text(key) if key else key_file.unlink()
    restart()


def test_with_another_key_or_none_nothing_is_written_and_no_key_is_made(key_file):
    own = key_file.read_text()
    for key in (OTHER, None):
        put(key_file, key)
        for arguments in (["login_link"], ["migrate"], ["audit", "verify"]):
            with pytest.raises(WrongKey, match=r"secret\.key.*secret_key_file.*audit new-chain"):
                command(*arguments)
        assert re.match(r"FAILED +secret key: .*new-chain", str(list(check_database(config.current()))[-1]))
    assert "new-chain" in manage("flush", "--no-input", "-c", config.current().path).stderr
    assert not key_file.exists()
    put(key_file, own)
    create_user(OPERATOR, "bob")
    assert audit.verify().number == 2


def test_a_database_without_a_fingerprint_adopts_only_the_key_of_its_log(key_file):
    own = key_file.read_text()
    command("migrate", "accounts", "0001")
    missing = missing_migrations()
    for key in (OTHER, None):
        put(key_file, key)
        with pytest.raises(WrongKey):
            command("migrate")
    assert (missing_migrations(), key_file.exists()) == (missing, False)
    put(key_file, own)
    command("migrate")
    audit.claim_key()
    assert AuditHead.objects.get().key_fingerprint


def test_a_new_chain_keeps_the_old_entries_and_guards_them_from_then_on(key_file):
    old_key, old_head = key_file.read_text(), command("audit", "verify")
    assert command("audit", "new-chain") == old_head
    put(key_file, None)
    assert command("audit", "new-chain").startswith("2:")
    create_user(OPERATOR, "bob")
    assert command("audit", "verify", "--head", old_head).startswith("3:")
    AuditEntry.objects.filter(number=1).update(actor="someone else")
    with pytest.raises(CommandError, match="entry 2, or one before it, was altered"):
        command("audit", "verify")
    put(key_file, old_key)
    with pytest.raises(WrongKey):
        create_user(OPERATOR, "eve")
    assert User.objects.count() == 2


async def test_under_any_asgi_server_a_gateway_with_another_key_is_not_ready(transactional_db):
    await AuditHead.objects.acreate(pk=1, key_fingerprint="0" * 64)
    reply = await Harness(None).get("/healthz", key="none")
    assert (reply.status, "secret key" in reply.error["message"]) == (503, True)


@pytest.mark.long
def test_of_two_replicas_that_start_at_once_without_a_shared_key_one_is_told_to_share_it(tmp_path, postgres):
    database, replicas = postgres.new_database(), {}
    with contextlib.ExitStack() as stack:
        for folder in (tmp_path / "a", tmp_path / "b"):
            path = write_config(folder, 'listen = "127.0.0.1:0"', POSTGRES)
            (folder / "dsn").write_text(database)
            replicas[folder] = stack.enter_context(running([*MANAGE, "serve", "-c", path], folder / "log"))
        found = set()
        for folder, process in replicas.items():
            ending = wait_until(lambda f=folder: said(f / "log"), process, folder / "log")
            found.add((ending[0], (folder / "data/secret.key").exists()))
    assert found == {("listening", True), ("replicas share it", False)}


def said(log):
    return re.search("listening|replicas share it", log.read_text())
