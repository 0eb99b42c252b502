"""What `join` does over time, against a scripted gateway and engine, on a clock that its waits move."""

import json
import signal
from argparse import ArgumentParser

import httpx
import pytest

from llmflow.joining.engine import Engine
from llmflow.joining.errors import JoinError
from llmflow.joining.lease import Lease
from llmflow.joining.membership import Membership
from llmflow.joining.options import Options, add_arguments
from llmflow.joining.slurm import JobEnd
from tests.support.clock import Clock

REQUIRED = ["--gateway=http://llm.example/v1", "--model=chat"]


def options_of(*arguments):
    add_arguments(parser := ArgumentParser())
    return Options.of(vars(parser.parse_args([*REQUIRED, *arguments])))


class Job:
    """`gateway` and `engine` give the status at each second, or None for no answer."""

    def __init__(self, token_file):
        self.token_file, self.clock, self.calls = token_file, Clock(0), []
        self.gateway = self.engine = lambda second: 200
        self.signals, self.busy_until, self.ending_at = {}, 0, float("inf")

    async def run(self, *arguments):
        options = options_of(f"--token-file={self.token_file}", "--url=http://gpu.example:8000", *arguments)
        async with httpx.AsyncClient(transport=httpx.MockTransport(self._answer)) as client:
            parts = Engine(client, options), Lease(client, options), JobEnd()
            self.membership = Membership(options, *parts, self.clock)
            self.membership._sleep = self._sleep
            return await self.membership.run()

    def times(self, kind):
        return [second for second, made in self.calls if made == kind]

    async def _sleep(self, seconds):
        due = min([self.clock() + seconds, *self.signals])
        assert due < 10_000, "it never ends"
        self.clock.now = due
        if due in self.signals:
            self.membership.on_signal(self.signals.pop(due))

    def _answer(self, request):
        now, is_engine = self.clock(), request.url.host == "gpu.example"
        self.token = request.headers.get("authorization")
        assert (self.token is None) == is_engine
        if not (status := (self.engine if is_engine else self.gateway)(now)):
            raise httpx.ConnectError("refused")
        if is_engine or status >= 300:
            return httpx.Response(status, json={"error": {"message": "It says why."}})
        drains = request.content and json.loads(request.content).get("drain", False)
        self.calls.append((now, "leave" if request.method == "DELETE" else "drain" if drains else "renew"))
        cause = "ends_at" if now >= self.ending_at else "admin"
        return httpx.Response(200, json={"drain_cause": cause, "drained": now >= self.busy_until})


@pytest.fixture
def job(tmp_path):
    (tmp_path / "token").write_text("\ufefffirst-token\r\n")
    return Job(tmp_path / "token")


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
async def test_it_joins_a_ready_engine_renews_and_leaves_once_drained(job, number):
    job.engine = lambda second: None if second < 3 else 503 if second < 5 else 200
    job.signals, job.busy_until = {30: number, 31: number}, 33
    assert await job.run() == 0
    assert (job.times("renew"), job.times("drain"), job.times("leave")) == (
        [5, 15, 25],
        [30, 31, 32, 33],
        [33],
    )


async def test_it_leaves_when_the_gateway_says_that_its_job_is_ending(job):
    job.ending_at, job.busy_until = 15, 22
    assert (await job.run(), job.times("leave")) == (0, [22])


@pytest.mark.parametrize(
    ("signals", "silent_from", "left_at"),
    [({}, 1000, 65), ({8: signal.SIGINT}, 1000, 8), ({}, 7, 36)],
)
async def test_a_drain_ends_at_its_timeout_at_ctrl_c_or_with_the_gateway(job, signals, silent_from, left_at):
    job.signals, job.busy_until = {5: signal.SIGUSR1} | signals, 1000
    job.gateway = lambda second: 200 if second < silent_from else None
    assert (await job.run("--drain-timeout=1m"), job.clock()) == (0, left_at)


@pytest.mark.parametrize(("status", "back_at"), [(None, 600), (502, 600), (429, 600), (404, 60)])
async def test_it_rides_out_a_gateways_restart(job, status, back_at):
    job.gateway, job.signals = lambda second: status if 0 < second < back_at else 200, {605: signal.SIGTERM}
    assert (await job.run(), job.times("renew")[:2]) == (0, [0, back_at])


async def test_it_waits_for_the_lease_of_an_earlier_job_to_end(job):
    job.gateway, job.signals = lambda second: 409 if second < 30 else 200, {35: signal.SIGTERM}
    assert (await job.run(), job.times("renew")) == (0, [30])


async def test_it_takes_up_a_token_that_has_been_changed(job):
    def gateway(second):
        job.token_file.write_text("second-token")
        return 200 if job.token == ("Bearer second-token" if second else "Bearer first-token") else 401

    job.gateway, job.signals = gateway, {25: signal.SIGTERM}
    assert (await job.run(), job.times("renew")) == (0, [0, 20])


@pytest.mark.parametrize(
    ("part", "status", "ended_at", "message"),
    [
        ("gateway", 401, 0, "the gateway refused: It says why."),
        ("gateway", 409, 70, "the gateway refused: It says why."),
        ("gateway", None, 120, r"cannot reach http://llm.example \(refused\)"),
        ("engine", 503, 120, r"8000/health was not ready within 120 s \(it answers 503\)"),
    ],
)
async def test_it_gives_up_with_the_cause(job, part, status, ended_at, message):
    setattr(job, part, lambda second: status)
    with pytest.raises(JoinError, match=message):
        await job.run("--wait=2m")
    assert (job.clock(), job.calls) == (ended_at, [])


async def test_an_engine_that_is_gone_is_left_and_joins_again_when_it_is_back(job):
    job.engine, job.signals = lambda second: None if 5 < second < 100 else 200, {105: signal.SIGTERM}
    await job.run()
    assert (job.times("renew"), job.times("leave")) == ([0, 10, 20, 100], [30, 105])


@pytest.mark.parametrize(
    ("arguments", "max_active"),
    [
        ([], None),
        (["--", "vllm", "--max-num-seqs", "96"], 96),
        (["--", "bash", "-c", "vllm serve m --max_num_seqs=12 --port 1"], 12),
        (["--max-active=5", "--", "vllm", "--max-num-seqs", "96"], 5),
    ],
)
def test_the_name_comes_from_the_address_and_max_active_from_the_command(arguments, max_active):
    options = options_of("--token-file=token", "--url=http://GPU7.example:8000/v1/", *arguments)
    assert (options.name, options.url) == ("gpu7.example-8000", "http://gpu7.example:8000")
    assert options.max_active == max_active
