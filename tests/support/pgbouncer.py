"""A real PgBouncer in transaction mode, which gives each transaction another session than the last."""

import contextlib
import os
import shutil

import psycopg
import pytest

from tests.support.processes import free_port, running, wait_until

SESSIONS = 3
SETTINGS = """
[databases]
* = host=127.0.0.1 port={server} user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = {sessions}
server_round_robin = 1
"""


@contextlib.contextmanager
def pgbouncer(postgres):
    """Gives a function from a database's URL to its URL through PgBouncer."""
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("PgBouncer is not installed")
    port = free_port()
    file, log = postgres.folder / f"{port}.ini", postgres.folder / f"{port}.log"
    file.write_text(SETTINGS.format(server=postgres.port, port=port, sessions=SESSIONS))

    def through(url):
        url = url.replace(f":{postgres.port}/", f":{port}/")
        # It opens a session only when all that it has are busy.
        with contextlib.ExitStack() as stack:
            for _ in range(SESSIONS):
                stack.enter_context(psycopg.connect(url)).execute("SELECT 1")
        return url

    # It refuses to run as root.
    with running([program, *(["-u", "postgres"] if os.geteuid() == 0 else []), file], log) as process:
        wait_until(lambda: "process up" in log.read_text(), process, log)
        yield through
