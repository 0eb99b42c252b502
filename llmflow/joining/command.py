"""Builds the command's parts, and runs them."""

import asyncio
import logging
import signal
import ssl
import sys
from argparse import ArgumentParser
from typing import NoReturn

import httpx

from llmflow.joining.engine import Engine
from llmflow.joining.errors import JoinError
from llmflow.joining.lease import Lease
from llmflow.joining.membership import Membership
from llmflow.joining.options import HELP, Options, add_arguments
from llmflow.joining.slurm import JobEnd

# A job chooses its warning with --signal, and the two user signals are the usual ones.
LEAVE_ON = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main(arguments: list[str]) -> NoReturn:
    parser = ArgumentParser(prog="llmflow join", description=HELP, allow_abbrev=False)
    add_arguments(parser)
    logging.basicConfig(format="%(asctime)s llmflow join: %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("llmflow").setLevel(logging.INFO)
    try:
        sys.exit(asyncio.run(_join(Options.of(vars(parser.parse_args(arguments))))))
    except JoinError as error:
        sys.exit(f"llmflow join: {error}")


async def _join(options: Options) -> int:
    # A node's `http_proxy` is for the internet. It would see the token, and hide the node's address.
    async with httpx.AsyncClient(trust_env=False, verify=ssl.create_default_context()) as client:
        job_end = JobEnd()
        membership = Membership(options, Engine(client, options), Lease(client, options), job_end)
        for number in LEAVE_ON:
            # Under `nohup`, closing the terminal is no reason to leave.
            if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, membership.on_signal, number)
        following = asyncio.create_task(job_end.follow())
        try:
            return await membership.run()
        finally:
            following.cancel()
