"""Correcting a name as an operator does, with `check-config`, `serve` and SIGHUP."""

import contextlib
import signal
import sqlite3

import httpx
import pytest

from tests.releases.installation import HERE
from tests.support.configuration import BASE, write_config
from tests.support.gateway import CHAT
from tests.support.installation import installed
from tests.support.processes import wait_until
from tests.support.serve import manage

UNSTATED = BASE.replace('"north"', '"North U"')
STATED = UNSTATED.replace("share = 0.75", 'share = 0.75\nrenamed_from = "north"')
RENAMED_AGAIN = BASE.replace('"north"', '"North College"')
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
    assert reload(STATED, "reloaded " + str(tmp_path)) == ["North U"]
    served.stop()
    served.config_path.write_text(f'listen = "127.0.0.1:0"\n{RENAMED_AGAIN}')
    for command in ("check-config", "serve"):
        refused = manage(command, "-c", served.config_path)
        assert (refused.returncode, 'renamed_from = "North U"' in refused.stderr) == (1, True)


@pytest.mark.long
def test_replicas_that_reload_at_different_times_share_budget_and_usage_and_audit_once(tmp_path):
    with installed(tmp_path) as site:
        for name in ("early", "late"):
            site.start_replica(name)
        early, late = site.replicas.values()
        headers = {"authorization": f"Bearer {early.new_key()}"}

        def chat(replica):
            return httpx.post(
                f"{replica.url}/v1/chat/completions", json=CHAT, headers=headers, trust_env=False
            )

        def usage_on(replica):
            (pool,) = replica.admin("GET", "fairshare").json()["data"]
            return {org["org"]: org["usage"] for org in pool["orgs"]}

        def reload(replica):
            text = replica.config_path.read_text().replace(BASE, STATED.replace("0.75", "0.5"))
            replica.config_path.write_text(text)
            replica.process.send_signal(signal.SIGHUP)
            wait_until(lambda: " reloaded " in replica.log.read_text(), replica.process, replica.log)

        usage = wait_until(lambda: chat(early).json().get("usage"), early.process, early.log)
        each = (usage["prompt_tokens"] + 10 * usage["completion_tokens"]) / 1e6
        terms = {"kind": "org", "name": "north", "period": "month", "max_cost": round(2.5 * each, 9)}
        early.admin("PUT", "budgets", terms).raise_for_status()
        reload(early)
        assert [chat(replica).headers["x-llmflow-borrowed"] for replica in (late, early)] == ["false"] * 2
        for replica in (early, late):
            assert chat(replica).json()["error"]["code"] == "insufficient_quota"
            # The scheduler reports once a second.
            used = {"North U": pytest.approx(3 * each, rel=1e-2), "south": 0}
            wait_until(
                lambda replica=replica, used=used: usage_on(replica) == used, replica.process, replica.log
            )
        reload(late)
        entries = late.admin("GET", "audit?actor=configuration&target=North U").json()["data"]
        assert [entry["action"] for entry in entries] == ["org.share_changed", "org.renamed"]


def test_check_config_reads_a_database_that_an_upgrade_has_yet_to_migrate(tmp_path):
    (tmp_path / "data").mkdir()
    with contextlib.closing(sqlite3.connect(tmp_path / "data" / "llmflow.sqlite3")) as database:
        database.executescript((HERE / "data" / "8bc907c" / "sqlite" / "database.sql").read_text("utf-8"))
    refused = manage("check-config", "-c", write_config(tmp_path, base=UNSTATED))
    assert (refused.returncode, ADVICE in refused.stderr) == (1, True)
