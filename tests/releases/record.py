"""Saves what a release stores, and what it answers: `python -m tests.releases.record CHECKOUT NAME`."""

import secrets
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.releases.history import FIRST_DAY, SECOND_DAY, History
from tests.releases.installation import (
    HERE,
    Installation,
    PostgresDatabase,
    SqliteDatabase,
    bearer,
    engine_in_thread,
)
from tests.releases.saved import SECRET_FILES, restore, save, write_json
from tests.support.real import postgres_server

REOPENED_AT = "2026-10-14T10:20:00+00:00"
# Two periods of the configuration's `budget_refresh`, after which alerts are raised and spend is current.
REFRESH_SECONDS = 4.5
GROUPS = ["org,team", "team,project", "key", "user", "model,pool", "tag", "day,org"]
RANGES = [
    "from=2026-09-01&to=2026-11-01",
    "from=2026-10-01T00:00:00%2B05:30&to=2026-11-01T00:00:00%2B05:30",
    "from=2026-10-14T09:10:00Z&to=2026-10-14T09:50:00Z",
]
# These follow the clock or the engine's port, and so differ from one run to the next.
UNSTABLE_FIELDS = {"/admin/fairshare": {"usage", "level", "rank", "servers"}, "/v1/models": {"created"}}


def record(checkout, new_database, engine, scratch, saved):
    original = Installation(checkout, scratch / "original", FIRST_DAY)
    history = _live_and_crash(original, new_database(original.folder), engine, saved)
    copy = Installation(checkout, scratch / "copy", REOPENED_AT)
    restore(saved, copy, new_database(copy.folder), engine)
    head = copy.run("audit", "verify")
    with copy.serving():
        copy.wait_for_records(history.request_ids)
        time.sleep(REFRESH_SECONDS)
        # The listings come first, since using a key or a token changes its `last_used_at`.
        listings = [_answer(copy, *question) for question in _listings(copy, history)]
        credentials = [_answer(copy, *question) for question in _uses_of_credentials(history)]
    write_json(saved / "listings.json", listings)
    write_json(saved / "credentials.json", credentials)
    write_json(saved / "export.json", copy.export())
    facts = {"now": REOPENED_AT, "audit_head": head, "request_ids": history.request_ids}
    write_json(saved / "facts.json", facts | {"keys": history.keys})


def _live_and_crash(installation, database, engine, saved):
    store = f'store {{\n  {database.store}\n  batch_size = 100\n  retention = "8760h"\n}}\n'
    configuration = (HERE / "gateway.hcl").read_text("utf-8") + f"\n{store}"
    installation.configure(configuration, engine)
    for name in SECRET_FILES:
        # The gateway makes the one in its data folder.
        if not name.startswith("data/"):
            (installation.folder / name).write_text(f"made-up-{secrets.token_hex(16)}\n")
    history = History(installation, engine)
    with installation.serving():
        history.first_day()
    installation.now = SECOND_DAY
    with installation.serving():
        history.second_day()
        time.sleep(REFRESH_SECONDS)
        with database.records_locked():
            history.send_requests()
            installation.process.kill()
            installation.process.wait()
    save(installation.folder, database, configuration, saved)
    assert history.request_ids[-1] not in database.dump(), "the last records should be in the spool alone"
    return history


def _listings(installation, history):
    def names(listing):
        return [row["name"] for row in installation.admin("GET", listing)["data"]]

    paths = ["orgs", "teams", "users", "keys", "allowlists", "budgets", "fairshare", "audit?limit=1000"]
    for user in names("users"):
        paths += [f"users/{user}/{part}" for part in ("roles", "tokens", "identities")]
    for team in names("teams"):
        paths += [f"teams/{team}/{part}" for part in ("projects", "models", "member-limits")]
    paths += [f"requests/{id}" for id in history.request_ids]
    paths += [f"spend?{span}&group_by={groups}" for span in RANGES for groups in GROUPS]
    paths += [f"usage.csv?{RANGES[0]}"]
    for path in paths:
        yield "the master key", f"/admin/{path}", installation.bearer("master.key")
    for path in ("Users", "Groups"):
        yield "the SCIM token", f"/scim/v2/{path}", installation.bearer("scim.token")


def _uses_of_credentials(history):
    for name, key in history.keys.items():
        for path in ("/v1/usage", "/v1/models"):
            yield f"key: {name}", path, bearer(key)
    for name, token in history.tokens.items():
        for path in ("whoami", "teams", "budgets", f"spend?{RANGES[0]}&group_by=team,user"):
            yield f"token: {name}", f"/admin/{path}", bearer(token)
    for name, cookie in history.cookies.items():
        yield f"session: {name}", "/admin/session", {"cookie": cookie}


def _answer(installation, who, path, headers):
    answer = _without(UNSTABLE_FIELDS.get(path, set()), installation.ask(path, headers))
    return {"who": who, "path": path, "headers": headers, "answer": answer}


def _without(fields, value):
    if isinstance(value, dict):
        return {name: _without(fields, inner) for name, inner in value.items() if name not in fields}
    return [_without(fields, inner) for inner in value] if isinstance(value, list) else value


def main(checkout, name):
    with postgres_server() as server, engine_in_thread() as engine:
        kinds = {"sqlite": SqliteDatabase, "postgres": partial(PostgresDatabase, server=server)}
        for kind, new_database in kinds.items():
            with tempfile.TemporaryDirectory() as scratch:
                saved = HERE / "data" / name / kind
                record(Path(checkout).resolve(), new_database, engine, Path(scratch), saved)


if __name__ == "__main__":
    main(*sys.argv[1:])
