import asyncio
import threading
from datetime import timedelta

import pytest
from django.utils import timezone

from accounts.database import run_query
from accounts.models import AuditEntry, RotationSchedule
from llmflow.config.references import vault_reference
from llmflow.config.secrets import SecretError, read_secret, write_secret
from llmflow.config.vault import NotInVault, VaultError
from llmflow.config.vault_cache import VaultCache
from proxy.auth.rotation import rotate_due_keys
from tests.support.clock import Clock, eventually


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
