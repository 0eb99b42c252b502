"""Correcting a name as an operator does, with `check-config`, `serve` and SIGHUP."""

import contextlib
import signal
import sqlite3

from tests.releases.installation import HERE
from tests.support.configuration import BASE, write_config
from tests.support.processes import wait_until
from tests.support.serve import manage

UNSTATED = BASE.replace('"north"', '"North U"')
STATED = UNSTATED.replace("share = 0.75", 'share = 0.75\nrenamed_from = "north"')
ADVICE = 'add renamed_from = "north"'


def test_an_unstated_rename_is_refused_everywhere_and_a_stated_one_keeps_the_budget(serve, tmp_path):
    served = serve()
    served.admin("PUT", "budgets", {"kind": "org", "name": "north", "period": "day", "max_cost": 1})

    def reload(text, logged):
        served.config_path.write_text(f'listen = "127.0.0.1:0"\n{text}')
        served.process.send_signal(signal.SIGHUP)
        wait_until(lambda: logged in served.log.read_text(), served.process, served.log)
        return [budget["name"] for budget in served.admin("GET", "budgets").json()["data"]]

    assert reload(UNSTATED, ADVICE) == ["north"]
    for command in ("check-config", "serve"):
        refused = manage(command, "-c", served.config_path)
        assert (refused.returncode, ADVICE in refused.stderr) == (1, True)
    assert reload(STATED, "reloaded " + str(tmp_path)) == ["North U"]


def test_check_config_reads_a_database_that_an_upgrade_has_yet_to_migrate(tmp_path):
    (tmp_path / "data").mkdir()
    with contextlib.closing(sqlite3.connect(tmp_path / "data" / "llmflow.sqlite3")) as database:
        database.executescript((HERE / "data" / "8bc907c" / "sqlite" / "database.sql").read_text("utf-8"))
    refused = manage("check-config", "-c", write_config(tmp_path, base=UNSTATED))
    assert (refused.returncode, ADVICE in refused.stderr) == (1, True)
