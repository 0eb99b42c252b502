"""Asks every replica about what it alone knows. Without Redis, this process is the only one to ask."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

if TYPE_CHECKING:
    from proxy.redis.client import RedisClient

logger = logging.getLogger(__name__)

# A replica that has not answered by then is missing.
ANSWER_SECONDS = 1.5
# Redis closes the connection of a replica that has too much left to read, so few long answers may be due.
MAX_ASKING = 16
# A question that has waited this long for one of those places is put to no other replica.
PLACE_SECONDS = 5
# Past so many questions of other replicas, this one stays silent.
MAX_ANSWERING = 256

# Its arguments and its answer are whatever can be written as JSON.
Answerer = Callable[..., Awaitable[Any]]


class Answers(NamedTuple):
    # Those that were not None, as JSON gives them back.
    given: list[Any]
    # How many replicas did not answer.
    missing: int


@dataclass
class _Question:
    # Whether one replica at most has an answer, so that the others need not be waited for.
    has_one_answer: bool
    # Who should answer. None until Redis has said.
    asked: set[str] | None = None
    answers: dict[str, Any] = field(default_factory=dict)
    settled: asyncio.Event = field(default_factory=asyncio.Event)

    def hear(self, replica: str, answer: str) -> None:
        self.answers[replica] = read = orjson.loads(answer)
        if (self.has_one_answer and read is not None) or (self.asked and self.asked <= self.answers.keys()):
            self.settled.set()

    def note_asked(self, replicas: list[str] | None) -> None:
        self.asked = set(replicas) if replicas else None
        if not self.asked or self.asked <= self.answers.keys():
            self.settled.set()


class Questions:
    def __init__(self, client: "RedisClient | None") -> None:
        self._client = client
        # By topic.
        self.answerers: dict[str, Answerer] = {}
        self._numbers = itertools.count()
        self._open: dict[int, _Question] = {}
        self._places = asyncio.Semaphore(MAX_ASKING)
        self._answering: set[asyncio.Task[None]] = set()
        if client:
            client.listeners |= {"question": self._on_question, "answer": self._on_answer}

    async def ask_all(self, topic: str, *arguments: Any) -> Answers:
        if not self._client:
            return await self._ask(topic, arguments, _Question(False))
        try:
            await asyncio.wait_for(self._places.acquire(), PLACE_SECONDS)
        except TimeoutError:
            return await self._ask(topic, arguments, _Question(False), only_here=True)
        try:
            return await self._ask(topic, arguments, _Question(False))
        finally:
            self._places.release()

    async def ask_whoever_knows(self, topic: str, *arguments: Any) -> Answers:
        """For a short answer that one replica at most can give. It never waits behind other questions."""
        return await self._ask(topic, arguments, _Question(True))

    async def _ask(
        self, topic: str, arguments: tuple[Any, ...], question: _Question, only_here: bool = False
    ) -> Answers:
        # As text, since Redis's own JSON would round numbers and turn empty lists into objects.
        client, number, text = self._client, next(self._numbers), orjson.dumps(arguments).decode()
        self._open[number] = question
        try:
            is_sent = (
                client is not None
                and not only_here
                and client.post(
                    "question", [client.replica, number, topic, text], on_answer=question.note_asked
                )
            )
            question.hear(client.replica if client else "", await self._answer(topic, text))
            if is_sent:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(question.settled.wait(), ANSWER_SECONDS)
        finally:
            del self._open[number]
        if question.asked:
            missing = len(question.asked - question.answers.keys())
        else:
            missing = max(0, client.replicas - len(question.answers)) if client else 0
        return Answers([answer for answer in question.answers.values() if answer is not None], missing)

    async def _answer(self, topic: str, arguments: str) -> str:
        return orjson.dumps(await self.answerers[topic](*orjson.loads(arguments))).decode()

    def _on_question(self, event: list[Any]) -> None:
        assert self._client
        if event[0] != self._client.replica and len(self._answering) < MAX_ANSWERING:
            self._answering.add(task := asyncio.create_task(self._reply(*event)))
            task.add_done_callback(self._answering.discard)

    async def _reply(self, asker: str, number: int, topic: str, arguments: str) -> None:
        assert self._client
        try:
            answer = await self._answer(topic, arguments)
        except Exception:
            logger.exception("another replica's question about %s went unanswered", topic)
        else:
            self._client.post("answer", asker, [self._client.replica, number, answer])

    def _on_answer(self, event: list[Any]) -> None:
        replica, number, answer = event
        if question := self._open.get(number):
            question.hear(replica, answer)
