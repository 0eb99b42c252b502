"""`llmflow join` in a process of its own, and a gateway's file that lets it in."""

import contextlib
import os

import psutil

from tests.support.configuration import model
from tests.support.processes import running
from tests.support.serve import MANAGE

TOKEN = "test-join-token-0123456789abcdefghijk"
OUTSIDE_SLURM = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}


def joinable(folder, rules=""):
    """The pool and the model. Its token is in `folder`."""
    (folder / "join.token").write_text(TOKEN + "\n")
    join = f'join {{\ntoken_file = "{folder / "join.token"}"\nnetworks = ["127.0.0.0/8"]\n{rules}\n}}'
    return 'pool "main" {\nqueue_timeout = "10m"\nmax_pause = "10m"\n}', model(engine=None, extra=join)


def join_command(folder, gateway, port, *more):
    options = ["--gateway", gateway, "--model", "chat", "--token-file", folder / "join.token"]
    return [*MANAGE, "join", *map(str, [*options, "--url", f"http://127.0.0.1:{port}", *more])]


class Job:
    def __init__(self, process, log):
        self.process, self.log = process, log

    def processes(self):
        command = psutil.Process(self.process.pid)
        return [command, *command.children(recursive=True)]

    def kill(self):
        """All are stopped first, so that none has the time to act on another's end."""
        processes = self.processes()
        for process in processes:
            process.suspend()
        for process in reversed(processes):
            process.kill()


@contextlib.contextmanager
def job(command, log, **variables):
    # In a folder that has no configuration file.
    with running(command, log, env=OUTSIDE_SLURM | variables, cwd=log.parent) as process:
        yield Job(process, log)


def pool_on(served):
    (pool,) = served.admin("GET", "fairshare").raise_for_status().json()["data"]
    return pool


def shares_on(served):
    """The capacity, and north's and south's reservations."""
    pool = pool_on(served)
    return pool["capacity"], *(org["reserved"] for org in pool["orgs"])
