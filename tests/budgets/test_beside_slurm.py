"""The manual's pair of commands. Slurm is not installed, so only what `sreport` is asked for is checked."""

import os
import re
import subprocess
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from django.core.exceptions import ValidationError

from budgets.reports.ranges import parse_range

PAGE = Path(__file__).parents[2] / "docs/explanation/accounting.md"
# Its clocks change during the month in the manual.
ZONE = "Europe/Berlin"


def test_both_commands_cover_the_same_local_month_in_gpu_hours():
    script = re.search(r"```sh\n(sreport .*?)```", PAGE.read_text(), re.DOTALL)[1]
    echoing = 'sreport() { echo "$@"; }; llmflow() { echo "$@"; }\n'
    printed = subprocess.check_output(
        ["sh", "-c", echoing + script], env=os.environ | {"TZ": ZONE}, text=True
    )
    local = [
        datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(ZONE))
        for day in re.findall(r"(?:start|end)=(\S+)", printed)
    ]
    assert list(parse_range(*re.findall(r"--(?:from|to) (\S+)", printed))) == local
    assert "-t hours --tres=gres/gpu" in printed


def test_a_time_as_slurm_writes_it_is_told_to_add_its_offset():
    with pytest.raises(ValidationError, match="ends in Z or its offset"):
        parse_range("2026-10-01T00:00:00", "2026-11-01")
