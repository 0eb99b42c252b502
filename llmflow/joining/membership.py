"""One server's time in the cluster: it waits for its engine, joins, renews, drains and leaves."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable

from llmflow.joining.engine import Engine
from llmflow.joining.errors import JoinError
from llmflow.joining.lease import Lease, NoAnswer, Refused
from llmflow.joining.options import Options
from llmflow.joining.slurm import JobEnd

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0
RENEWALS_IN_A_LEASE = 3


class Membership:
    def __init__(
        self,
        options: Options,
        engine: Engine,
        lease: Lease,
        job_end: JobEnd,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._options, self._engine, self._lease, self._job_end = options, engine, lease, job_end
        self._clock, self._woken = clock, asyncio.Event()
        self._is_leaving = self._is_hurried = self._has_joined = False
        self._problem = ""

    def on_signal(self, number: signal.Signals) -> None:
        """Only Ctrl-C cuts a drain short. Slurm may send several signals, and means no hurry by that."""
        logger.info("got %s", number.name)
        self._is_hurried |= self._is_leaving and number is signal.SIGINT
        self._is_leaving = True
        self._woken.set()

    async def run(self) -> int:
        """Returns the command's exit status."""
        try:
            if self._options.command:
                await self._start_engine()
            while await self._wait_for_engine():
                await self._stay()
                if self._has_joined and self._is_leaving:
                    await self._drain()
                await self._leave()
        finally:
            await self._leave()
            ended_by_itself = self._engine.has_exited and not self._is_leaving
            status = await self._engine.stop()
        if ended_by_itself:
            logger.info("the engine exited with status %d", status)
        return 0 if status == 128 + signal.SIGTERM and not ended_by_itself else status

    @property
    def _goes_on(self) -> bool:
        return not (self._is_leaving or self._engine.has_exited)

    async def _start_engine(self) -> None:
        await self._engine.require_free_address()
        try:
            # Ends what an earlier job left here, and shows a wrong token before the model is loaded.
            await self._lease.give_up()
        except NoAnswer as error:
            self._note_problem(error)
        await self._engine.start()

    async def _wait_for_engine(self) -> bool:
        engine, wait, began = self._engine, self._options.wait, self._clock()
        if self._goes_on:
            logger.info("waiting for %s", engine.health_url)
        while self._goes_on and not await engine.is_ready():
            if self._clock() - began >= wait:
                raise JoinError(f"{engine.health_url} was not ready within {wait:g} s ({engine.finding})")
            await self._sleep(POLL_SECONDS)
        return self._goes_on

    async def _stay(self) -> None:
        """Renews until it is time to leave, or until the engine has been gone for a whole lease."""
        lease = self._options.lease
        answered_at = accepted_at = listened_at = self._clock()
        while self._goes_on:
            pause = lease / RENEWALS_IN_A_LEASE
            try:
                await self._renew()
                answered_at = accepted_at = self._clock()
            except NoAnswer as error:
                if self._clock() - answered_at >= self._options.wait:
                    raise
                self._note_problem(error)
                accepted_at, pause = self._clock(), min(pause, POLL_SECONDS)
            except Refused as error:
                # An earlier job's lease may be in the way, or a proxy may answer for a restarting gateway.
                if not (self._has_joined or error.status == 409) or self._clock() - accepted_at > 2 * lease:
                    raise
                self._note_problem(error)
            if self._goes_on:
                await self._sleep(pause)
            if self._engine.process or await self._engine.is_ready() or self._engine.is_listening:
                listened_at = self._clock()
            elif self._clock() - listened_at >= lease:
                logger.warning("the engine is gone (%s)", self._engine.finding)
                return

    async def _renew(self) -> None:
        options, ends_at = self._options, self._job_end.time
        renewal = await self._lease.renew(ends_at)
        if renewal.is_new or not self._has_joined:
            until = f", until {ends_at.astimezone():%Y-%m-%d %H:%M:%S}" if ends_at else ""
            logger.info('joined "%s" as %s at %s%s', options.model, options.name, options.url, until)
        elif self._problem:
            logger.info("the lease is renewed again")
        self._has_joined, self._problem = True, ""
        if renewal.is_ending:
            logger.info("the job is about to end")
            self._is_leaving = True

    async def _drain(self) -> None:
        logger.info("draining")
        options = self._options
        began = answered_at = self._clock()
        while not (self._is_hurried or self._engine.has_exited):
            try:
                if (await self._lease.renew(self._job_end.time, drain=True)).is_drained:
                    return
                answered_at = self._clock()
            except JoinError as error:
                self._note_problem(error)
                if self._clock() - answered_at >= options.lease:
                    return
            if self._clock() - began >= options.drain_timeout:
                logger.warning("requests may still be running after %g s", options.drain_timeout)
                return
            await self._sleep(min(POLL_SECONDS, options.lease / RENEWALS_IN_A_LEASE))

    async def _leave(self) -> None:
        if self._has_joined:
            self._has_joined = False
            try:
                await self._lease.give_up()
                logger.info("left")
            except JoinError as error:
                logger.warning("%s; the server is gone when its lease ends", error)

    async def _sleep(self, seconds: float) -> None:
        """A signal or the engine's exit ends it early."""
        ends = [self._woken.wait(), *([self._engine.process.wait()] if self._engine.process else [])]
        tasks = [asyncio.ensure_future(end) for end in ends]
        await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        self._woken.clear()

    def _note_problem(self, error: JoinError) -> None:
        if str(error) != self._problem:
            logger.warning("%s; trying again", error)
        self._problem = str(error)
