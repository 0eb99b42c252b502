"""An installation of any version of llmflow, used only through its commands and HTTP."""

import asyncio
import contextlib
import csv
import io
import re
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import psycopg

from tests.support.engine import FakeEngine
from tests.support.processes import running, wait_until

HERE = Path(__file__).parent
ENGINE_PLACEHOLDER = "http://engine.example"


@contextlib.contextmanager
def engine_in_thread():
    loop = asyncio.new_event_loop()
    engine = loop.run_until_complete(FakeEngine().start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield engine
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(engine.stop())
        loop.close()


class SqliteDatabase:
    store = 'kind = "sqlite"'

    def __init__(self, folder):
        (folder / "data").mkdir(parents=True, exist_ok=True)
        self._path = folder / "data/llmflow.sqlite3"

    def _connect(self):
        return contextlib.closing(sqlite3.connect(self._path, timeout=30))

    def dump(self):
        with self._connect() as connection:
            return "".join(f"{statement}\n" for statement in connection.iterdump())

    def load(self, dump):
        with self._connect() as connection:
            connection.executescript(dump)

    @contextlib.contextmanager
    def records_locked(self):
        with self._connect() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield


class PostgresDatabase:
    store = 'kind = "postgres"\n  dsn_file = "database.url"'

    def __init__(self, folder, server):
        self._server, self._url = server, server.new_database()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "database.url").write_text(self._url)

    def dump(self):
        command = [self._server.program("pg_dump"), "--no-owner", "--rows-per-insert=1000", self._url]
        lines = subprocess.check_output(command, encoding="utf-8").splitlines()
        # Lines that begin with a backslash are commands for psql, which `load` does not use.
        return "".join(f"{line}\n" for line in lines if line and not line.startswith(("--", "\\")))

    def load(self, dump):
        with psycopg.connect(self._url) as connection:
            connection.execute(dump)

    @contextlib.contextmanager
    def records_locked(self):
        with psycopg.connect(self._url) as connection:
            connection.execute("LOCK TABLE budgets_usagerecord IN SHARE MODE")
            yield


class Installation:
    """The code in `checkout`, run on the files in `folder`. Each process starts its clock at `now`."""

    def __init__(self, checkout, folder, now):
        self.checkout, self.folder, self.now = checkout, folder, now

    def configure(self, text, engine):
        (self.folder / "gateway.hcl").write_text(text.replace(ENGINE_PLACEHOLDER, engine.url), "utf-8")

    def _command(self, *arguments):
        manage = [sys.executable, HERE / "at_time.py", self.now, self.checkout / "manage.py"]
        return [*manage, *arguments, "-c", self.folder / "gateway.hcl"]

    def run(self, *arguments):
        done = subprocess.run(self._command(*arguments), capture_output=True, encoding="utf-8", timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def export(self):
        groups = "day,org,team,project,user,key,model,pool"
        report = self.run("export", "--from", "2026-09-01", "--to", "2026-11-01", "--group-by", groups)
        return list(csv.DictReader(io.StringIO(report)))

    @contextlib.contextmanager
    def serving(self):
        log = self.folder / "serve.log"
        log.write_bytes(b"")
        with running(self._command("serve"), log) as self.process:
            url = wait_until(
                lambda: re.search(r"listening on (http://[\d.:]+)", log.read_text()), self.process, log
            )[1]
            with httpx.Client(base_url=url, trust_env=False, timeout=30) as self.client:
                yield

    def bearer(self, secret_file):
        return bearer((self.folder / secret_file).read_text().strip())

    def admin(self, method, path, /, **body):
        headers = self.bearer("master.key")
        reply = self.client.request(method, f"/admin/{path}", json=body or None, headers=headers)
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    def chat(self, key, headers=None, **fields):
        body = {"model": "chat", "messages": [{"role": "user", "content": "Hello"}], **fields}
        return self.client.post("/v1/chat/completions", json=body, headers=bearer(key) | (headers or {}))

    def wait_for_records(self, request_ids):
        headers = self.bearer("master.key")
        for id in request_ids:
            self._wait(
                lambda id=id: self.client.get(f"/admin/requests/{id}", headers=headers).is_success,
                f"the record of {id} was not stored",
            )

    def wait_for_replay(self, spool_files):
        paths = [self.folder / "data/spool" / name for name in spool_files]
        self._wait(lambda: not any(path.exists() for path in paths), "the spool was not replayed")

    def _wait(self, done, failure):
        deadline = time.monotonic() + 30
        while not done():
            assert time.monotonic() < deadline, f"{failure}:\n{(self.folder / 'serve.log').read_text()}"
            time.sleep(0.05)

    def ask(self, path, headers):
        """The answer to a GET. Of an error only the status is kept, since its wording may change."""
        reply = self.client.get(path, headers=headers)
        if not reply.is_success:
            return {"status": reply.status_code}
        is_csv = reply.headers["content-type"].startswith("text/csv")
        body = list(csv.DictReader(io.StringIO(reply.text))) if is_csv else reply.json()
        if path.startswith("/admin/audit"):
            # Oldest first, so that the entries which a later release adds come after the saved ones.
            body["data"].reverse()
        return {"status": reply.status_code, "body": body}


def bearer(secret):
    return {"authorization": f"Bearer {secret}"}
