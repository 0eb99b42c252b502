import asyncio
from unittest.mock import AsyncMock

import pytest
import time_machine
from prometheus_client import REGISTRY

from llmflow.core.db.queries import DatabaseUnavailable
from llmflow.core.jobs import Job, JobRunner
from tests.support.clock import eventually


@pytest.fixture
async def runner():
    yield (jobs := JobRunner(is_leader=lambda: False))
    await jobs.stop()


async def test_a_job_repeats_while_another_hangs(runner):
    runner.start(Job("hangs", asyncio.Event().wait, 0), Job("repeats", work := AsyncMock(), 0.001))
    await eventually(lambda: work.await_count >= 3)


async def test_a_job_that_is_woken_while_it_runs_runs_once_more(runner):
    runs, go_on = [], asyncio.Event()

    async def work():
        runs.append(len(runs))
        await go_on.wait()

    runner.start(job := Job("woken", work, None, at_start=True))
    await eventually(lambda: runs)
    job.wake()
    job.wake()
    go_on.set()
    for _ in range(50):
        await asyncio.sleep(0)
    assert runs == [0, 1]


async def test_a_job_for_one_replica_runs_only_on_the_leader(runner):
    leader, here, there = JobRunner(), AsyncMock(), AsyncMock()
    runner.start(Job("once", here, None, at_start=True, on_one_replica=True))
    leader.start(Job("once", there, None, at_start=True, on_one_replica=True))
    await eventually(lambda: there.await_count)
    await leader.stop()
    assert here.await_count == 0


async def test_crashes_are_logged_and_double_the_pause_until_a_run_ends_well(caplog):
    job, pauses = Job("fragile", AsyncMock(side_effect=[RuntimeError] * 7 + [None]), 1.5), []
    for _ in range(8):
        await job.run_once()
        pauses.append(job.pause)
    assert pauses == [1.5, 2, 4, 8, 16, 30, 30, 1.5]
    assert caplog.text.count("the job fragile failed") == 7


async def test_a_database_outage_is_logged_once_and_slows_no_retry(caplog):
    job = Job("reader", AsyncMock(side_effect=DatabaseUnavailable("it is down")), 0.25)
    for _ in range(5):
        await job.run_once()
    assert (job.pause, caplog.text.count("it is down")) == (0.25, 1)


async def test_the_metric_keeps_the_time_of_the_last_success():
    job = Job("timed", AsyncMock(side_effect=[None, RuntimeError]), 1)
    for now in (1000, 2000):
        with time_machine.travel(now, tick=False):
            await job.run_once()
    assert REGISTRY.get_sample_value("llmflow_job_last_success_time", {"name": "timed"}) == 1000


async def test_stopping_runs_only_the_jobs_that_ask_for_a_last_run(runner):
    runner.start(
        Job("last", last := AsyncMock(), 3600, at_stop=True), Job("other", other := AsyncMock(), 3600)
    )
    await runner.stop()
    assert (last.await_count, other.await_count) == (1, 0)
