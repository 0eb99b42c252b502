import asyncio
import time

import pytest

from llmflow.joining import slurm

AT_START, EXTENDED = 2_000_000_000, 2_000_003_600


class Asked(Exception):
    pass


@pytest.mark.parametrize(
    ("script", "end"),
    [
        (f'[ "$* $SLURM_TIME_FORMAT$SQUEUE_STATES" = "-h -j 7_2 -o %e %s" ] && echo {EXTENDED}', EXTENDED),
        (f"echo {time.strftime('%Y-%m-%dT%H:%M:%S', time.localtime(EXTENDED))}", EXTENDED),
        ("echo NONE", None),
        ("exit 1", AT_START),
        ("true", AT_START),
        (None, AT_START),
    ],
)
async def test_what_squeue_says_replaces_the_end_that_the_job_began_with(tmp_path, monkeypatch, script, end):
    if script:
        (tmp_path / "squeue").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "squeue").chmod(0o755)
    job = {"JOB_ID": 9, "ARRAY_JOB_ID": 7, "ARRAY_TASK_ID": 2, "JOB_END_TIME": AT_START}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("SQUEUE_STATES", "PENDING")
    monkeypatch.setenv("PATH", str(tmp_path))
    job_end = slurm.JobEnd()
    assert job_end.time.timestamp() == AT_START

    def stop(seconds):
        raise Asked

    with monkeypatch.context() as patch, pytest.raises(Asked):
        patch.setattr(asyncio, "sleep", stop)
        await job_end.follow()
    assert (job_end.time and job_end.time.timestamp()) == end
