"""The simulated engine's one reply, in the form of each API. A word stands for a token."""

import time
import uuid
from collections.abc import Iterator
from typing import Any, TypeAlias

import orjson

Json: TypeAlias = dict[str, Any]

MODEL = "simulated"
REPLY = "This answer is simulated: no model is running. To front a real engine, give its URL as UPSTREAM."


def tokens_in(prompt: object) -> int:
    return len(str(prompt).split())


class Answer:
    prompt_field = "messages"
    limit_field = "max_tokens"

    def __init__(self, body: Json) -> None:
        reply = [f"{word} " for word in REPLY.split()]
        self.words = reply[: body.get(self.limit_field) or None]
        self.text = "".join(self.words)
        self.is_cut = self.words != reply
        self.prompt_tokens = tokens_in(body.get(self.prompt_field))
        self.head = {"id": f"simulated-{uuid.uuid4().hex}", "model": MODEL}

    def whole(self) -> Json:
        raise NotImplementedError

    def events(self) -> Iterator[bytes]:
        raise NotImplementedError


class Completion(Answer):
    prompt_field = "prompt"

    def whole(self) -> Json:
        return self._chunk(self.text, len(self.words), streamed=False)

    def events(self) -> Iterator[bytes]:
        chunks = [self._chunk(word, count, streamed=True) for count, word in enumerate(self.words, start=1)]
        for chunk in (*chunks, chunks[-1] | {"choices": []}):
            yield b"data: %b\n\n" % orjson.dumps(chunk)
        yield b"data: [DONE]\n\n"

    def content(self, text: str, streamed: bool) -> tuple[str, Json]:
        """The kind of object, and what its choice holds."""
        return "text_completion", {"text": text}

    def _chunk(self, text: str, tokens: int, streamed: bool) -> Json:
        kind, content = self.content(text, streamed)
        reason = "length" if self.is_cut else "stop"
        choice = {"index": 0, "finish_reason": reason if tokens == len(self.words) else None, **content}
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": tokens}
        usage = counts | {"total_tokens": sum(counts.values())}
        return {**self.head, "object": kind, "created": int(time.time()), "choices": [choice], "usage": usage}


class Chat(Completion):
    prompt_field = "messages"

    def content(self, text: str, streamed: bool) -> tuple[str, Json]:
        kind, field = ("chat.completion.chunk", "delta") if streamed else ("chat.completion", "message")
        return kind, {field: {"role": "assistant", "content": text}}


class Message(Answer):
    def whole(self) -> Json:
        return self.head | {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": self.text}],
            "stop_reason": "max_tokens" if self.is_cut else "end_turn",
            "usage": {"input_tokens": self.prompt_tokens, "output_tokens": len(self.words)},
        }

    def events(self) -> Iterator[bytes]:
        whole = self.whole()
        empty = {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 0}}
        yield _named("message_start", message=whole | empty)
        yield _named("content_block_start", index=0, content_block={"type": "text", "text": ""})
        for word in self.words:
            yield _named("content_block_delta", index=0, delta={"type": "text_delta", "text": word})
        yield _named("content_block_stop", index=0)
        yield _named("message_delta", delta={"stop_reason": whole["stop_reason"]}, usage=whole["usage"])
        yield _named("message_stop")


class Response(Answer):
    prompt_field = "input"
    limit_field = "max_output_tokens"

    def whole(self) -> Json:
        status = "incomplete" if self.is_cut else "completed"
        part = {"type": "output_text", "text": self.text, "annotations": []}
        item = {"id": "msg", "type": "message", "role": "assistant", "status": status, "content": [part]}
        counts = {"input_tokens": self.prompt_tokens, "output_tokens": len(self.words)}
        return self.head | {
            "object": "response",
            "created_at": int(time.time()),
            "status": status,
            "output": [item],
            "usage": counts | {"total_tokens": sum(counts.values())},
        }

    def events(self) -> Iterator[bytes]:
        for number, (kind, fields) in enumerate(self._steps()):
            yield _named(f"response.{kind}", sequence_number=number, **fields)

    def _steps(self) -> Iterator[tuple[str, Json]]:
        whole = self.whole()
        (item,) = whole["output"]
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        yield "created", {"response": whole | {"status": "in_progress", "output": [], "usage": None}}
        yield "output_item.added", {"output_index": 0, "item": item | {"content": []}}
        yield "content_part.added", place | {"part": item["content"][0] | {"text": ""}}
        for word in self.words:
            yield "output_text.delta", place | {"delta": word, "logprobs": []}
        yield "output_item.done", {"output_index": 0, "item": item}
        yield whole["status"], {"response": whole}


def _named(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), orjson.dumps({"type": kind, **fields}))
