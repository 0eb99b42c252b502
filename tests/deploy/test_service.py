"""The systemd unit, read by systemd itself, and Django's own checks."""

import re
import sys

from llmflow.core.config.schema import Config
from llmflow.server.daemon import CLOSING_SECONDS
from tests.deploy.programs import DEPLOY, adapted, output, program
from tests.support.configuration import write_config
from tests.support.serve import manage

UNIT = DEPLOY / "llmflow.service"


def test_systemd_finds_nothing_wrong(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(adapted(UNIT.name, {"/opt/llmflow/bin/llmflow": sys.executable}))
    # A misspelt directive gets a warning, and no failure.
    assert UNIT.name not in output(program("systemd-analyze"), "verify", unit)


def test_systemd_rates_the_exposure_below_2_of_10():
    report = output(program("systemd-analyze"), "security", "--offline=true", UNIT)
    assert float(re.search(r"Overall exposure level.*: ([\d.]+)", report)[1]) < 2


def test_the_stop_timeout_outlasts_the_drain():
    timeout = int(re.search(r"^TimeoutStopSec=(\d+)$", UNIT.read_text(), re.M)[1])
    assert timeout > Config().shutdown_grace + CLOSING_SECONDS


def test_djangos_deployment_checks_pass(tmp_path):
    done = manage("check", "--deploy", "--fail-level=DEBUG", "-c", write_config(tmp_path))
    assert (done.returncode, done.stderr) == (0, "")
    assert "no issues" in done.stdout
