import asyncio
import threading
from datetime import timedelta

import pytest
from aiohttp import web
from django.utils import timezone

from accounts.models import AuditEntry, RotationSchedule
from accounts.services import rotation
from llmflow.core.config.secret_references import vault_reference
from llmflow.core.config.secrets import SecretError, read_secret, write_secret
from llmflow.core.config.vault import NotInVault, VaultError
from llmflow.core.config.vault_cache import VaultCache
from llmflow.core.db.queries import run_query
from llmflow.core.outbound import MAX_ANSWER_BYTES, machine_trust
from proxy.auth.rotation import rotate_due_keys
from tests.support.access import refusal_of
from tests.support.accounts import OPERATOR, make_key
from tests.support.clock import Clock, eventually
from tests.support.vault import Vault, development_server


def test_a_reference_reads_a_field_at_a_version_and_says_what_is_missing(vault, configure):
    active = configure(vault.block())

    def read(path):
        return read_secret(vault_reference(vault.reference(path)), active)

    vault.put("app", token="first")
    vault.put("app", token="second")
    assert (read("app#token"), read("app#token?version=1")) == ("second", "first")
    vault.put("app", token="third")
    assert read("app#token") == "second"
    with pytest.raises(SecretError, match='no text field "other"'):
        read("app#other")
    with pytest.raises(SecretError, match="no such secret"):
        read("absent#token")


def test_a_write_creates_the_secret_even_after_its_deletion(vault, configure):
    active = configure(vault.block())
    for value in ("first", "second"):
        write_secret(vault_reference(vault.reference("app#key")), value, active)
        assert vault.get("app") == {"key": value}
        vault.call("DELETE", "app")


def test_a_private_authority_is_trusted_through_ca_file_or_the_machine(configure, tmp_path, monkeypatch):
    with development_server(tmp_path, tls=True) as url:
        vault = Vault(url, tmp_path / "vault.token")
        vault.put("app", first="one", second="two", third="three", fourth="four")

        def read(field, extra=""):
            return read_secret(
                vault_reference(vault.reference(f"app#{field}")), configure(vault.block(extra=extra))
            )

        assert read("first", 'ca_file = "vault-ca.pem"') == "one"
        with pytest.raises(SecretError, match="CERTIFICATE_VERIFY_FAILED"):
            read("second")
        with pytest.raises(SecretError, match="cannot use ca_file"):
            read("third", 'ca_file = "master.key"')
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "vault-ca.pem"))
        machine_trust.cache_clear()
        try:
            assert read("fourth") == "four"
        finally:
            machine_trust.cache_clear()


def test_a_secret_or_an_answer_that_is_too_large_is_refused(vault, configure):
    vault.put("long", token="x" * 70_000)
    vault.put("crowded", token="x", other="x" * MAX_ANSWER_BYTES)
    for path, problem in (("long", "larger than 65536"), ("crowded", "the answer is over")):
        with pytest.raises(SecretError, match=problem):
            read_secret(vault_reference(vault.reference(f"{path}#token")), configure(vault.block()))


async def test_the_namespace_is_sent_and_a_redirect_is_not_followed(configure, tmp_path):
    """A stand-in, since namespaces are a paid feature and only a standby node redirects."""
    seen = []

    async def standby(request):
        seen.append((request.path, request.headers["x-vault-namespace"]))
        raise web.HTTPTemporaryRedirect("/active")

    server = web.ServerRunner(web.Server(standby))
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    vault = Vault(f"http://127.0.0.1:{server.addresses[0][1]}", tmp_path / "vault.token")
    active = configure(vault.block(extra='namespace = "lab"'))
    try:
        with pytest.raises(SecretError, match="never followed"):
            await asyncio.to_thread(read_secret, vault_reference("vault:secret/app#token"), active)
    finally:
        await server.cleanup()
    assert seen == [("/v1/secret/data/app", "lab")]


def test_the_last_value_outlasts_an_outage_but_not_a_deletion():
    def fail(error):
        raise error

    cache = VaultCache(clock := Clock())
    cache.get("name", lambda: "value", 60)
    clock.advance(61)
    assert cache.get("name", lambda: fail(VaultError("down")), 60) == "value"
    clock.advance(61)
    with pytest.raises(VaultError, match="gone"):
        cache.get("name", lambda: fail(NotInVault("gone")), 60)


async def test_an_event_loop_does_not_wait_for_a_refresh():
    cache, answered = VaultCache(clock := Clock()), threading.Event()
    cache.get("name", lambda: "old", 60)
    clock.advance(61)
    assert cache.get("name", lambda: answered.wait(5) and "new", 60) == "old"
    answered.set()
    await eventually(lambda: cache.get("name", lambda: "new", 60) == "new")


async def test_a_due_key_is_rotated_once_and_survives_a_failed_write(vault, start_gateway):
    gateway = await start_gateway(vault.block(), f'key_rotation {{ vault_prefix = "secret/{vault.folder}" }}')
    key_id = (await gateway.admin("GET", "keys")).json()["data"][0]["id"]

    async def schedule(path):
        body = {"every": "2h", "grace_period": "1h", "target": vault.reference(path)}
        return (await gateway.admin("PUT", f"keys/{key_id}/rotation", body)).status

    async def count(action):
        return await run_query(AuditEntry.objects.filter(action=action).count)

    paths = ["chem/app#key", "nlp/../chem/app#key", "nlp2/app#key", "nlp/app#key"]
    assert [await schedule(path) for path in paths] == [400, 400, 400, 200]
    await run_query(lambda: RotationSchedule.objects.update(due_at=timezone.now() - timedelta(seconds=1)))
    vault.put("nlp/app", note="kept")
    vault.token_file.write_text("wrong")
    await rotate_due_keys()
    assert (await count("key.rotation_failed"), await count("key.rotated")) == (1, 0)
    vault.token_file.write_text("test-root")
    await asyncio.gather(*(rotate_due_keys() for _ in range(4)))
    stored = vault.get("nlp/app")
    assert (await count("key.rotated"), stored["note"]) == (1, "kept")
    for secret in (gateway.key, stored["key"]):
        assert (await gateway.get("/v1/models", key=secret)).status == 200


@pytest.fixture
def scheduled(vault, cast, configure):
    """A key whose first scheduled rotation is due."""
    configure(vault.block(), f'key_rotation {{ vault_prefix = "secret/{vault.folder}" }}')
    key, _ = make_key()
    terms = {"every": timedelta(hours=9), "grace_period": timedelta(hours=1)}
    rotation.schedule_rotation(OPERATOR, key, target=vault.reference("nlp/app#key"), **terms)
    RotationSchedule.objects.update(due_at=timezone.now())
    return key


def test_a_secret_that_reached_vault_unconfirmed_outlasts_further_tries(vault, scheduled, monkeypatch):
    def land_and_time_out(*arguments):
        write_secret(*arguments)
        raise SecretError("timed out")

    with monkeypatch.context() as patched:
        patched.setattr(rotation, "write_secret", land_and_time_out)
        assert not rotation.rotate_if_due(OPERATOR, scheduled)
    landed = vault.get("nlp/app")["key"]
    assert landed not in str(RotationSchedule.objects.values().get())
    assert rotation.rotate_if_due(OPERATOR, scheduled)
    assert not refusal_of(landed)


def test_rotating_a_scheduled_key_by_hand_keeps_the_grace_period_of_vaults_readers(vault, scheduled):
    rotation.rotate_if_due(OPERATOR, scheduled)
    read_before = vault.get("nlp/app")["key"]
    shown = rotation.rotate_key(OPERATOR, scheduled, timedelta(hours=24), end_earlier_grace=True)
    rotation.rotate_if_due(OPERATOR, scheduled)
    assert not refusal_of(read_before)
    assert vault.get("nlp/app")["key"] == shown
    assert not RotationSchedule.objects.get().seed


def test_no_scheduled_rotation_cuts_short_a_grace_period_that_was_given_by_hand(
    vault, scheduled, time_machine
):
    rotation.rotate_if_due(OPERATOR, scheduled)
    old = vault.get("nlp/app")["key"]
    rotation.rotate_key(OPERATOR, scheduled, timedelta(days=7), end_earlier_grace=True)
    rotation.rotate_if_due(OPERATOR, scheduled)
    assert RotationSchedule.objects.get().due_at == scheduled.previous_expires_at
    time_machine.move_to(timezone.now() + timedelta(days=6))
    # As an earlier release would have left it.
    RotationSchedule.objects.update(due_at=timezone.now())
    assert not rotation.rotate_if_due(OPERATOR, scheduled) and not refusal_of(old)
    time_machine.shift(timedelta(days=1, seconds=1))
    assert rotation.rotate_if_due(OPERATOR, scheduled) and refusal_of(old)
