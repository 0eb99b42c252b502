"""When the Slurm job that runs this process ends."""

import asyncio
import contextlib
import os
import subprocess
from datetime import UTC, datetime

# A time limit can be changed while the job runs, which only `squeue` shows.
ASK_EVERY_SECONDS = 120
SQUEUE_SECONDS = 10


class JobEnd:
    def __init__(self) -> None:
        # None outside a job, or in one with no limit. Slurm sets the variable from version 23.02.
        self.time = _time_in(os.environ.get("SLURM_JOB_END_TIME", ""))

    async def follow(self) -> None:
        while job := _job_id():
            # With no `squeue`, as in a container, or no answer from Slurm, the last known end stands.
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                if said := await asyncio.to_thread(_ask_squeue, job):
                    self.time = _time_in(said)
            await asyncio.sleep(ASK_EVERY_SECONDS)


def _job_id() -> str | None:
    """One task of an array has the array's own ID, for which `squeue` would list them all."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")


def _ask_squeue(job: str) -> str:
    # A user's own settings could filter the job out, or spell its end as "Tomorr 14:00".
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    env["SLURM_TIME_FORMAT"] = "%s"
    command = ["squeue", "-h", "-j", job, "-o", "%e"]
    return subprocess.check_output(command, env=env, text=True, timeout=SQUEUE_SECONDS).strip()


def _time_in(text: str) -> datetime | None:
    """Unix seconds, or Slurm's usual spelling, which is in local time."""
    try:
        if text.isdecimal():
            return datetime.fromtimestamp(int(text), UTC) if int(text) else None
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError):
        return None
