"""What every replica looks out for, and only one may do."""

import asyncio

import psycopg
import pytest

from tests.support.clock import eventually

KEYS = 5


@pytest.mark.long
async def test_alerts_and_scheduled_rotations_happen_once_over_two_replicas(
    serve, postgres, engine, vault, tmp_path
):
    (tmp_path / "dsn").write_text(database := postgres.new_database())
    settings = f"""
      budget_refresh  = "50ms"
      secret_key_file = "salt.key"
      store {{
        kind     = "postgres"
        dsn_file = "../dsn"
      }}
      alerts {{ webhook_url = "{engine.url}/hook" }}
      key_rotation {{
        vault_prefix   = "secret/{vault.folder}"
        check_interval = "50ms"
      }}
    """
    replicas = [serve(settings, vault.block(), folder=tmp_path / name) for name in "ab"]
    admin = replicas[0].admin
    keys = [admin("POST", "keys", {"team": "nlp"}).json()["id"] for _ in range(KEYS)]
    for key in keys:
        schedule = {"every": "2h", "grace_period": "1h", "target": vault.reference(f"nlp/{key}#key")}
        admin("PUT", f"keys/{key}/rotation", schedule).raise_for_status()

    # All fall due in one instant, so that the replicas race for them.
    with psycopg.connect(database) as connection:
        connection.execute("UPDATE accounts_rotationschedule SET due_at = now()")
        for key in keys:
            spend = (
                'INSERT INTO budgets_scopespend (scope, day, model, "grant", cost) '
                "VALUES (%s, (now() AT TIME ZONE 'UTC')::date, 'chat', '', %s)"
            )
            connection.execute(spend, [f"key:{key}", 10**9])
    # Both replicas then find each budget new, and spent.
    for key in keys:
        admin(
            "PUT", "budgets", {"kind": "key", "name": key, "period": "month", "max_cost": 1}
        ).raise_for_status()

    def rotated():
        return [entry["target"] for entry in admin("GET", "audit?action=key.rotated").json()["data"]]

    await eventually(lambda: len(engine.received) >= KEYS)
    await eventually(lambda: len(rotated()) >= KEYS)
    assert await asyncio.to_thread(replicas[1].stop) == 0
    assert sorted(request.body["name"] for request in engine.received) == sorted(rotated()) == sorted(keys)
    assert {vault.call("GET", f"nlp/{key}").json()["data"]["metadata"]["version"] for key in keys} == {1}
