"""Puts a view's question to every replica. Call these on the view's thread, outside any transaction."""

from collections.abc import Awaitable, Callable
from typing import Any

from asgiref.sync import async_to_sync

from llmflow.core.stepping_aside import step_aside
from proxy import runtime
from proxy.redis.questions import Answers


def ask_all(topic: str, *arguments: Any) -> Answers:
    return _wait_for(runtime.gateway().questions.ask_all, topic, *arguments)


def ask_whoever_knows(topic: str, *arguments: Any) -> Answers:
    return _wait_for(runtime.gateway().questions.ask_whoever_knows, topic, *arguments)


def _wait_for(ask: Callable[..., Awaitable[Answers]], *question: Any) -> Answers:
    # A silent replica must not keep other admin work from its turn, such as suspending a key.
    with step_aside.get()():
        return async_to_sync(ask)(*question)
