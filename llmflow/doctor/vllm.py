"""What only vLLM has to be tested for: its version, and whether it heeds priorities."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterator

import orjson

from llmflow.doctor.findings import Verdict
from proxy.endpoints.answers import read_json
from proxy.engines.client import EngineClient, UpstreamClient
from proxy.engines.facts import dig
from proxy.engines.sse import EventReader, data_of
from proxy.errors import ApiError

# Older ones take no priority on Messages.
MINIMUM_VERSION = (0, 28)

TIMEOUT_SECONDS = 60
# The crowd must be this many times what the server runs at once, so that its end is clearly later.
WAVES = 8
TOKENS_EACH = 16
# vLLM's own limit on `n`.
MAX_CROWD = 16_384
# Below every request of the gateway's, so a server that heeds priorities keeps nobody waiting for long.
CROWD_PRIORITY = 2**31 - 1
_ADVICE = "start it with --scheduling-policy priority"


def check_version(version: str | None) -> Iterator[tuple[Verdict, str]]:
    minimum = ".".join(map(str, MINIMUM_VERSION))
    # A build from a checkout without tags calls itself 0.1.dev.
    if not (stated := re.match(r"v?([0-9]+)\.([0-9]+)(?![0-9]|\.dev)", version or "")):
        yield Verdict.UNCHECKED, f"its version; llmflow needs vLLM {minimum} or later"
    elif tuple(map(int, stated.groups())) < MINIMUM_VERSION:
        yield Verdict.FAILED, f"vLLM {version} ignores some priorities; upgrade it to {minimum} or later"


async def check_priorities(client: EngineClient, key: str | None, model: str) -> tuple[Verdict, str]:
    """vLLM does not tell its policy. So this fills its queue, and sees whether a request can overtake."""
    heeds = None
    with contextlib.suppress(OSError, ApiError):
        async with asyncio.timeout(TIMEOUT_SECONDS):
            heeds = await _overtakes(UpstreamClient("", client, key), model)
    if heeds is None:
        return Verdict.UNCHECKED, f"its policy, since its queue could not be filled; {_ADVICE}"
    if heeds:
        return Verdict.OK, "it heeds priorities"
    return Verdict.WARNING, f"it ignores priorities, so owners do not go first inside it; {_ADVICE}"


class _Crowd:
    """Follows the stream of one request for many short sequences."""

    def __init__(self) -> None:
        self._events = EventReader()
        self.begun: set[int] = set()
        # How many had begun when the first ended.
        self.at_once = 0

    def read_until(self, is_enough: Callable[[], object]) -> Callable[[bytes], bool]:
        def read(piece: bytes) -> bool:
            for event in self._events.feed(piece):
                choices = dig(read_json(data_of(event) or b""), "choices")
                for choice in choices if isinstance(choices, list) else []:
                    if isinstance(index := dig(choice, "index"), int):
                        self.begun.add(index)
                    if dig(choice, "finish_reason") and not self.at_once:
                        self.at_once = len(self.begun)
            return bool(is_enough())

        return read


async def _overtakes(upstream: UpstreamClient, model: str, size: int = 2 * WAVES) -> bool | None:
    prompt = {"model": model, "prompt": "Hi", "temperature": 1, "ignore_eos": True}
    many = prompt | {"n": size, "max_tokens": TOKENS_EACH, "stream": True, "priority": CROWD_PRIORITY}
    crowd = _Crowd()
    response = await upstream.post("/v1/completions", orjson.dumps(many), CROWD_PRIORITY, "probe_crowd")
    with contextlib.closing(response):
        await response.wait_for_headers()
        await response.pass_body_to(crowd.read_until(lambda: crowd.at_once))
        if not crowd.at_once:
            return None
        if size >= crowd.at_once * WAVES:
            one = prompt | {"max_tokens": 1, "priority": 0}
            status, _ = await upstream.client.ask("/v1/completions", upstream.key, one)
            # What came meanwhile is read at once, and whatever follows began after that answer.
            await response.pass_body_to(crowd.read_until(lambda: True))
            ahead = len(crowd.begun)
            if status == 200 and ahead >= size - crowd.at_once:
                return False
            await response.pass_body_to(crowd.read_until(lambda: len(crowd.begun) > ahead + crowd.at_once))
            return True if status == 200 and len(crowd.begun) > ahead + crowd.at_once else None
    larger = crowd.at_once * WAVES
    return await _overtakes(upstream, model, larger) if larger <= MAX_CROWD else None
